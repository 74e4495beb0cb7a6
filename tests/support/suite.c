#include "tests/support/suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/device/device.h"

enum {
    TEST_SECONDS = 120
};

static Suite *skipped_cases;
static bool missing_required_gpu;

/* Asks in a child, because a process that has used CUDA cannot fork tests that use it. */
int suite_count_gpus(void) {
    static int count = -1;
    if (count < 0) {
        pid_t child = fork();
        if (child == 0) {
            int found = 0;
            _exit(device_gpus()->count(&found, NULL) == WSYNC_OK ? found : 0);
        }
        int status = 0;
        waitpid(child, &status, 0);
        count = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
    }
    return count;
}

uint64_t suite_number(const char *name, uint64_t usual) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 0) : usual;
}

TCase *suite_case(Suite *suite, const char *name) {
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, TEST_SECONDS);
    suite_add_tcase(suite, tests);
    return tests;
}

TCase *suite_gpu_case(Suite *suite, const char *name, int gpus) {
    if (suite_count_gpus() < gpus) {
        const char *required = getenv("WEIGHTSYNC_REQUIRE_GPU");
        bool fail = gpus == 1 && required && strcmp(required, "1") == 0;
        printf("%s: %s needs %d GPU(s)\n", fail ? "FAILED" : "skipped", name, gpus);
        missing_required_gpu = missing_required_gpu || fail;
        suite = skipped_cases;
    }
    TCase *tests = suite_case(suite, name);
    tcase_set_tags(tests, "gpu");
    return tests;
}

int main(int argc, char **argv) {
    (void)argc;
    setvbuf(stdout, NULL, _IOLBF, 0);
    Suite *suite = suite_create(basename(argv[0]));
    skipped_cases = suite_create("skipped");
    add_tests(suite);
    srunner_free(srunner_create(skipped_cases));

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed || missing_required_gpu ? EXIT_FAILURE : EXIT_SUCCESS;
}
