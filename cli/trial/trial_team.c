#include "cli/trial/trial_team.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "cli/trial/local_job.h"
#include "common/base/clock.h"

#define LONGEST_TASK (900 * SECOND)
#define LONGEST_EXIT (10 * SECOND)

enum {
    INTERRUPT_CHECK_MILLISECONDS = 200
};

static _Noreturn void become_peer(const team *self, pid_t parent, int socket,
                                  wsync_settings *configured) {
    /* Not SIGKILL, so that the producer still removes its socket's files. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    for (size_t i = 0; i < self->count; i++) {
        close(self->members[i].socket);
    }
    if (getppid() == parent) {
        peer_serve(socket, configured);
    }
    _exit(EXIT_SUCCESS);
}

static wsync_status place_member(team *self, wsync_settings *configured, wsync_error *error) {
    team_member *member = &self->members[self->count];
    size_t producers = self->plan.producers;
    if (self->count < producers) {
        snprintf(member->name, sizeof member->name, producers > 1 ? "producer-%zu" : "producer",
                 self->count);
        return local_job_place(configured, self->count, producers, error);
    }
    snprintf(member->name, sizeof member->name, "consumer-%zu", self->count - producers + 1);
    bool is_replica = self->plan.is_replica;
    TRY(wsync_settings_set(configured, "replica", is_replica ? "engine" : "", error));
    TRY(is_replica
            ? local_job_place(configured, self->count - producers, self->plan.consumers, error)
            : local_job_place(configured, 0, 1, error));
    return wsync_settings_set(configured, "name", member->name, error);
}

static wsync_status add_member(team *self, wsync_settings *configured, wsync_error *error) {
    team_member *member = &self->members[self->count];
    TRY(place_member(self, configured, error));
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        return error_from_errno(error, "cannot make a socket for %s", member->name);
    }
    pid_t parent = getpid();
    member->socket = ends[0];
    member->process = fork();
    if (member->process < 0) {
        wsync_status status = error_from_errno(error, "cannot start %s", member->name);
        close(ends[0]);
        close(ends[1]);
        return status;
    }
    self->count++;
    if (member->process == 0) {
        become_peer(self, parent, ends[1], configured);
    }
    close(ends[1]);
    return WSYNC_OK;
}

wsync_status team_start(team *self, wsync_settings *producer, wsync_settings *consumer,
                        team_plan plan, wsync_error *error) {
    self->plan = plan;
    self->members = calloc(plan.producers + plan.consumers, sizeof *self->members);
    if (!self->members) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < plan.producers + plan.consumers; i++) {
        TRY(add_member(self, i < plan.producers ? producer : consumer, error));
    }
    return WSYNC_OK;
}

static void stop_members(team *self, size_t first, size_t end) {
    for (size_t i = first; i < end; i++) {
        close(self->members[i].socket);
        if (self->members[i].working) {
            kill(self->members[i].process, SIGTERM);
        }
    }
    int64_t deadline = clock_now() + LONGEST_EXIT;
    for (size_t i = first; i < end; i++) {
        pid_t process = self->members[i].process;
        while (waitpid(process, NULL, WNOHANG) == 0) {
            if (clock_now() > deadline) {
                kill(process, SIGKILL);
                waitpid(process, NULL, 0);
                break;
            }
            clock_sleep(2 * MILLISECOND);
        }
    }
}

void team_stop(team *self) {
    size_t producers = self->count < self->plan.producers ? self->count : self->plan.producers;
    /* Consumers first: they may map the producer's memory. */
    stop_members(self, producers, self->count);
    stop_members(self, 0, producers);
    free(self->members);
    *self = (team){0};
}

void team_order(team *self, size_t first, size_t end, const peer_order *order) {
    for (size_t i = first; i < end; i++) {
        /* If the member has died, team_wait finds its socket closed. */
        (void)send(self->members[i].socket, order, sizeof *order, MSG_NOSIGNAL);
        self->members[i].working = true;
    }
}

static wsync_status take_answer(team_member *member, wsync_error *error) {
    member->working = false;
    ssize_t size = recv(member->socket, &member->answer, sizeof member->answer, MSG_DONTWAIT);
    if (size != (ssize_t)sizeof member->answer) {
        return error_set(error, WSYNC_ERR_PEER, "%s died; did memory run out?", member->name);
    }
    const wsync_error *told = &member->answer.error;
    if (told->status != WSYNC_OK) {
        return error_set(error, told->status, "%s: %s", member->name, told->message);
    }
    return WSYNC_OK;
}

wsync_status team_wait(team *self, wsync_error *error) {
    int64_t deadline = clock_now() + LONGEST_TASK;
    for (;;) {
        struct pollfd sockets[TEAM_MOST_PRODUCERS + TEAM_MOST_CONSUMERS];
        const team_member *awaited = NULL;
        for (size_t i = 0; i < self->count; i++) {
            const team_member *member = &self->members[i];
            sockets[i] = (struct pollfd){member->working ? member->socket : -1, POLLIN, 0};
            awaited = member->working ? member : awaited;
        }
        if (!awaited) {
            return WSYNC_OK;
        }
        if (clock_now() > deadline) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "%s has not answered for %.0f s",
                             awaited->name, clock_seconds(LONGEST_TASK));
        }
        poll(sockets, self->count, INTERRUPT_CHECK_MILLISECONDS);
        TRY(interrupt_check(error));
        for (size_t i = 0; i < self->count; i++) {
            if (sockets[i].revents) {
                TRY(take_answer(&self->members[i], error));
            }
        }
    }
}
