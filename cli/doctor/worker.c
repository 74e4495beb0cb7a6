#include "cli/doctor/worker.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "common/base/memory.h"
#include "common/device/device.h"

/* Longer than any of the library's own deadlines, which give better reasons. */
#define LONGEST_STEP (60 * SECOND)
#define LONGEST_EXIT (10 * SECOND)

enum {
    INTERRUPT_CHECK_MILLISECONDS = 200
};

/* A mask that is there already names the cards that this process may use, perhaps by UUID. */
static void hide_other_cards(int card) {
    char name[128];
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    snprintf(name, sizeof name, "%d", card);
    for (int i = 0; mask != NULL && i <= card; i++) {
        size_t length = strcspn(mask, ",");
        snprintf(name, sizeof name, "%.*s", (int)length, mask);
        mask += length + (mask[length] == ',');
    }
    setenv("CUDA_VISIBLE_DEVICES", name, 1);
}

static _Noreturn void serve(const worker *self, pid_t parent, int socket) {
    /* Not SIGKILL, so that a producer still removes its socket's files. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (self->only_card != WORKER_SEES_ALL) {
        hide_other_cards(self->only_card);
    }
    probe end = {.given = self->given};
    probe_answer answer;
    while (getppid() == parent && !interrupt_requested()) {
        probe_order order;
        struct pollfd watched = {socket, POLLIN, 0};
        if (poll(&watched, 1, INTERRUPT_CHECK_MILLISECONDS) <= 0) {
            continue;
        }
        if (recv(socket, &order, sizeof order, 0) != (ssize_t)sizeof order) {
            break;
        }
        probe_run(&end, &order, &answer);
        (void)send(socket, &answer, sizeof answer, MSG_NOSIGNAL);
    }
    probe_run(&end, &(probe_order){.step = PROBE_CLOSE}, &answer);
    _exit(EXIT_SUCCESS);
}

static void start(worker *self) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        return;
    }
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        close(ends[0]);
        serve(self, parent, ends[1]);
    }
    close(ends[1]);
    if (child < 0) {
        close(ends[0]);
        return;
    }
    self->process = child;
    self->socket = ends[0];
}

/* Gives its status. */
static int reap(worker *self, int64_t deadline) {
    int status = 0;
    while (waitpid(self->process, &status, WNOHANG) == 0) {
        if (clock_now() > deadline) {
            kill(self->process, SIGKILL);
            waitpid(self->process, &status, 0);
            break;
        }
        clock_sleep(2 * MILLISECOND);
    }
    close(self->socket);
    self->process = 0;
    return status;
}

void worker_order(worker *self, const probe_order *order) {
    if (self->process == 0) {
        start(self);
    }
    self->deadline = clock_now() + LONGEST_STEP;
    if (self->process != 0) {
        (void)send(self->socket, order, sizeof *order, MSG_NOSIGNAL);
    }
}

static wsync_status take_answer(worker *self, probe_answer *answer, wsync_error *error) {
    if (self->process == 0) {
        return error_set(error, WSYNC_ERR_RESOURCE, "cannot start a process");
    }
    struct pollfd watched = {self->socket, POLLIN, 0};
    while (poll(&watched, 1, INTERRUPT_CHECK_MILLISECONDS) <= 0) {
        TRY(interrupt_check(error));
        if (clock_now() > self->deadline) {
            (void)reap(self, 0);
            return error_set(error, WSYNC_ERR_TIMEOUT, "its process hung for %g s, and was killed",
                             clock_seconds(LONGEST_STEP));
        }
    }
    if (recv(self->socket, answer, sizeof *answer, 0) == (ssize_t)sizeof *answer) {
        return WSYNC_OK;
    }
    int status = reap(self, clock_now() + LONGEST_EXIT);
    return error_set(error, WSYNC_ERR_RESOURCE, "its process died: %s",
                     WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited");
}

void worker_wait(worker *self, probe_answer *answer) {
    wsync_error failure = WSYNC_ERROR_INIT;
    if (take_answer(self, answer, &failure) != WSYNC_OK) {
        *answer = (probe_answer){.error = failure};
    }
}

void workers_stop(worker *all, size_t count) {
    for (worker *next = all; next < all + count; next++) {
        if (next->process != 0) {
            /* Later workers have inherited the socket, so closing it would tell this one nothing.
             */
            shutdown(next->socket, SHUT_RDWR);
            kill(next->process, SIGTERM);
        }
    }
    int64_t deadline = clock_now() + LONGEST_EXIT;
    for (worker *next = all; next < all + count; next++) {
        if (next->process != 0) {
            (void)reap(next, deadline);
        }
    }
}

int worker_count_gpus(void) {
    pid_t child = fork();
    if (child == 0) {
        int count = 0;
        _exit(device_gpus()->count(&count, NULL) == WSYNC_OK ? SMALLER(count, UINT8_MAX) : 0);
    }
    int status = 0;
    bool ended = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
    return ended ? WEXITSTATUS(status) : 0;
}
