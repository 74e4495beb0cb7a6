/* TEST_SEED and TEST_RUNS choose the first run, and how many there are. TEST_JOBS processes share
 * them, which changes no result. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/simulation/world.h"
#include "tests/support/suite.h"

enum {
    USUAL_RUNS = 5000,
    MOST_VIOLATIONS_SHOWN = 10
};

#define PATH_NAME(name) #name,
static const char *const path_names[PATH_COUNT] = {FOR_PATHS(PATH_NAME)};

/* Gives how many runs broke a rule. */
static int run_seeds(uint64_t first, uint64_t end, uint64_t stride, tally *total) {
    int violations = 0;
    for (uint64_t seed = first; seed < end && violations < MOST_VIOLATIONS_SHOWN; seed += stride) {
        const char *violation = world_run(seed, NO_BUG, total);
        if (violation) {
            printf("seed %" PRIu64 ": %s\n", seed, violation);
            violations++;
        }
    }
    return violations;
}

START_TEST(no_run_breaks_a_rule_and_every_path_is_reached) {
    uint64_t first = suite_number("TEST_SEED", 1);
    uint64_t runs = suite_number("TEST_RUNS", USUAL_RUNS);
    uint64_t jobs = suite_number("TEST_JOBS", 1);
    tally *totals =
        mmap(NULL, jobs * sizeof(tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(totals, MAP_FAILED);
    for (uint64_t job = 1; job < jobs; job++) {
        pid_t child = fork();
        ck_assert_int_ge(child, 0);
        if (child == 0) {
            _exit(run_seeds(first + job, first + runs, jobs, &totals[job]));
        }
    }
    bool has_failed = run_seeds(first, first + runs, jobs, totals) > 0;
    for (int status = 0; wait(&status) > 0;) {
        has_failed |= status != 0;
    }
    ck_assert_msg(!has_failed, "a run broke a rule or crashed");
    printf("%10" PRIu64 " runs\n", runs);
    for (size_t path = 0; path < PATH_COUNT; path++) {
        uint64_t reached = 0;
        for (uint64_t job = 0; job < jobs; job++) {
            reached += totals[job].reached[path];
        }
        printf("%10" PRIu64 " %s\n", reached, path_names[path]);
        /* Fewer runs are for repeating a seed. */
        ck_assert_msg(reached > 0 || runs < USUAL_RUNS, "no run reached %s", path_names[path]);
    }
}
END_TEST

START_TEST(a_seed_gives_the_same_run_again) {
    tally runs[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        ck_assert_ptr_null(world_run(77, NO_BUG, &runs[i]));
    }
    ck_assert_mem_eq(&runs[0], &runs[1], sizeof(tally));
}
END_TEST

static const char *const symptoms[BUG_COUNT] = {
    [EARLY_ACK] = "a slot was refilled",
    [EARLY_REFILL] = "a slot was refilled",
    [COMMIT_WITHOUT_GRANT] = "does not hold the version",
    [WRITE_BEFORE_ACCEPT] = "wrote before it had accepted",
    [REPLICAS_IGNORED] = "serve different versions",
    [BASE_UNCHECKED] = "does not hold the version",
    [FOLLOWERS_UNASKED] = "a slot was refilled",
    [DEADLINES_IGNORED] = "hangs",
    [NEWCOMERS_IGNORED] = "a late joiner does not get",
    [NEVER_WITHDRAWN] = "holds up a newer snapshot",
    [WITHDRAWAL_ABORTS] = "a withdrawal failed",
    [FRONT_OVERWRITTEN] = "does not hold the version",
    [SCHEDULE_IGNORED] = "does not hold the version",
    [SPARE_UNGUARDED] = "was written while it was read",
    [POLL_VOTES_IGNORED] = "serve different versions",
    [END_VOTES_IGNORED] = "serve different versions",
    [DIRTY_ENGINE_HIDDEN] = "do not converge",
    [FALLBACK_SKIPS_CHUNK] = "is not sent a chunk that it lacks",
};

START_TEST(a_planted_bug_is_caught) {
    tally total = {0};
    const char *violation = NULL;
    for (uint64_t seed = 1; seed <= 5000 && !(violation && strstr(violation, symptoms[_i]));
         seed++) {
        violation = world_run(seed, (planted_bug)_i, &total);
    }
    assert_contains(violation ? violation : "", symptoms[_i]);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *runs = suite_case(suite, "runs");
    tcase_add_test(runs, no_run_breaks_a_rule_and_every_path_is_reached);
    tcase_add_test(runs, a_seed_gives_the_same_run_again);
    tcase_add_loop_test(suite_case(suite, "bugs"), a_planted_bug_is_caught, NO_BUG + 1, BUG_COUNT);
}
