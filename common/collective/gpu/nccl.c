#include "common/collective/gpu/nccl.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/thread.h"

struct nccl_communicator {
    void *handle;
    wsync_device device;
    nccl_wait_limit limit;
    pthread_mutex_t lock; /* held inside NCCL, since no other call may overlap an abort */
    atomic_bool aborted;
    bool has_aborter;
    pthread_t aborter;
};

static const nccl_backend *installed = &built_in_nccl;

const nccl_backend *nccl_installed(void) {
    return installed;
}

void nccl_install(const nccl_backend *backend) {
    installed = backend;
}

wsync_status nccl_load(int *version, wsync_error *error) {
    return installed->load(version, error);
}

wsync_status nccl_identify_card(wsync_device device, uint64_t *card, wsync_error *error) {
    return installed->identify_card(device, card, error);
}

int64_t nccl_time_to_connect(int64_t timeout) {
    return LARGER(timeout, installed->time_to_connect);
}

static wsync_status explain(wsync_status status, const char *action, wsync_error *error) {
    if (status != WSYNC_OK) {
        error_add_context(error, "NCCL cannot %s", action);
    }
    return status;
}

wsync_status nccl_make_id(wsync_device device, nccl_id *id, wsync_error *error) {
    int version = 0;
    TRY(nccl_load(&version, error));
    return explain(installed->make_id(device, id, error), "listen", error);
}

/* On success the lock is held. */
static wsync_status enter(nccl_communicator *self, wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    if (atomic_load(&self->aborted)) {
        pthread_mutex_unlock(&self->lock);
        return error_set(error, WSYNC_ERR_ABORTED, "NCCL was aborted");
    }
    return WSYNC_OK;
}

static wsync_status leave(nccl_communicator *self, wsync_status status, const char *action,
                          wsync_error *error) {
    pthread_mutex_unlock(&self->lock);
    return explain(status, action, error);
}

static wsync_status ask(nccl_communicator *self, const char *action, bool *is_busy,
                        wsync_error *error) {
    TRY(enter(self, error));
    return leave(self, installed->progress(self->device, self->handle, is_busy, error), action,
                 error);
}

/* Waits for the last call to be carried out. */
static wsync_status finish(nccl_communicator *self, const char *action, wsync_error *error) {
    const nccl_wait_limit *limit = &self->limit;
    int64_t start = clock_now();
    for (bool is_busy = true; is_busy;) {
        int64_t now = clock_now();
        TRY(limit->check(limit->context, now, error));
        if (now - start >= limit->timeout) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "NCCL did not %s in %g s", action,
                             clock_seconds(limit->timeout));
        }
        if (now - start < MILLISECOND) {
            sched_yield();
        } else {
            clock_sleep(200 * MICROSECOND);
        }
        TRY(ask(self, action, &is_busy, error));
    }
    return WSYNC_OK;
}

wsync_status nccl_open(nccl_communicator **self, wsync_device device,
                       const nccl_membership *rank_slot, nccl_wait_limit limit,
                       wsync_error *error) {
    int version = 0;
    *self = NULL;
    TRY(nccl_load(&version, error));
    nccl_communicator *made = *self = calloc(1, sizeof *made);
    if (!made) {
        return error_no_memory(error);
    }
    made->device = device;
    made->limit = limit;
    pthread_mutex_init(&made->lock, NULL);
    const char *action = "connect the ranks";
    TRY(explain(installed->open(device, rank_slot, &made->handle, error), action, error));
    return finish(made, action, error);
}

static void *run_abort(void *context) {
    nccl_communicator *self = context;
    pthread_mutex_lock(&self->lock);
    void *handle = self->handle;
    pthread_mutex_unlock(&self->lock);
    if (handle) {
        installed->abort(self->device, handle);
    }
    return NULL;
}

/* NCCL's abort stops its kernels at once, but then blocks: for ever, if a graph still uses the
 * communicator. So it gets a thread of its own. */
void nccl_abort(nccl_communicator *self) {
    if (atomic_exchange(&self->aborted, true)) {
        return;
    }
    self->has_aborter = thread_start(&self->aborter, run_abort, self);
    if (!self->has_aborter) {
        run_abort(self);
    }
}

void nccl_close(nccl_communicator *self) {
    if (!self) {
        return;
    }
    nccl_abort(self);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct timespec deadline =
        clock_timespec(now.tv_sec * SECOND + now.tv_nsec + installed->time_to_abort);
    if (self->has_aborter && pthread_timedjoin_np(self->aborter, NULL, &deadline) != 0) {
        log_write(WSYNC_LOG_WARNING,
                  "NCCL is still closing a communicator; does a CUDA graph still use it?");
        pthread_detach(self->aborter); /* it still uses `self`, so that is not freed */
        return;
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

wsync_status nccl_queue(nccl_communicator *self, const nccl_call *calls, size_t count,
                        wsync_stream stream, wsync_error *error) {
    static const char *const actions[] = {[NCCL_CALL_ALL_REDUCE] = "queue an allreduce",
                                          [NCCL_CALL_ALL_GATHER] = "queue an allgather",
                                          [NCCL_CALL_BROADCAST] = "queue a broadcast",
                                          [NCCL_CALL_SEND] = "queue a send",
                                          [NCCL_CALL_RECEIVE] = "queue a receive"};
    const char *action = actions[calls->verb];
    bool is_busy = false;
    TRY(enter(self, error));
    wsync_status status =
        installed->queue(self->device, self->handle, calls, count, stream, &is_busy, error);
    TRY(leave(self, status, action, error));
    return is_busy ? finish(self, action, error) : WSYNC_OK;
}

wsync_status nccl_broadcast(nccl_communicator *self, void *data, uint64_t size, int source,
                            wsync_stream stream, wsync_error *error) {
    nccl_call call = {.verb = NCCL_CALL_BROADCAST, .output = data, .size = size, .peer = source};
    return nccl_queue(self, &call, 1, stream, error);
}

wsync_status nccl_check(nccl_communicator *self, wsync_error *error) {
    bool is_busy = false;
    return ask(self, "finish its work", &is_busy, error);
}
