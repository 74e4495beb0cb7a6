/* Random holdings and wants, judged one element at a time from the ranks' own manifests. */
#include <stdio.h>
#include <stdlib.h>

#include "common/protocol/piece_codec.h"
#include "common/shard/source_choice.h"
#include "tests/common/shard/holdings.h"
#include "tests/support/suite.h"

enum {
    SEEDS = 6000,
    MOST_RANKS = 6,
    MOST_TENSORS = 5,
    MOST_WANTS = 6,
    MOST_DIMS = 3,
    LONGEST_SIDE = 6,
    GRID = LONGEST_SIDE * LONGEST_SIDE * LONGEST_SIDE,
    NOBODY = 1000
};

typedef struct area {
    int ndim;
    int64_t offset[MOST_DIMS];
    int64_t shape[MOST_DIMS];
} area;

static unsigned seed;
static uint64_t state;
static wsync_error error = WSYNC_ERROR_INIT;
static size_t ranks;
static manifest held[MOST_RANKS];
static uint8_t distances[MOST_RANKS];
static shard_map holders;
static area wanted[MOST_WANTS];
static want wants[MOST_WANTS];
static size_t want_count;
static source_choice found;

#define require(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            ck_abort_msg("seed %u: %s (%s)", seed, #condition, error.message);                     \
        }                                                                                          \
    } while (0)

static int64_t below(int64_t limit) {
    state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int64_t)(state >> 33) % limit;
}

static region region_of(const area *part) {
    return (region){part->ndim, part->offset, part->shape};
}

static area random_part(region whole) {
    area part = {.ndim = whole.ndim};
    for (int axis = 0; axis < whole.ndim; axis++) {
        bool all = below(2) == 0;
        part.offset[axis] = all ? 0 : below(whole.shape[axis] + 1);
        part.shape[axis] = whole.shape[axis] - part.offset[axis];
        part.shape[axis] -= all ? 0 : below(part.shape[axis] + 1);
    }
    return part;
}

static void give(size_t rank, const char *name, const area *whole, const area *part) {
    wsync_view view = {.dtype = WSYNC_BFLOAT16,
                       .ndim = part->ndim,
                       .shape = part->shape,
                       .global_shape = whole->shape,
                       .offset = part->offset};
    /* A rank refuses to hold all of a tensor twice, and that is no loss. */
    wsync_status status =
        manifest_add_view(&held[rank], span_of_text(name), &view, NO_TENSOR, NULL);
    require(status == WSYNC_OK || status == WSYNC_ERR_INVALID);
}

/* Cuts the tensor up, sometimes into empty parts, and gives each to a few ranks or rarely none. */
static void deal(const char *name, const area *whole) {
    area parts[8] = {*whole};
    int64_t count = 1;
    for (int64_t cuts = whole->ndim > 0 ? below(8) : 0; cuts > 0; cuts--, count++) {
        area *cut = &parts[below(count)];
        int64_t axis = below(whole->ndim);
        parts[count] = *cut;
        cut->shape[axis] = below(cut->shape[axis] + 1);
        parts[count].offset[axis] += cut->shape[axis];
        parts[count].shape[axis] -= cut->shape[axis];
    }
    for (int64_t i = 0; i < count; i++) {
        for (int64_t copies = below(12) == 0 ? 0 : 1 + below(3); copies > 0; copies--) {
            give((size_t)below((int64_t)ranks), name, whole, &parts[i]);
        }
    }
    if (below(10) == 0) {
        area stray = random_part(region_of(whole));
        give((size_t)below((int64_t)ranks), name, whole, &stray);
    }
}

/* As FSDP and HSDP do, so that ranks share lists. */
static void deal_evenly(const char *name, const area *whole, size_t parts) {
    int64_t axis = below(whole->ndim);
    int64_t size = (whole->shape[axis] + (int64_t)parts - 1) / (int64_t)parts;
    for (size_t rank = 0; rank < ranks; rank++) {
        area part = *whole;
        part.offset[axis] = SMALLER((int64_t)(rank % parts) * size, whole->shape[axis]);
        part.shape[axis] = SMALLER(size, whole->shape[axis] - part.offset[axis]);
        give(rank, name, whole, &part);
    }
}

static void invent_holdings(void) {
    ranks = 1 + (size_t)below(MOST_RANKS);
    bool is_even = seed % 3 == 0;
    for (size_t rank = 0; rank < MOST_RANKS; rank++) {
        manifest_clear(&held[rank]);
        distances[rank] = is_even ? below(8) == 0 : (uint8_t)below(3);
    }
    /* Tensors dealt from the same state share classes and partitions. */
    uint64_t states[] = {state, ~state, state + 1};
    for (int64_t tensor = below(MOST_TENSORS); tensor >= 0; tensor--) {
        size_t choice = (size_t)below(COUNT_OF(states));
        uint64_t resumed = state;
        state = states[choice];
        area whole = {.ndim = (int)below(MOST_DIMS + 1)};
        for (int axis = 0; axis < whole.ndim; axis++) {
            whole.shape[axis] = below(20) == 0 ? 0 : 1 + below(LONGEST_SIDE);
        }
        const char name[] = {(char)('a' + tensor), 0};
        if (is_even && whole.ndim > 0) {
            deal_evenly(name, &whole, 1 + (size_t)below((int64_t)ranks));
        } else {
            deal(name, &whole);
        }
        state = resumed;
    }
}

/* ---- The reference ---- */

/* Elements are numbered in a grid that holds any of the tensors. */
static bool has_element(region part, int element) {
    for (int axis = 0; axis < part.ndim; axis++, element /= LONGEST_SIDE) {
        int64_t index = element % LONGEST_SIDE - part.offset[axis];
        if (index < 0 || index >= part.shape[axis]) {
            return false;
        }
    }
    return element == 0;
}

/* The least distance of a rank that holds it. Notes whether two hold it in different regions. */
static int nearest_holder(const char *name, int element, bool *conflict) {
    int nearest = NOBODY;
    region first = {0};
    for (size_t rank = 0; rank < ranks; rank++) {
        for (size_t i = 0; i < held[rank].count; i++) {
            region part = manifest_region(&held[rank], i);
            if (manifest_name(&held[rank], i)[0] == name[0] && has_element(part, element)) {
                first = nearest == NOBODY ? part : first;
                *conflict = *conflict || !regions_equal(first, part);
                nearest = SMALLER(nearest, distances[rank]);
            }
        }
    }
    return nearest;
}

static bool has_conflict(void) {
    bool conflict = false;
    for (int i = 0; i < MOST_TENSORS * GRID; i++) {
        nearest_holder((char[]){(char)('a' + i / GRID), 0}, i % GRID, &conflict);
    }
    return conflict;
}

static int nearest_for(const want *served, int element) {
    bool conflict = false;
    return nearest_holder(manifest_name(&holders.tensors, served->tensor), element, &conflict);
}

static const want *first_want_with_gap(void) {
    for (size_t i = 0; i < want_count * GRID; i++) {
        const want *next = &wants[i / GRID];
        int element = (int)(i % GRID);
        if (has_element(next->part, element) && nearest_for(next, element) == NOBODY) {
            return next;
        }
    }
    return NULL;
}

/* ---- The checks ---- */

static void check_named_gap(const want *unserved) {
    area gap = {.ndim = unserved->part.ndim};
    char *next = strchr(error.message, '[');
    require(next != NULL);
    for (int axis = 0; axis < gap.ndim; axis++) {
        gap.offset[axis] = strtol(next + 1, &next, 10);
        gap.shape[axis] = strtol(next + 1, &next, 10) - gap.offset[axis];
        require(gap.shape[axis] > 0);
    }
    require(strstr(next, "] of ")[5] == manifest_name(&holders.tensors, unserved->tensor)[0]);
    for (int element = 0; element < GRID; element++) {
        require(!has_element(region_of(&gap), element) ||
                (has_element(unserved->part, element) && nearest_for(unserved, element) == NOBODY));
    }
}

static void check_piece(size_t rank, size_t index, int sources[MOST_WANTS][GRID]) {
    const piece_list *list = &found.ranks[rank].shared->first;
    const want *served = &wants[list->wants[index]];
    require(list->pieces.entries[index].bytes > 0);
    require(index == 0 || list->wants[index - 1] <= list->wants[index]);
    require(strcmp(manifest_name(&held[rank], list->held[index]),
                   manifest_name(&holders.tensors, served->tensor)) == 0);
    for (int element = 0; element < GRID; element++) {
        if (has_element(rank_list_region(found.ranks[rank], index), element)) {
            require(has_element(manifest_region(&held[rank], list->held[index]), element));
            require(distances[rank] == nearest_for(served, element));
            sources[list->wants[index]][element]++;
        }
    }
}

static void check_travel(size_t rank) {
    const piece_list *list = &found.ranks[rank].shared->first;
    blob encoded[MOST_RANKS] = {0};
    piece_list arrived = {0};
    manifest own = {0};
    require(shard_map_holdings(&holders, rank, &own, &error) == WSYNC_OK);
    require(manifests_are_equal(&own, &held[rank]));
    require(shared_list_encode(found.ranks[rank].shared, encoded, &error) == WSYNC_OK);
    require(piece_list_decode(&arrived, &own, blob_span(&encoded[rank]), &error) == WSYNC_OK);
    require(arrived.pieces.count == list->pieces.count);
    for (size_t i = 0; i < list->pieces.count; i++) {
        require(arrived.held[i] == list->held[i]);
        require(arrived.pieces.entries[i].offset == list->pieces.entries[i].offset);
        require(regions_equal(manifest_region(&arrived.pieces, i),
                              rank_list_region(found.ranks[rank], i)));
    }
    manifest_destroy(&own);
    piece_list_destroy(&arrived);
    for (size_t i = 0; i < MOST_RANKS; i++) {
        blob_destroy(&encoded[i]);
    }
}

static void check_lists(void) {
    int sources[MOST_WANTS][GRID] = {0};
    require(found.rank_count == ranks);
    for (size_t rank = 0; rank < ranks; rank++) {
        for (size_t i = 0; i < source_choice_payload(&found, rank)->count; i++) {
            check_piece(rank, i, sources);
        }
        check_travel(rank);
    }
    for (size_t i = 0; i < want_count * GRID; i++) {
        require(sources[i / GRID][i % GRID] == has_element(wants[i / GRID].part, (int)(i % GRID)));
    }
}

START_TEST(each_wanted_element_has_exactly_one_nearest_source) {
    int conflicts = 0;
    int gaps = 0;
    int shared = 0;
    for (seed = 0; seed < SEEDS; seed++) {
        state = span_hash((span){(const char *)&seed, sizeof(seed)});
        invent_holdings();
        wsync_status status = holdings_decode(&holders, held, ranks, &error);
        require(status == (has_conflict() ? WSYNC_ERR_MISMATCH : WSYNC_OK));
        if (status != WSYNC_OK) {
            conflicts++;
            continue;
        }
        want_count = holders.tensors.count > 0 ? 1 + (size_t)below(MOST_WANTS) : 0;
        for (size_t i = 0; i < want_count; i++) {
            uint32_t tensor = (uint32_t)below((int64_t)holders.tensors.count);
            region whole = manifest_region(&holders.tensors, tensor);
            bool repeats = i > 0 && region_contains(whole, wants[i - 1].part) && below(2) == 0;
            wanted[i] = repeats ? wanted[i - 1] : random_part(whole);
            wants[i] = (want){tensor, region_of(&wanted[i])};
        }
        const want *unserved = first_want_with_gap();
        status = source_choice_build(&found, &holders, wants, want_count, distances, &error);
        require(status == (unserved != NULL ? WSYNC_ERR_MISMATCH : WSYNC_OK));
        if (unserved != NULL) {
            gaps++;
            check_named_gap(unserved);
        } else {
            check_lists();
            shared +=
                found.ranks[0].shared->rank_count > 1 && found.ranks[0].shared->region_count > 0;
        }
    }
    ck_assert_int_gt(conflicts, SEEDS / 50);
    ck_assert_int_gt(shared, SEEDS / 50);
    ck_assert_int_gt(gaps, SEEDS / 50);
    ck_assert_int_lt(conflicts + gaps, SEEDS / 2);
    holdings_destroy(held, MOST_RANKS);
    shard_map_destroy(&holders);
    source_choice_destroy(&found);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_test(suite_case(suite, "random"), each_wanted_element_has_exactly_one_nearest_source);
}
