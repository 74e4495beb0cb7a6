/* Boxes of random shape, order, strides, alignment, type and position. */
#include "tests/kernels/reference.h"
#include "tests/kernels/rig.h"

static bool one_in(int64_t chances) {
    return rig_between(1, chances) == 1;
}

static void shuffle_dims(int *order, int ndim) {
    for (int i = 1; i < ndim; i++) {
        int other = (int)rig_between(0, i);
        int moved = order[i];
        order[i] = order[other];
        order[other] = moved;
    }
}

/* Any view that slicing, flipping and permuting a tensor can give. */
static void choose_strides(const copy_box *box, int64_t *strides, bool may_expand) {
    int order[COPY_MAX_DIMS];
    for (int i = 0; i < box->ndim; i++) {
        order[i] = box->ndim - 1 - i;
    }
    if (one_in(2)) {
        shuffle_dims(order, box->ndim);
    }
    int64_t stride = one_in(6) ? rig_between(2, 3) : 1;
    for (int i = 0; i < box->ndim; i++) {
        int dim = order[i];
        strides[dim] = one_in(10) ? -stride : stride;
        if (may_expand && one_in(12)) {
            strides[dim] = 0;
        } else {
            stride = stride * box->shape[dim] + (one_in(3) ? rig_between(1, 17) : 0);
        }
    }
}

static void choose_positions(copy_box *box) {
    box->position = one_in(4) ? 0 : rig_random() >> rig_between(24, 60);
    int64_t stride = one_in(8) ? rig_between(2, 5) : 1;
    for (int dim = box->ndim - 1; dim >= 0; dim--) {
        box->position_strides[dim] = stride;
        stride *= box->shape[dim] + (one_in(4) ? rig_between(1, 9) : 0);
    }
}

static uint32_t choose_digest(void) {
    return one_in(3) ? COPY_NO_DIGEST : (uint32_t)rig_between(0, RIG_DIGESTS - 1);
}

static copy_box random_box(int most_dims, int64_t longest_side, int64_t most_elements) {
    int ndim = (int)rig_between(0, most_dims);
    int64_t shape[COPY_MAX_DIMS];
    for (int dim = 0; dim < ndim; dim++) {
        shape[dim] = rig_between(1, longest_side < most_elements ? longest_side : most_elements);
        if (shape[dim] > 16 && one_in(2)) {
            shape[dim] -= shape[dim] % 16;
        }
        most_elements /= shape[dim];
    }
    copy_box box = rig_box(rig_type_pairs[rig_between(0, RIG_TYPE_PAIRS - 1)], ndim, shape);
    choose_strides(&box, box.source_strides, true);
    choose_strides(&box, box.target_strides, false);
    choose_positions(&box);
    box.source = one_in(2) ? 0 : rig_between(0, 63) * reference_size(box.source_type);
    box.target = one_in(2) ? 0 : rig_between(0, 63) * reference_size(box.target_type);
    box.store = !one_in(8);
    box.source_digest = choose_digest();
    box.target_digest = choose_digest();
    return box;
}

static void check_random(rig_engine engine, int count, int most_dims, int64_t longest_side,
                         int64_t most_elements) {
    rig boxes = {0};
    for (int i = 0; i < count; i++) {
        rig_add(&boxes, random_box(most_dims, longest_side, most_elements));
    }
    rig_check(&boxes, engine);
}

START_TEST(thousands_of_small_boxes_match_the_reference) {
    check_random(_i, 3000, 4, 24, 600);
}
END_TEST

START_TEST(boxes_of_several_tiles_match_the_reference) {
    check_random(_i, 150, 3, 300, 90000);
}
END_TEST

START_TEST(boxes_with_long_sides_match_the_reference) {
    check_random(_i, 60, 2, 50000, 100000);
}
END_TEST

START_TEST(boxes_of_many_dimensions_match_the_reference) {
    check_random(_i, 60, COPY_MAX_DIMS, 3, 40000);
}
END_TEST

void add_tests(Suite *suite) {
    rig_add_test(suite, thousands_of_small_boxes_match_the_reference);
    rig_add_test(suite, boxes_of_several_tiles_match_the_reference);
    rig_add_test(suite, boxes_with_long_sides_match_the_reference);
    rig_add_test(suite, boxes_of_many_dimensions_match_the_reference);
}
