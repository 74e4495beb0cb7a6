/* Which of an update's tensors goes into each destination, and which matches are refused. */
#include <weightsync/weightsync.h>

#include "consumer/output/binding.h"
#include "tests/support/suite.h"

static const int64_t four[] = {4};
static const int64_t two[] = {2};
static const int64_t zero[] = {0};

static wsync_error error = WSYNC_ERROR_INIT;
static float memory[16];
static binding bound;
static manifest sent;
static name_filter selection;
static matching by = {.tensors = &sent, .selection = &selection};

static void tear_down(void) {
    binding_destroy(&bound);
    manifest_destroy(&sent);
    name_filter_destroy(&selection);
}

/* Four floats, from that element of `memory`. */
static wsync_view at(const char *name, size_t element) {
    wsync_view view = WSYNC_VIEW_INIT;
    view.name = name;
    view.data = memory + element;
    view.dtype = WSYNC_FLOAT32;
    view.device = WSYNC_CPU;
    view.ndim = 1;
    view.shape = four;
    return view;
}

static void bind_two(wsync_view first, wsync_view second) {
    assert_ok(binding_replace(&bound, (wsync_view[]){first, second}, 2, &error));
}

static void add_sent(const char *name, wsync_dtype dtype, uint32_t tied_to) {
    assert_ok(manifest_add(&sent, span_of_text(name), dtype, 1, four, tied_to, &error));
}

static void send_two(const char *first, const char *second, bool are_tied) {
    add_sent(first, WSYNC_FLOAT32, NO_TENSOR);
    add_sent(second, WSYNC_FLOAT32, are_tied ? 0 : NO_TENSOR);
}

static wsync_status match(void) {
    binding_start(&bound);
    return binding_match(&bound, &by, true, &error);
}

START_TEST(names_match_in_any_order) {
    bind_two(at("a", 0), at("b", 4));
    send_two("b", "a", false);
    assert_ok(match());
    ck_assert(bound.assignments[0].tensor == 1 && bound.assignments[0].stores);
    ck_assert(bound.assignments[1].tensor == 0 && bound.assignments[1].stores);
    ck_assert(!bound.casts && !bound.compares && bound.skipped_bytes == 0);
}
END_TEST

START_TEST(a_misspelt_name_is_both_missing_and_unexpected_until_each_is_allowed) {
    bind_two(at("a", 0), at("norm", 4));
    send_two("a", "nrom", false);
    assert_fails(match(), WSYNC_ERR_MISMATCH,
                 "does not send norm; the consumer has no destination for nrom");
    bound.flags = WSYNC_ALLOW_MISSING;
    assert_fails(match(), WSYNC_ERR_MISMATCH, "no destination for nrom");
    bound.flags = WSYNC_ALLOW_UNEXPECTED;
    assert_fails(match(), WSYNC_ERR_MISMATCH, "does not send norm");
    by.partial = true;
    assert_ok(match());
    ck_assert(bound.assignments[1].tensor == NO_TENSOR && bound.skipped_bytes == 4 * sizeof(float));
}
END_TEST

START_TEST(a_selection_excuses_other_names_but_must_match_one) {
    bind_two(at("a", 0), at("b", 4));
    send_two("a", "c", false);
    assert_ok(name_filter_add_list(&selection, "a", &error));
    assert_ok(match());
    assert_ok(name_filter_add_list(&selection, "z*", &error));
    assert_fails(match(), WSYNC_ERR_MISMATCH, "z*");
}
END_TEST

START_TEST(another_dtype_needs_a_cast) {
    bind_two(at("a", 0), at("b", 4));
    add_sent("a", WSYNC_FLOAT32, NO_TENSOR);
    add_sent("b", WSYNC_BFLOAT16, NO_TENSOR);
    assert_fails(match(), WSYNC_ERR_MISMATCH, "set cast = true");
    by.may_cast = true;
    assert_ok(match());
    ck_assert(bound.casts);
}
END_TEST

START_TEST(tied_destinations_are_written_once_and_compared_unless_the_producer_ties_them) {
    bool producer_ties = _i;
    bind_two(at("embed", 0), at("head", 0));
    send_two("embed", "head", producer_ties);
    assert_ok(match());
    ck_assert(bound.assignments[0].stores && !bound.assignments[1].stores);
    ck_assert(bound.compares == !producer_ties);
}
END_TEST

START_TEST(every_shard_of_a_name_is_visited) {
    wsync_view halves[] = {at("a", 0), at("a", 8)};
    for (size_t i = 0; i < COUNT_OF(halves); i++) {
        halves[i].shape = two;
        halves[i].global_shape = four;
        halves[i].offset = i == 0 ? zero : two;
    }
    bind_two(halves[0], halves[1]);
    add_sent("a", WSYNC_FLOAT32, NO_TENSOR);
    assert_ok(match());
    unsigned visited = 0;
    for (uint32_t part = NO_TENSOR; (part = binding_next(&bound, 0, part)) != NO_TENSOR;) {
        visited |= 1U << part;
    }
    ck_assert_uint_eq(visited, 1 | 2);
}
END_TEST

START_TEST(a_missing_name_shows_only_after_the_last_tensor) {
    bind_two(at("a", 0), at("b", 4));
    binding_start(&bound);
    add_sent("a", WSYNC_FLOAT32, NO_TENSOR);
    assert_ok(binding_match(&bound, &by, false, &error));
    assert_fails(binding_match(&bound, &by, true, &error), WSYNC_ERR_MISMATCH, "does not send b");
}
END_TEST

START_TEST(destinations_that_overlap_are_refused_different_tensors) {
    bind_two(at("a", 0), at("b", 2));
    send_two("a", "b", false);
    assert_ok(match());
    assert_fails(binding_check_overlaps(&bound, &sent, &error), WSYNC_ERR_MISMATCH, "overlap");
}
END_TEST

START_TEST(a_bind_that_is_refused_leaves_the_last_one) {
    bind_two(at("a", 0), at("b", 4));
    wsync_view expanded = at("c", 0);
    expanded.strides = zero;
    assert_fails(binding_replace(&bound, &expanded, 1, &error), WSYNC_ERR_INVALID,
                 "share an address");
    send_two("a", "b", false);
    assert_ok(match());
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "binding");
    tcase_add_checked_fixture(tests, NULL, tear_down);
    tcase_add_test(tests, names_match_in_any_order);
    tcase_add_test(tests, a_misspelt_name_is_both_missing_and_unexpected_until_each_is_allowed);
    tcase_add_test(tests, a_selection_excuses_other_names_but_must_match_one);
    tcase_add_test(tests, another_dtype_needs_a_cast);
    tcase_add_loop_test(
        tests, tied_destinations_are_written_once_and_compared_unless_the_producer_ties_them, 0, 2);
    tcase_add_test(tests, every_shard_of_a_name_is_visited);
    tcase_add_test(tests, a_missing_name_shows_only_after_the_last_tensor);
    tcase_add_test(tests, destinations_that_overlap_are_refused_different_tensors);
    tcase_add_test(tests, a_bind_that_is_refused_leaves_the_last_one);
}
