/* Which views share memory, judged one byte at a time. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/shard/overlaps.h"
#include "tests/support/suite.h"

enum {
    SEEDS = 20000,
    VIEWS = 3,
    MOST_DIMS = 3,
    ROOM = 1024,
    COLUMNS = 20000
};

static uint16_t memory[ROOM];
static wsync_error error = WSYNC_ERROR_INIT;
static uint64_t draws;

static int64_t draw_below(int64_t limit) {
    return (int64_t)(hash_mix(++draws) % (uint64_t)limit);
}

typedef struct drawn {
    int64_t shape[MOST_DIMS];
    int64_t strides[MOST_DIMS];
    bool touches[2 * ROOM];
} drawn;

/* Strides may be negative or zero, and elements have one byte or two. */
static wsync_view draw_view(drawn *self, const char *name) {
    *self = (drawn){0};
    int64_t width = 1 + draw_below(2);
    int64_t start = ROOM + 2 * draw_below(30);
    int64_t count = 1;
    for (int axis = 0; axis < MOST_DIMS; axis++) {
        self->shape[axis] = 1 + draw_below(4);
        self->strides[axis] = draw_below(3) == 0 ? 1 : draw_below(41) - 20;
        count *= self->shape[axis];
    }
    for (int64_t element = 0; element < count; element++) {
        int64_t at = start;
        for (int64_t axis = 0, rest = element; axis < MOST_DIMS; rest /= self->shape[axis++]) {
            at += rest % self->shape[axis] * self->strides[axis] * width;
        }
        self->touches[at] = self->touches[at + width - 1] = true;
    }
    return (wsync_view){.struct_size = sizeof(wsync_view),
                        .name = name,
                        .data = (char *)memory + start,
                        .dtype = width == 1 ? WSYNC_UINT8 : WSYNC_UINT16,
                        .ndim = MOST_DIMS,
                        .shape = self->shape,
                        .strides = self->strides};
}

static bool share_a_byte(const drawn *a, const drawn *b) {
    bool found = false;
    for (size_t at = 0; at < COUNT_OF(a->touches); at++) {
        found |= a->touches[at] && b->touches[at];
    }
    return found;
}

static overlaps find_among(const wsync_view *views, size_t count, bool *has_ties) {
    view_list list = {0};
    overlaps found = {0};
    assert_ok(view_list_create(&list, views, count, true, &error));
    assert_ok(overlaps_find(&found, &list, &error));
    *has_ties = list.has_ties;
    view_list_destroy(&list);
    return found;
}

START_TEST(exactly_the_pairs_that_share_a_byte_are_found) {
    static drawn layouts[VIEWS];
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        wsync_view views[] = {draw_view(&layouts[0], "a"), draw_view(&layouts[1], "b"),
                              draw_view(&layouts[2], "c")};
        bool has_ties = false;
        overlaps found = find_among(views, VIEWS, &has_ties);
        size_t expected = 0;
        for (size_t i = 0; i < VIEWS; i++) {
            expected += share_a_byte(&layouts[i], &layouts[(i + 1) % VIEWS]);
        }
        bool is_right = found.count == expected && (found.is_shared != NULL) == (expected > 0);
        for (size_t i = 0; i < found.count; i++) {
            is_right &=
                share_a_byte(&layouts[found.pairs[i].first], &layouts[found.pairs[i].second]);
        }
        overlaps_destroy(&found);
        if (!is_right && !has_ties) {
            ck_abort_msg("list %" PRIu64 " is judged wrongly", seed);
        }
    }
}
END_TEST

/* Comparing every pair would take 200 million steps. The last view is the one before it again. */
START_TEST(views_that_the_search_has_no_time_for_count_as_sharing) {
    static char names[COLUMNS][12];
    static wsync_view views[COLUMNS];
    static char matrix[2][COLUMNS];
    static const int64_t shape[] = {2};
    static const int64_t strides[] = {COLUMNS};
    for (int i = 0; i < COLUMNS; i++) {
        (void)snprintf(names[i], sizeof(names[i]), "%d", i);
        views[i] = (wsync_view){.struct_size = sizeof(wsync_view),
                                .name = names[i],
                                .data = &matrix[0][SMALLER(i, COLUMNS - 2)],
                                .dtype = i < COLUMNS - 1 ? WSYNC_UINT8 : WSYNC_INT8,
                                .ndim = 1,
                                .shape = shape,
                                .strides = strides};
    }
    bool has_ties = false;
    overlaps found = find_among(views, COLUMNS, &has_ties);
    ck_assert(!found.is_shared[0]);
    ck_assert(found.is_shared[COLUMNS - 2] && found.is_shared[COLUMNS - 1]);
    ck_assert_uint_eq(found.count, 0);
    overlaps_destroy(&found);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "overlaps");
    tcase_add_test(tests, exactly_the_pairs_that_share_a_byte_are_found);
    tcase_add_test(tests, views_that_the_search_has_no_time_for_count_as_sharing);
}
