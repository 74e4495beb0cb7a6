#include "common/transport/nccl/nccl_worker.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/thread.h"

/* Between looks at the stream: a small part of the time that its work has taken so far. */
#define SHORTEST_PAUSE (20 * MICROSECOND)
#define LONGEST_PAUSE (2 * MILLISECOND)
#define PAUSES_PER_WAIT 64

/* True if the eventfd was signalled. */
static bool doze(nccl_worker *self, int64_t longest) {
    struct pollfd watched = {self->wakeup_fd, POLLIN, 0};
    struct timespec limit = clock_timespec(longest);
    eventfd_t rings = 0;
    return ppoll(&watched, 1, &limit, NULL) > 0 && eventfd_read(self->wakeup_fd, &rings) == 0;
}

static void *run(void *context) {
    nccl_worker *self = context;
    event_loop_lock(&self->resources->event_loop);
    for (int64_t pause = 0; pause != NCCL_WORKER_DONE; pause = self->step(self->context)) {
        if (pause > 0) {
            event_loop_unlock(&self->resources->event_loop);
            (void)doze(self, pause);
            event_loop_lock(&self->resources->event_loop);
        }
    }
    event_loop_unlock(&self->resources->event_loop);
    return NULL;
}

wsync_status nccl_worker_start(nccl_worker *self, resources *owner, int64_t margin, nccl_step *step,
                               void *context, wsync_error *error) {
    self->resources = owner;
    self->margin = margin;
    self->step = step;
    self->context = context;
    self->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->wakeup_fd < 0) {
        return error_from_errno(error, "cannot make an eventfd");
    }
    const gpu_backend *gpus = device_gpus();
    TRY(gpus->stream_create(owner->gpu, &self->stream, error));
    for (size_t i = 0; i < COUNT_OF(self->fences); i++) {
        TRY(gpus->ops.fence_create(owner->gpu, &self->fences[i], error));
    }
    if (!thread_start(&self->thread, run, self)) {
        return error_from_errno(error, "cannot start a thread for NCCL");
    }
    self->running = true;
    return WSYNC_OK;
}

void nccl_worker_join(nccl_worker *self) {
    if (self->running) {
        pthread_join(self->thread, NULL);
    }
    const gpu_backend *gpus = device_gpus();
    for (size_t i = 0; i < COUNT_OF(self->fences); i++) {
        gpus->ops.fence_destroy(self->resources->gpu, self->fences[i]);
    }
    gpus->stream_destroy(self->resources->gpu, self->stream);
    if (self->wakeup_fd >= 0) {
        close(self->wakeup_fd);
    }
}

void nccl_worker_wake(nccl_worker *self) {
    (void)eventfd_write(self->wakeup_fd, 1);
}

void nccl_worker_interrupt(nccl_worker *self, int64_t at) {
    atomic_store(&self->interrupted_at, at);
    nccl_worker_wake(self);
}

static wsync_status check_wait(void *context, int64_t now, wsync_error *error) {
    nccl_worker *self = context;
    int64_t at = atomic_load(&self->interrupted_at);
    return at == 0 || now < at ? WSYNC_OK
                               : error_set(error, WSYNC_ERR_ABORTED, "NCCL was interrupted");
}

static void close_unlocked(nccl_worker *self) {
    if (self->communicator == NULL) {
        return;
    }
    nccl_close(self->communicator);
    self->communicator = NULL;
    self->finished = self->queued;
    wsync_device gpu = self->resources->gpu;
    wsync_error error = WSYNC_ERROR_INIT;
    if (device_ops_of(gpu)->fence_record(gpu, self->fences[0], self->stream, &error) != WSYNC_OK ||
        device_wait(gpu, self->fences[0], self->resources->values.timeout, NULL, &error) !=
            WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "NCCL's kernels outlast its abort: %s", error.message);
    }
}

void nccl_worker_close(nccl_worker *self) {
    event_loop_unlock(&self->resources->event_loop);
    close_unlocked(self);
    event_loop_lock(&self->resources->event_loop);
}

wsync_status nccl_worker_open(nccl_worker *self, nccl_membership membership, wsync_error *error) {
    atomic_store(&self->interrupted_at, 0);
    event_loop_unlock(&self->resources->event_loop);
    close_unlocked(self);
    nccl_wait_limit wait_limit = {
        nccl_time_to_connect(self->resources->values.timeout) + self->margin, check_wait, self};
    /* Even if it has been interrupted: the id's listener ends only once every rank has called. */
    wsync_status status =
        nccl_open(&self->communicator, self->resources->gpu, &membership, wait_limit, error);
    event_loop_lock(&self->resources->event_loop);
    return status;
}

wsync_status nccl_worker_queue(nccl_worker *self, const nccl_call *calls, size_t count,
                               wsync_error *error) {
    wsync_device gpu = self->resources->gpu;
    event_loop_unlock(&self->resources->event_loop);
    wsync_status status = nccl_queue(self->communicator, calls, count, self->stream, error);
    if (status == WSYNC_OK) {
        status = device_ops_of(gpu)->fence_record(
            gpu, self->fences[self->queued % NCCL_WORKER_DEPTH], self->stream, error);
    }
    if (self->queued++ == self->finished) {
        self->moved_at = clock_now();
    }
    event_loop_lock(&self->resources->event_loop);
    return status;
}

static wsync_status count_finished(nccl_worker *self, wsync_error *error) {
    wsync_device gpu = self->resources->gpu;
    for (bool passed = true; passed && self->finished < self->queued; self->finished += passed) {
        TRY(device_ops_of(gpu)->fence_query(gpu, self->fences[self->finished % NCCL_WORKER_DEPTH],
                                            &passed, error));
    }
    return WSYNC_OK;
}

static wsync_status watch_unlocked(nccl_worker *self, int64_t until, wsync_error *error) {
    for (uint64_t before = self->finished;;) {
        int64_t now = clock_now();
        TRY(count_finished(self, error));
        if (self->finished > before) {
            self->moved_at = now;
            return WSYNC_OK;
        }
        TRY(nccl_check(self->communicator, error));
        int64_t pause = LARGER((now - self->moved_at) / PAUSES_PER_WAIT, SHORTEST_PAUSE);
        if (now >= until || doze(self, SMALLER(pause, LONGEST_PAUSE))) {
            return WSYNC_OK;
        }
    }
}

wsync_status nccl_worker_watch(nccl_worker *self, int64_t until, wsync_error *error) {
    event_loop_unlock(&self->resources->event_loop);
    wsync_status status = watch_unlocked(self, until, error);
    event_loop_lock(&self->resources->event_loop);
    return status;
}
