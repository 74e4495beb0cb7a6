#include <fenv.h>

#include "common/base/memory.h"
#include "common/collective/call.h"
#include "tests/kernels/reduce_oracle.h"
#include "tests/support/suite.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum {
    MOST_SOURCES = 17,
    ROOM = 8 * 1100,
    GUARD = 0x5a
};

static const wsync_dtype dtypes[] = {WSYNC_FLOAT32, WSYNC_FLOAT16, WSYNC_BFLOAT16, WSYNC_INT32,
                                     WSYNC_INT64};

static char inputs[MOST_SOURCES][ROOM];
static char output[ROOM];
static const char *sources[MOST_SOURCES];
static char *targets[2];

/* Every address is `skew` past an aligned one. The second target is the last source. */
static reduce_job make_job(const oracle *truth, uint64_t count, size_t skew) {
    for (int rank = 0; rank < truth->ranks; rank++) {
        oracle_fill_input(truth, rank, inputs[rank] + skew, count);
        sources[rank] = inputs[rank] + skew;
    }
    memset(output, GUARD, sizeof output);
    targets[0] = output + skew;
    targets[1] = inputs[truth->ranks - 1] + skew;
    reduce_job job = {.fold = call_operator(&(group_call){.detail = truth->reduction}),
                      .source_count = truth->ranks,
                      .target_count = 2,
                      .sources = sources,
                      .targets = targets,
                      .size = count * wsync_dtype_bits(truth->dtype) / 8};
    call_reduce_type(truth->dtype, &job.type);
    return job;
}

static void check_job(const oracle *truth, const reduce_job *job, uint64_t count) {
    uint64_t wrong = oracle_first_wrong(truth, targets[0], count);
    if (wrong != count || memcmp(targets[0], targets[1], job->size) != 0 ||
        targets[0][job->size] != GUARD) {
        ck_abort_msg("%s, reduction %d, %d sources: wrong from %d of %d",
                     wsync_dtype_name(truth->dtype), truth->reduction, truth->ranks, (int)wrong,
                     (int)count);
    }
}

static void check_every_path(const oracle *truth, uint64_t count, size_t skew) {
    for (reduce_path path = REDUCE_PORTABLE; path <= reduce_fastest_path(); path++) {
        reduce_job job = make_job(truth, count, skew);
        reduce_on_cpu(&job, path);
        check_job(truth, &job, count);
    }
}

START_TEST(every_path_equals_the_reference) {
    static const int counts[] = {1, 2, 3, 8, MOST_SOURCES};
    for (wsync_reduction reduction = WSYNC_SUM; reduction <= WSYNC_MAX; reduction++) {
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            check_every_path(&(oracle){dtypes[_i], reduction, ORACLE_ORDINARY, counts[i], i}, 1021,
                             0);
            check_every_path(&(oracle){dtypes[_i], reduction, ORACLE_EXTREME, counts[i], i}, 1021,
                             0);
        }
    }
}
END_TEST

START_TEST(any_length_and_address_will_do) {
    for (uint64_t count = 0; count < 100; count++) {
        check_every_path(&(oracle){dtypes[_i], WSYNC_SUM, ORACLE_ORDINARY, 3, count}, count,
                         count % 7);
    }
}
END_TEST

START_TEST(sums_are_in_float32_and_in_order) {
    /* In bfloat16, 256 + 1 + 1 would stay 256. In another order, 2^24 + 1 + 1 would grow. */
    const uint16_t narrow[] = {0x4380, 0x3F80, 0x3F80};
    const float wide[] = {16777216, 1, 1};
    uint16_t narrow_sum = 0;
    float wide_sum = 0;
    for (reduce_path path = REDUCE_PORTABLE; path <= reduce_fastest_path(); path++) {
        for (int i = 0; i < 3; i++) {
            sources[i] = (const char *)&narrow[i];
            sources[3 + i] = (const char *)&wide[i];
        }
        targets[0] = (char *)&narrow_sum;
        targets[1] = (char *)&wide_sum;
        reduce_job job = {.type = REDUCE_BFLOAT16,
                          .source_count = 3,
                          .target_count = 1,
                          .sources = sources,
                          .targets = targets,
                          .size = sizeof narrow_sum};
        reduce_on_cpu(&job, path);
        job = (reduce_job){.type = REDUCE_FLOAT32,
                           .source_count = 3,
                           .target_count = 1,
                           .sources = sources + 3,
                           .targets = targets + 1,
                           .size = sizeof wide_sum};
        reduce_on_cpu(&job, path);
        ck_assert_uint_eq(narrow_sum, 0x4381);
        ck_assert(wide_sum == 16777216);
    }
}
END_TEST

START_TEST(the_callers_floating_point_modes_neither_matter_nor_change) {
    oracle truth = {WSYNC_FLOAT32, WSYNC_SUM, _i ? ORACLE_EXTREME : ORACLE_ORDINARY, 4, 9};
    reduce_job job = make_job(&truth, 1000, 0);
    fesetround(FE_UPWARD);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040); /* flush subnormals to zero */
#endif
    reduce_on_cpu(&job, reduce_fastest_path());
    volatile float tiny = 1e-30F;
    volatile float sum = 1.0F + tiny;
    fesetenv(FE_DFL_ENV);
    ck_assert(sum > 1.0F);
    check_job(&truth, &job, 1000);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "reduce");
    tcase_add_loop_test(tests, every_path_equals_the_reference, 0, COUNT_OF(dtypes));
    tcase_add_loop_test(tests, any_length_and_address_will_do, 0, COUNT_OF(dtypes));
    tcase_add_test(tests, sums_are_in_float32_and_in_order);
    tcase_add_loop_test(tests, the_callers_floating_point_modes_neither_matter_nor_change, 0, 2);
}
