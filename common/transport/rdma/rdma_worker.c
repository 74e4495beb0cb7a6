#include "common/transport/rdma/rdma_worker.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/base/thread.h"
#include "common/transport/rdma/gpu_context.h"

/* Not every transport of UCX can wake a sleeper, so the thread polls. It only yields for a moment
 * after anything has happened, and then pauses for a small part of the time since. */
#define SPIN_TIME (200 * MICROSECOND)
#define PAUSES_PER_WAIT 32
#define LONGEST_PAUSE (20 * MILLISECOND)

struct rdma_worker {
    /* Under `all_lock`. */
    const resources *owner;
    size_t users;
    rdma_worker *next;

    wsync_device gpu;
    int wakeup_fd; /* an eventfd */
    pthread_t thread;
    bool is_running;
    atomic_bool is_stopping;
    atomic_int callers; /* that wait for the lock, which the thread would otherwise keep retaking */

    pthread_mutex_t lock;
    bool is_in_context; /* the thread that holds the lock */
    ucx_worker ucx;
    rdma_task *tasks;
    shared_buffer *retired;
    size_t retired_count;
    size_t retired_capacity;
};

static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;
static rdma_worker *all_workers;
static uint64_t owning_process;

ucx_worker *rdma_worker_lock(rdma_worker *self) {
    self->callers++;
    pthread_mutex_lock(&self->lock);
    self->callers--;
    self->is_in_context = gpu_context_enter(self->gpu);
    return &self->ucx;
}

void rdma_worker_unlock(rdma_worker *self) {
    if (self->is_in_context) {
        gpu_context_leave();
    }
    pthread_mutex_unlock(&self->lock);
}

void rdma_worker_wake(rdma_worker *self) {
    (void)eventfd_write(self->wakeup_fd, 1);
}

/* True if it was woken. */
static bool doze(rdma_worker *self, int64_t longest) {
    struct pollfd watched = {self->wakeup_fd, POLLIN, 0};
    struct timespec limit = clock_timespec(longest);
    eventfd_t wakeups = 0;
    return ppoll(&watched, 1, &limit, NULL) > 0 && eventfd_read(self->wakeup_fd, &wakeups) == 0;
}

static bool take_turn(rdma_worker *self) {
    pthread_mutex_lock(&self->lock);
    bool has_moved = ucx_progress(&self->ucx);
    for (rdma_task *task = self->tasks; task != NULL; task = task->next) {
        has_moved |= task->step(task, &self->ucx);
    }
    pthread_mutex_unlock(&self->lock);
    return has_moved;
}

static void *run(void *context) {
    rdma_worker *self = context;
    bool is_in_context = gpu_context_enter(self->gpu);
    for (int64_t moved_at = clock_now(); !self->is_stopping;) {
        int64_t quiet = clock_now() - moved_at;
        if (self->callers == 0 && take_turn(self)) {
            moved_at = clock_now();
        } else if (quiet < SPIN_TIME) {
            sched_yield();
        } else {
            bool is_woken = doze(self, SMALLER(quiet / PAUSES_PER_WAIT, LONGEST_PAUSE));
            moved_at = is_woken ? clock_now() : moved_at;
        }
    }
    if (is_in_context) {
        gpu_context_leave();
    }
    return NULL;
}

static void stop_thread(rdma_worker *self) {
    if (self->is_running) {
        self->is_stopping = true;
        rdma_worker_wake(self);
        pthread_join(self->thread, NULL);
        self->is_running = false;
    }
}

/* An application may exit with handles open, and UCX's destructors then unload its modules. */
static void stop_all_threads(void) {
    if (owning_process == identity_of_process() && pthread_mutex_trylock(&all_lock) == 0) {
        for (rdma_worker *each = all_workers; each != NULL; each = each->next) {
            stop_thread(each);
        }
        pthread_mutex_unlock(&all_lock);
    }
}

static void destroy(rdma_worker *self) {
    stop_thread(self);
    ucx_close(rdma_worker_lock(self));
    rdma_worker_unlock(self);
    for (size_t i = 0; i < self->retired_count; i++) {
        shared_buffer_close(&self->retired[i]);
    }
    if (self->wakeup_fd >= 0) {
        close(self->wakeup_fd);
    }
    pthread_mutex_destroy(&self->lock);
    free(self->retired);
    free(self);
}

/* UCX starts a thread of its own, which must take none of the application's signals. */
static wsync_status open_ucx(rdma_worker *self, const settings *values, wsync_error *error) {
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    ucx_worker *locked = rdma_worker_lock(self);
    wsync_status status = ucx_open(locked, values, self->is_in_context, error);
    rdma_worker_unlock(self);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return status;
}

static wsync_status start(rdma_worker *self, const resources *owner, wsync_error *error) {
    const settings *values = &owner->values;
    self->owner = owner;
    self->gpu = values->rdma_memory != PLACEMENT_CPU ? owner->gpu : WSYNC_CPU;
    pthread_mutex_init(&self->lock, NULL);
    self->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->wakeup_fd < 0) {
        return error_from_errno(error, "cannot make an eventfd");
    }
    TRY(open_ucx(self, values, error));
    if (self->gpu != WSYNC_CPU && !self->ucx.reaches_gpu && values->rdma_memory == PLACEMENT_CUDA) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "rdma_memory is cuda, but this UCX has no CUDA support");
    }
    self->gpu = self->ucx.reaches_gpu ? self->gpu : WSYNC_CPU;
    self->is_running = thread_start(&self->thread, run, self);
    return self->is_running ? WSYNC_OK : error_from_errno(error, "cannot start a thread for UCX");
}

/* With `all_lock` held. */
static wsync_status find_or_create(const resources *owner, rdma_worker **found,
                                   wsync_error *error) {
    for (*found = all_workers; *found != NULL; *found = (*found)->next) {
        if ((*found)->owner == owner) {
            return WSYNC_OK;
        }
    }
    rdma_worker *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    wsync_status status = start(self, owner, error);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    if (owning_process == 0) {
        owning_process = identity_of_process();
        (void)atexit(stop_all_threads);
    }
    self->next = all_workers;
    *found = all_workers = self;
    return WSYNC_OK;
}

wsync_status rdma_worker_acquire(const resources *owner, rdma_worker **made, wsync_error *error) {
    TRY(ucx_check(&owner->values, error));
    pthread_mutex_lock(&all_lock);
    wsync_status status = find_or_create(owner, made, error);
    if (status == WSYNC_OK) {
        (*made)->users++;
    }
    pthread_mutex_unlock(&all_lock);
    return status;
}

rdma_worker *rdma_worker_retain(rdma_worker *self) {
    pthread_mutex_lock(&all_lock);
    self->users++;
    pthread_mutex_unlock(&all_lock);
    return self;
}

void rdma_worker_release(rdma_worker *self) {
    pthread_mutex_lock(&all_lock);
    bool is_last = --self->users == 0;
    for (rdma_worker **link = &all_workers; is_last && *link != NULL; link = &(*link)->next) {
        if (*link == self) {
            *link = self->next;
            break;
        }
    }
    pthread_mutex_unlock(&all_lock);
    if (is_last) {
        destroy(self);
    }
}

void rdma_worker_abandon(rdma_worker *self) {
    pthread_mutex_lock(&all_lock);
    self->owner = NULL;
    pthread_mutex_unlock(&all_lock);
}

wsync_device rdma_worker_gpu(const rdma_worker *self) {
    return self->gpu;
}

void rdma_worker_add_task(rdma_worker *self, rdma_task *task) {
    task->next = self->tasks;
    self->tasks = task;
}

void rdma_worker_remove_task(rdma_worker *self, rdma_task *task) {
    rdma_task **link = &self->tasks;
    while (*link != task) {
        link = &(*link)->next;
    }
    *link = task->next;
}

void rdma_worker_retire(rdma_worker *self, const shared_buffer *memory) {
    if (!self->ucx.may_emulate) {
        return;
    }
    shared_buffer kept = shared_buffer_retain(memory);
    /* With no room in the list, it is kept for good. */
    if (array_reserve(&self->retired, &self->retired_capacity, self->retired_count + 1,
                      sizeof(kept))) {
        self->retired[self->retired_count++] = kept;
    }
}
