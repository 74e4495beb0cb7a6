/* Packing and unpacking where the kernels change course: the edges of groups and tiles, every
 * alignment, and every value that a cast can meet. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/copy_records.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/rig.h"

enum {
    FIRST_CAST = 7 /* in rig_type_pairs */
};

START_TEST(every_pair_of_alignments_and_short_length_is_exact) {
    rig boxes = {0};
    for (size_t pair = 0; pair < RIG_TYPE_PAIRS; pair++) {
        const copy_type *types = rig_type_pairs[pair];
        for (uint64_t source = 0; source <= 16; source += reference_size(types[0])) {
            for (uint64_t target = 0; target <= 16; target += reference_size(types[1])) {
                for (int64_t length = 0; length < 70; length += 1 + length / 8) {
                    copy_box box = rig_box(types, 1, &length);
                    box.source = source;
                    box.target = target;
                    box.position = source + target;
                    rig_add(&boxes, box);
                }
            }
        }
    }
    rig_check(&boxes, _i);
}
END_TEST

START_TEST(lengths_around_a_tile_are_exact_with_and_without_digests) {
    for (int digests = 0; digests < 2; digests++) {
        rig boxes = {.without_digests = !digests};
        for (size_t pair = 0; pair < RIG_TYPE_PAIRS; pair++) {
            const copy_type *types = rig_type_pairs[pair];
            int64_t tile = copy_tile_elements(reference_size(types[0]), reference_size(types[1]));
            const int64_t lengths[] = {tile - 1, tile, tile + 1, 3 * tile + 7};
            for (size_t i = 0; i < COUNT_OF(lengths); i++) {
                rig_add(&boxes, rig_box(types, 1, &lengths[i]));
            }
        }
        rig_check(&boxes, _i);
    }
}
END_TEST

static void check_transposed(rig_engine engine, bool packs) {
    static const int64_t shapes[][2] = {{15, 300}, {16, 16}, {127, 129}, {256, 384}, {300, 17}};
    rig boxes = {0};
    for (size_t pair = 0; pair < RIG_TYPE_PAIRS; pair++) {
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            copy_box box = rig_box(rig_type_pairs[pair], 2, shapes[i]);
            int64_t *strides = packs ? box.source_strides : box.target_strides;
            strides[0] = 1;
            strides[1] = shapes[i][0];
            rig_add(&boxes, box);
        }
    }
    rig_check(&boxes, engine);
}

START_TEST(packing_gathers_transposed_sources) {
    check_transposed(_i, true);
}
END_TEST

START_TEST(unpacking_scatters_into_transposed_targets) {
    check_transposed(_i, false);
}
END_TEST

/* Every upper half, over lower halves at and beside the ties of both narrow types. A 16-bit source
 * reads the same bytes, and so meets each of its own values. */
START_TEST(casts_round_to_nearest_even_and_keep_infinities_and_nans) {
    static const uint32_t lower[] = {0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001};
    const size_t count = COUNT_OF(lower) << 16;
    const size_t lead = 128 / sizeof(uint32_t); /* the rig's guard before a first box */
    uint32_t *words = calloc(lead + count, sizeof *words);
    ck_assert_ptr_nonnull(words);
    for (size_t i = 0; i < count; i++) {
        words[lead + i] = (uint32_t)(i / COUNT_OF(lower)) << 16 | lower[i % COUNT_OF(lower)];
    }
    for (size_t pair = FIRST_CAST; pair < RIG_TYPE_PAIRS; pair++) {
        int64_t length = (int64_t)(count * 4 / reference_size(rig_type_pairs[pair][0]));
        rig boxes = {.contents = words};
        rig_add(&boxes, rig_box(rig_type_pairs[pair], 1, &length));
        ck_assert_uint_eq(boxes.source_size, (lead + count) * sizeof *words);
        rig_check(&boxes, _i);
    }
    free(words);
}
END_TEST

void add_tests(Suite *suite) {
    rig_add_test(suite, every_pair_of_alignments_and_short_length_is_exact);
    rig_add_test(suite, lengths_around_a_tile_are_exact_with_and_without_digests);
    rig_add_test(suite, packing_gathers_transposed_sources);
    rig_add_test(suite, unpacking_scatters_into_transposed_targets);
    rig_add_test(suite, casts_round_to_nearest_even_and_keep_infinities_and_nans);
}
