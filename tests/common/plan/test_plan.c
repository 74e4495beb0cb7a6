/* Plans on the host: what each chunk's copies read and write, judged one element at a time. */
#include <stdalign.h>

#include "common/plan/plan.h"
#include "tests/support/suite.h"

enum {
    SEEDS = 2000,
    LONGEST = 9,
    ROOM = 1024, /* elements, for a tensor or for the payload */
    UNWRITTEN = -1
};

static wsync_error error = WSYNC_ERROR_INIT;
static uint64_t draws;

static int64_t draw_below(int64_t limit) {
    return (int64_t)(hash_mix(++draws) % (uint64_t)limit);
}

/* A box of a matrix of int32, stored by rows or by columns, with a gap after each. */
typedef struct matrix {
    int64_t shape[2];
    int64_t offset[2];
    int64_t strides[2];
    int32_t elements[ROOM];
    wsync_view view;
} matrix;

static void draw_matrix(matrix *self, const int64_t *whole, bool is_shard) {
    for (int axis = 0; axis < 2; axis++) {
        self->offset[axis] = is_shard ? draw_below(whole[axis]) : 0;
        int64_t rest = whole[axis] - self->offset[axis];
        self->shape[axis] = is_shard ? 1 + draw_below(rest) : rest;
    }
    int64_t inner = draw_below(2);
    self->strides[inner] = 1;
    self->strides[1 - inner] = self->shape[inner] + draw_below(3);
    for (size_t i = 0; i < ROOM; i++) {
        self->elements[i] = UNWRITTEN;
    }
    self->view = (wsync_view){.struct_size = sizeof(wsync_view),
                              .name = "matrix",
                              .data = self->elements,
                              .dtype = WSYNC_INT32,
                              .device = WSYNC_CPU,
                              .ndim = 2,
                              .shape = self->shape,
                              .strides = self->strides,
                              .global_shape = whole,
                              .offset = self->offset};
}

/* Each element becomes its position in the whole matrix. */
static void number_elements(matrix *self) {
    for (int64_t row = 0; row < self->shape[0]; row++) {
        for (int64_t column = 0; column < self->shape[1]; column++) {
            self->elements[row * self->strides[0] + column * self->strides[1]] =
                (int32_t)((self->offset[0] + row) * self->view.global_shape[1] + self->offset[1] +
                          column);
        }
    }
}

/* Cuts the copy into chunks of random sizes, runs them last to first, and gives its digest. */
static uint64_t run_in_chunks(const plan_copy *copy, uint64_t source_base, uint64_t target_base) {
    plan made = {0};
    plan_reset(&made, false);
    size_t chunks = 0;
    for (uint64_t begin = 0; begin < copy->tensors->payload_bytes; chunks++) {
        uint64_t end = begin + 16 * (uint64_t)(1 + draw_below(8));
        assert_ok(plan_add(&made, copy, (byte_range){begin, end}, &error));
        assert_ok(plan_cut(&made, &error));
        begin = end;
    }
    ck_assert_uint_eq(made.chunk_count, chunks);
    uint64_t digest = 0;
    for (size_t i = made.step_count; i-- > 0;) {
        copy_on_cpu(&(copy_launch){.table = &made.host_table,
                                   .batch = made.steps[i].batch,
                                   .source_base = source_base,
                                   .target_base = target_base,
                                   .digests = &digest},
                    NULL);
    }
    plan_destroy(&made);
    return digest;
}

START_TEST(a_matrix_that_is_packed_in_chunks_unpacks_into_any_shard) {
    for (int seed = 0; seed < SEEDS; seed++) {
        int64_t whole[] = {1 + draw_below(LONGEST), 1 + draw_below(LONGEST)};
        manifest tensors = {0};
        assert_ok(manifest_add(&tensors, span_of_text("before"), WSYNC_UINT8, 1, (int64_t[]){3},
                               NO_TENSOR, &error));
        assert_ok(manifest_add(&tensors, span_of_text("matrix"), WSYNC_INT32, 2, whole, NO_TENSOR,
                               &error));
        const manifest_entry *entry = &tensors.entries[1];
        matrix source;
        draw_matrix(&source, whole, false);
        number_elements(&source);
        alignas(16) int32_t packed[ROOM] = {0};
        plan_copy copy = {.tensors = &tensors,
                          .tensor = 1,
                          .device = WSYNC_CPU,
                          .source = plan_side_of_view(&source.view),
                          .target = plan_side_of_payload(entry),
                          .store = true,
                          .source_digest = COPY_NO_DIGEST,
                          .target_digest = 0};
        uint64_t sent = run_in_chunks(&copy, 0, (uintptr_t)packed);
        for (int64_t i = 0; i < whole[0] * whole[1]; i++) {
            ck_assert_int_eq(packed[entry->offset / sizeof(int32_t) + (size_t)i], i);
        }

        matrix target;
        draw_matrix(&target, whole, draw_below(4) > 0);
        matrix expected = target;
        number_elements(&expected);
        copy.source = copy.target;
        copy.target = plan_side_of_view(&target.view);
        uint64_t received = run_in_chunks(&copy, (uintptr_t)packed, 0);
        ck_assert_mem_eq(target.elements, expected.elements, sizeof(target.elements));
        ck_assert(target.shape[0] < whole[0] || target.shape[1] < whole[1] || received == sent);
        manifest_destroy(&tensors);
    }
}
END_TEST

/* Unpacks to one of the copy's offsets, and gives the digest. */
static uint64_t run_at_offset(const plan_copy *copy, uint32_t offset, const int32_t *packed) {
    plan made = {0};
    for (uint64_t begin = 0; begin < copy->tensors->payload_bytes; begin += 48) {
        assert_ok(plan_add(&made, copy, (byte_range){begin, begin + 48}, &error));
        assert_ok(plan_cut(&made, &error));
    }
    assert_ok(plan_finish(&made, &error));
    uint64_t digest = 0;
    for (size_t i = 0; i < made.step_count; i++) {
        copy_on_cpu(&(copy_launch){.table = &made.host_table,
                                   .batch = made.steps[i].batch,
                                   .source_base = (uintptr_t)packed,
                                   .digests = &digest,
                                   .shift_start =
                                       made.host_table.shift_start + offset * sizeof(copy_shift)},
                    NULL);
    }
    plan_destroy(&made);
    return digest;
}

START_TEST(a_plan_for_several_offsets_does_what_a_plan_for_each_does) {
    enum {
        OFFSETS = 3
    };
    int32_t packed[ROOM];
    for (size_t i = 0; i < ROOM; i++) {
        packed[i] = (int32_t)hash_mix(i);
    }
    for (int seed = 0; seed < SEEDS; seed++) {
        int64_t whole[] = {1 + draw_below(LONGEST), 1 + draw_below(LONGEST)};
        matrix target;
        draw_matrix(&target, whole, draw_below(2) == 0);
        int64_t shape[] = {1 + draw_below(target.shape[0]), 1 + draw_below(target.shape[1])};
        int64_t offsets[2 * OFFSETS];
        for (size_t i = 0; i < COUNT_OF(offsets); i++) {
            offsets[i] = target.offset[i % 2] + draw_below(target.shape[i % 2] - shape[i % 2] + 1);
        }
        manifest pieces = {0};
        wsync_view piece = {.dtype = WSYNC_INT32,
                            .ndim = 2,
                            .shape = shape,
                            .global_shape = whole,
                            .offset = offsets};
        assert_ok(manifest_add_view(&pieces, span_of_text("matrix"), &piece, NO_TENSOR, &error));
        plan_copy copy = {.tensors = &pieces,
                          .device = WSYNC_CPU,
                          .source = plan_side_of_payload(pieces.entries),
                          .target = plan_side_of_view(&target.view),
                          .store = draw_below(5) > 0,
                          .source_digest = COPY_NO_DIGEST,
                          .offsets = {offsets, OFFSETS, (uint32_t)draw_below(5)}};
        uint64_t misalignment = draw_below(3) == 0;
        copy.target.address += misalignment;
        matrix expected = target;
        uint32_t chosen = (uint32_t)draw_below(OFFSETS);
        uint64_t digest = run_at_offset(&copy, chosen, packed);
        copy.target.address = (uintptr_t)expected.elements + misalignment;
        copy.offsets = (plan_offsets){offsets + 2 * (size_t)chosen, 1, 0};
        ck_assert_uint_eq(digest, run_at_offset(&copy, 0, packed));
        ck_assert_mem_eq(target.elements, expected.elements, sizeof(target.elements));
        manifest_destroy(&pieces);
    }
}
END_TEST

static wsync_status note_visit(void *context, uint32_t tensor, byte_range range,
                               wsync_error *unused) {
    (void)range;
    (void)unused;
    *(unsigned *)context |= 1U << tensor;
    return WSYNC_OK;
}

START_TEST(a_chunk_visits_the_names_whose_bytes_it_has_and_those_tied_to_them) {
    manifest tensors = {0};
    const char *names[] = {"embed", "layer", "head"};
    for (uint32_t i = 0; i < COUNT_OF(names); i++) {
        assert_ok(manifest_add(&tensors, span_of_text(names[i]), WSYNC_UINT8, 1, (int64_t[]){1024},
                               i == 2 ? 0 : NO_TENSOR, &error));
    }
    const byte_range chunks[] = {{0, 512}, {512, 1536}, {1536, 2048}};
    const unsigned expected[] = {1 | 4, 1 | 2 | 4, 2};
    size_t cursor = 0;
    for (size_t i = 0; i < COUNT_OF(chunks); i++) {
        unsigned visited = 0;
        assert_ok(plan_visit(&tensors, &cursor, chunks[i], note_visit, &visited, &error));
        ck_assert_uint_eq(visited, expected[i]);
    }
    manifest_destroy(&tensors);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "plan");
    tcase_add_test(tests, a_matrix_that_is_packed_in_chunks_unpacks_into_any_shard);
    tcase_add_test(tests, a_plan_for_several_offsets_does_what_a_plan_for_each_does);
    tcase_add_test(tests, a_chunk_visits_the_names_whose_bytes_it_has_and_those_tied_to_them);
}
