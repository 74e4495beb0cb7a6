#include "tests/common/collective/exercise.h"

#include <inttypes.h>

enum {
    GUARD_BYTES = 64,
    GUARD = 0x5a
};

static char *place_input(const member *self, unsigned skew) {
    return self->arena + GUARD_BYTES + skew;
}

static char *place_output(const member *self, unsigned skew) {
    return place_input(self, skew) + self->team->arena_size / 2;
}

static char *staged(const member *self) {
    return self->staging + GUARD_BYTES;
}

/* Writes the staged bytes, with guards around them. */
static void upload(member *self, char *target, uint64_t size) {
    memset(self->staging, GUARD, GUARD_BYTES);
    memset(staged(self) + size, GUARD, GUARD_BYTES);
    member_write(self, target - GUARD_BYTES, self->staging, size + 2 * GUARD_BYTES);
}

static void poison(member *self, char *target, uint64_t size) {
    expect(size + 4 * GUARD_BYTES <= self->team->arena_size / 2, "the arena is too small");
    memset(staged(self), GUARD, size);
    upload(self, target, size);
}

static void download(member *self, const char *source, uint64_t size) {
    expect_ok(wsync_group_synchronize(self->group, self->stream, &self->error));
    member_read(self, self->staging, source - GUARD_BYTES, size + 2 * GUARD_BYTES);
    for (int i = 0; i < GUARD_BYTES; i++) {
        expect(self->staging[i] == GUARD && staged(self)[size + i] == GUARD,
               "a byte beside the output of %" PRIu64 " bytes was written", size);
    }
}

static oracle oracle_for(const member *self, const reduce_case *test) {
    const group_tuning *tuning = &self->team->tuning;
    bool by_nccl = self->device != WSYNC_CPU &&
                   (tuning->apart || tuning->algorithm == ALGORITHM_NCCL || self->ranks > 8);
    /* A rank alone copies, and so keeps a NaN's bits. */
    oracle_values values = by_nccl            ? ORACLE_WHOLE
                           : self->ranks == 1 ? ORACLE_ORDINARY
                                              : test->values;
    return (oracle){test->dtype, test->reduction, values, self->ranks, test->seed};
}

static uint64_t size_of(const reduce_case *test) {
    return (uint64_t)test->count * wsync_dtype_bits(test->dtype) / 8;
}

static char *input_of(const member *self, const reduce_case *test) {
    return test->input ? test->input : place_input(self, test->skew);
}

static char *output_of(const member *self, const reduce_case *test) {
    return test->in_place ? input_of(self, test)
           : test->output ? test->output
                          : place_output(self, test->skew);
}

void exercise_load(member *self, const reduce_case *test) {
    oracle truth = oracle_for(self, test);
    if (!test->in_place) {
        poison(self, output_of(self, test), size_of(test));
    }
    oracle_fill_input(&truth, self->rank, staged(self), (uint64_t)test->count);
    upload(self, input_of(self, test), size_of(test));
}

wsync_status exercise_call(member *self, const reduce_case *test) {
    wsync_view input = member_vector(self, input_of(self, test), test->dtype, &test->count);
    wsync_view output = member_vector(self, output_of(self, test), test->dtype, &test->count);
    return wsync_group_all_reduce(self->group, &input, test->in_place ? NULL : &output,
                                  test->reduction, self->stream, &self->error);
}

void exercise_verify(member *self, const reduce_case *test) {
    oracle truth = oracle_for(self, test);
    download(self, output_of(self, test), size_of(test));
    int64_t wrong = (int64_t)oracle_first_wrong(&truth, staged(self), (uint64_t)test->count);
    expect(wrong == test->count,
           "element %" PRId64 " of %" PRId64 " %s is wrong (reduction %d, seed %" PRIu64 ")", wrong,
           test->count, wsync_dtype_name(test->dtype), test->reduction, test->seed);
}

void exercise_reduce(member *self, reduce_case test) {
    exercise_load(self, &test);
    expect_ok(exercise_call(self, &test));
    exercise_verify(self, &test);
}

static char byte_of(uint64_t key, uint64_t offset) {
    return (char)((key + offset) * UINT64_C(0x9e3779b97f4a7c15) >> 56);
}

static void fixture_bytes(member *self, uint64_t seed, uint64_t size) {
    uint64_t key = oracle_hash(seed, (uint64_t)self->rank);
    for (uint64_t i = 0; i < size; i++) {
        staged(self)[i] = byte_of(key, i);
    }
}

static bool holds_bytes(const char *found, uint64_t seed, int rank, uint64_t first, uint64_t size) {
    uint64_t key = oracle_hash(seed, (uint64_t)rank);
    uint64_t i = 0;
    while (i < size && found[i] == byte_of(key, first + i)) {
        i++;
    }
    return i == size;
}

void exercise_gather(member *self, gather_case test) {
    int64_t shape[COUNT_OF(test.shape)] = {self->ranks};
    int axis = test.dim < 0 ? test.dim + test.ndim : test.dim;
    uint64_t rows = 1;
    uint64_t row_size = wsync_dtype_bits(test.dtype) / 8;
    for (int i = 0; i < test.ndim; i++) {
        shape[i] = test.shape[i] * (i == axis ? self->ranks : 1);
        *(i < axis ? &rows : &row_size) *= (uint64_t)test.shape[i];
    }
    uint64_t size = rows * row_size;
    char *gathered = place_output(self, test.skew);
    char *own =
        test.in_place ? gathered + size * (uint64_t)self->rank : place_input(self, test.skew);
    wsync_view input = member_vector(self, own, test.dtype, test.shape);
    wsync_view output = member_vector(self, gathered, test.dtype, shape);
    input.ndim = test.ndim;
    output.ndim = LARGER(test.ndim, 1);
    poison(self, gathered, size * (uint64_t)self->ranks);
    fixture_bytes(self, test.seed, size);
    upload(self, own, size);
    expect_ok(
        wsync_group_all_gather(self->group, &input, &output, test.dim, self->stream, &self->error));
    download(self, gathered, size * (uint64_t)self->ranks);
    const char *found = staged(self);
    for (uint64_t row = 0; row < rows; row++) {
        for (int rank = 0; rank < self->ranks; rank++, found += row_size) {
            expect(holds_bytes(found, test.seed, rank, row * row_size, row_size),
                   "row %" PRIu64 " of %" PRIu64 " bytes from rank %d is wrong", row, row_size,
                   rank);
        }
    }
}

void exercise_broadcast(member *self, int64_t size, int source, unsigned skew, uint64_t seed) {
    wsync_view tensor = member_vector(self, place_input(self, skew), WSYNC_UINT8, &size);
    fixture_bytes(self, seed, (uint64_t)size);
    upload(self, tensor.data, (uint64_t)size);
    expect_ok(wsync_group_broadcast(self->group, &tensor, source, self->stream, &self->error));
    download(self, tensor.data, (uint64_t)size);
    expect(holds_bytes(staged(self), seed, source, 0, (uint64_t)size),
           "a broadcast of %" PRId64 " bytes from rank %d is wrong", size, source);
}

void exercise_any(member *self, uint64_t seed, int64_t largest) {
    static const wsync_dtype dtypes[] = {WSYNC_FLOAT32, WSYNC_FLOAT16, WSYNC_BFLOAT16, WSYNC_INT32,
                                         WSYNC_INT64};
    uint64_t kind = oracle_hash(seed, 0) % 8;
    wsync_dtype dtype = dtypes[oracle_hash(seed, 1) % COUNT_OF(dtypes)];
    int64_t count =
        (int64_t)(oracle_hash(seed, 2) % (uint64_t)largest >> oracle_hash(seed, 3) % 12);
    uint64_t choice = oracle_hash(seed, 4) % 840;
    /* Ranks need not agree on their alignment. */
    unsigned skew = oracle_hash(seed, 5 + (uint64_t)self->rank) % 4 == 0 ? 1 + choice % 15 : 0;
    if (kind == 0) {
        expect_ok(wsync_group_barrier(self->group, &self->error));
    } else if (kind == 1) {
        exercise_broadcast(self, count, (int)choice % self->ranks, skew, seed);
    } else if (kind == 2) {
        int64_t rows = 1 + (int64_t)choice % 5;
        exercise_gather(self, (gather_case){dtype,
                                            2,
                                            {rows, count / rows / self->ranks},
                                            (int)choice % 4 - 2,
                                            seed,
                                            false,
                                            skew});
    } else {
        exercise_reduce(self, (reduce_case){.dtype = dtype,
                                            .reduction = (wsync_reduction)(1 + choice % 3),
                                            .count = count,
                                            .seed = seed,
                                            .values = kind == 3 ? ORACLE_EXTREME : ORACLE_ORDINARY,
                                            .in_place = choice % 2,
                                            .skew = skew});
    }
}
