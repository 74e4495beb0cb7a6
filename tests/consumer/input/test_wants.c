/* Which uses share a want, in each way that an update can come. */
#include "consumer/input/wants.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;
static manifest tensors;
static want_list wants;

static const int64_t shape[] = {4, 8};
static const region whole = {2, (const int64_t[]){0, 0}, shape};
static const region top = {2, (const int64_t[]){0, 0}, (const int64_t[]){2, 8}};

/* "embed" and "head" are tied, and nothing wants "norm". Destination 1 is a shard. */
static void list(want_mode mode) {
    const char *names[] = {"embed", "norm", "head"};
    manifest_clear(&tensors);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_ok(manifest_add(&tensors, span_of_text(names[i]), WSYNC_FLOAT32, 2, shape,
                               i == 2 ? 0 : NO_TENSOR, &error));
    }
    want_list_reset(&wants, mode);
    assert_ok(want_list_extend(&wants, &tensors, &error));
    assert_ok(want_list_add_use(&wants, &tensors, 0, 0, whole, &error));
    assert_ok(want_list_add_use(&wants, &tensors, 0, 1, top, &error));
    assert_ok(want_list_add_use(&wants, &tensors, 2, 2, whole, &error));
}

/* Its uses' destinations, as the digits of a number that starts with 9. */
static unsigned destinations_of(uint32_t wanted) {
    unsigned digits = 9;
    FOR_USES(i, &wants, wanted) {
        digits = 10 * digits + wants.uses[i].destination;
    }
    return digits;
}

START_TEST(with_the_whole_payload_every_use_of_the_same_bytes_shares_their_tensor) {
    list(WANT_PAYLOAD);
    ck_assert_uint_eq(wants.count, 3);
    ck_assert_uint_eq(destinations_of(0), 9021);
    ck_assert_uint_eq(destinations_of(1), 9);
    ck_assert_uint_eq(destinations_of(2), 9);
    ck_assert(wants.uses[0].takes_all && !wants.uses[1].takes_all && wants.uses[2].takes_all);
    ck_assert_uint_eq(wants.used_bytes, 4 * 8 * sizeof(float));
}
END_TEST

START_TEST(tied_names_ask_once_for_the_same_region) {
    list(WANT_SHARED_REGIONS);
    ck_assert_uint_eq(wants.count, 2);
    ck_assert_uint_eq(destinations_of(0), 902);
    ck_assert_uint_eq(destinations_of(1), 91);
    ck_assert(regions_equal(wants.wants[1].part, top) && wants.uses[1].takes_all);
}
END_TEST

START_TEST(separate_regions_give_each_use_its_want_and_a_reset_forgets_the_last_list) {
    list(WANT_SHARED_REGIONS);
    uint64_t generation = wants.generation;
    list(WANT_SEPARATE_REGIONS);
    ck_assert_uint_gt(wants.generation, generation);
    ck_assert_uint_eq(wants.count, 3);
    for (uint32_t wanted = 0; wanted < 3; wanted++) {
        ck_assert_uint_eq(destinations_of(wanted), 90 + wanted);
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "wants");
    tcase_add_test(tests, with_the_whole_payload_every_use_of_the_same_bytes_shares_their_tensor);
    tcase_add_test(tests, tied_names_ask_once_for_the_same_region);
    tcase_add_test(tests,
                   separate_regions_give_each_use_its_want_and_a_reset_forgets_the_last_list);
}
