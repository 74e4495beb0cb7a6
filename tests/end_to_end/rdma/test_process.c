/* What loading and using UCX may not do to the application's process. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/end_to_end/rdma/fabric.h"

typedef struct snapshot {
    void (*handlers[NSIG])(int);
    char mmap_code[32];
    size_t variables;
} snapshot;

static snapshot take_snapshot(void) {
    snapshot taken;
    memset(&taken, 0, sizeof taken);
    for (int number = 1; number < SIGRTMIN - 2; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        taken.handlers[number] = action.sa_handler;
    }
    memcpy(taken.mmap_code, dlsym(RTLD_NEXT, "mmap"), sizeof taken.mmap_code);
    while (environ[taken.variables] != NULL) {
        taken.variables++;
    }
    return taken;
}

START_TEST(it_takes_no_signal_patches_nothing_and_exports_nothing) {
    fabric_open(_i);
    fixture.uses_threads = true;
    snapshot before = take_snapshot();
    fabric_trainer("");
    fabric_engine("");
    fabric_sync(1);
    snapshot after = take_snapshot();
    ck_assert_mem_eq(after.handlers, before.handlers, sizeof after.handlers);
    ck_assert_mem_eq(after.mmap_code, before.mmap_code, sizeof after.mmap_code);
    ck_assert_uint_eq(after.variables, before.variables);
    ck_assert_ptr_null(dlsym(RTLD_DEFAULT, "ucp_get_version"));
}
END_TEST

static wsync_status exit_now(child_process *self, wsync_error *error) {
    (void)error;
    /* LeakSanitizer does not look in the memory that is shared with the test. */
    static volatile child_process_own still_open;
    still_open = self->own;
    (void)still_open;
    exit(EXIT_SUCCESS);
}

START_TEST(it_prints_nothing_on_a_failure_or_an_exit_with_handles_open) {
    fabric_open(_i);
    int output = memfd_create("output", 0);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    setenv("UCX_MISSPELT", "1", 1);
    fabric_trainer("");
    child_process *ends[] = {fabric_engine(""), fixture.trainer};
    child_process *refused = fabric_engine("ucx_transports=no_such");
    fixture_start_update(1);
    fixture_expect(refused, WSYNC_ERR_TRANSPORT, "UCX cannot find a device");
    fixture_signal(refused, SIGKILL);
    for (int i = 0; i < 2; i++) {
        fixture_expect(ends[i], WSYNC_OK, "");
    }
    int statuses[] = {-1, -1};
    for (int i = 0; i < 2; i++) {
        fixture_post(ends[i], exit_now);
        waitpid(ends[i]->process, &statuses[i], 0);
        ends[i]->alive = false;
    }
    char printed[1024] = "";
    ck_assert_msg(pread(output, printed, sizeof printed - 1, 0) == 0, "it printed: %s", printed);
    ck_assert_int_eq(statuses[0] | statuses[1], 0);
}
END_TEST

START_TEST(a_library_that_is_missing_or_is_not_ucx_is_named) {
    fabric_open(_i);
    fabric_trainer("");
    fabric_engine("");
    child_process *missing = fabric_engine("ucx_library=/no/such/libucp.so.0");
    child_process *wrong = fabric_engine("ucx_library=libm.so.6");
    fixture_start_update(1);
    fixture_expect(missing, WSYNC_ERR_TRANSPORT, "install it, or set ucx_library");
    fixture_expect(wrong, WSYNC_ERR_TRANSPORT, "libm.so.6 is not the libucp of UCX");
    fixture_expect_ready(fixture.engines[0], 1);
    fixture_expect(fixture.trainer, WSYNC_OK, "");
}
END_TEST

void add_tests(Suite *suite) {
    fabric_add_test(suite, "untouched", it_takes_no_signal_patches_nothing_and_exports_nothing,
                    false);
    fabric_add_test(suite, "quiet", it_prints_nothing_on_a_failure_or_an_exit_with_handles_open,
                    false);
    fabric_add_test(suite, "library", a_library_that_is_missing_or_is_not_ucx_is_named, false);
}
