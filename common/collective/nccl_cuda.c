#include "common/collective/nccl.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/device/cuda_context.h"

#define LIBRARY "libnccl.so.2"
#define LONGEST_ABORT (10 * SECOND)

/* The part of NCCL's binary interface that is used, so that building needs none of its files. */
enum {
    OLDEST_VERSION = 21800,
    RESULT_SUCCESS = 0,
    RESULT_IN_PROGRESS = 7,
    TYPE_UINT8 = 1
};
static const int type_codes[] = {[REDUCE_FLOAT32] = 7,
                                 [REDUCE_FLOAT16] = 6,
                                 [REDUCE_BFLOAT16] = 9,
                                 [REDUCE_INT32] = 2,
                                 [REDUCE_INT64] = 4};
static const int operator_codes[] = {[REDUCE_SUM] = 0, [REDUCE_MAX] = 2, [REDUCE_MIN] = 3};

/* As of the oldest version. A newer NCCL gives its later fields their defaults. */
typedef struct configuration {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
    int cluster_size;
    int fewest_blocks;
    int most_blocks;
    const char *network;
    int split_share;
    int next_field; /* a newer NCCL has one where this would be padding */
} configuration;

static struct {
    int (*version)(int *version);
    const char *(*result_text)(int result);
    const char *(*last_error)(void *handle);
    int (*make_id)(nccl_id *id);
    int (*open)(void **handle, int ranks, nccl_id id, int rank, configuration *given);
    int (*progress)(void *handle, int *result);
    int (*abort)(void *handle);
    int (*all_reduce)(const void *input, void *output, size_t count, int type, int fold,
                      void *handle, void *stream);
    int (*all_gather)(const void *input, void *output, size_t count, int type, void *handle,
                      void *stream);
    int (*broadcast)(const void *input, void *output, size_t count, int type, int source,
                     void *handle, void *stream);
} library;
static int loaded_version;
static wsync_error load_failure = WSYNC_ERROR_INIT;

struct nccl_communicator {
    void *handle;
    wsync_device device;
    nccl_patience patience;
    pthread_mutex_t lock; /* held inside NCCL, where an abort must find no other thread */
    atomic_bool aborted;
    bool has_aborter;
    pthread_t aborter;
};

static void load_once(void) {
    void *found = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    found = found ? found : dlopen(LIBRARY, RTLD_NOW);
    if (!found) {
        error_write(&load_failure, WSYNC_ERR_DEVICE,
                    "cannot load NCCL (%s); import PyTorch first, or set LD_LIBRARY_PATH",
                    dlerror());
        return;
    }
    const struct {
        const char *name;
        void *member;
    } wanted[] = {
        {"ncclGetVersion", &library.version},      {"ncclGetErrorString", &library.result_text},
        {"ncclGetLastError", &library.last_error}, {"ncclGetUniqueId", &library.make_id},
        {"ncclCommInitRankConfig", &library.open}, {"ncclCommGetAsyncError", &library.progress},
        {"ncclCommAbort", &library.abort},         {"ncclAllReduce", &library.all_reduce},
        {"ncclAllGather", &library.all_gather},    {"ncclBroadcast", &library.broadcast},
    };
    bool complete = true;
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        void *symbol = dlsym(found, wanted[i].name);
        complete = complete && symbol;
        memcpy(wanted[i].member, (const void *)&symbol, sizeof symbol);
    }
    if (!complete || library.version(&loaded_version) != RESULT_SUCCESS ||
        loaded_version < OLDEST_VERSION) {
        error_write(&load_failure, WSYNC_ERR_DEVICE, LIBRARY " is older than NCCL 2.18");
    }
}

wsync_status nccl_load(int *version, wsync_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    *version = loaded_version;
    return load_failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &load_failure);
}

static wsync_status refused(int result, const char *action, wsync_error *error) {
    return error_set(error, WSYNC_ERR_DEVICE, "NCCL cannot %s: %s (%s)", action,
                     library.result_text(result), library.last_error(NULL));
}

wsync_status nccl_make_id(wsync_device device, nccl_id *id, wsync_error *error) {
    int version = 0;
    cuda_scope scope;
    TRY(nccl_load(&version, error));
    TRY(cuda_enter(device, &scope, error));
    int result = library.make_id(id);
    cuda_leave(&scope);
    return result == RESULT_SUCCESS ? WSYNC_OK : refused(result, "listen", error);
}

/* On success the lock is held, and the device is current. */
static wsync_status enter(nccl_communicator *self, cuda_scope *scope, wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    wsync_status status = atomic_load(&self->aborted)
                              ? error_set(error, WSYNC_ERR_ABORTED, "NCCL was aborted")
                              : cuda_enter(self->device, scope, error);
    if (status != WSYNC_OK) {
        pthread_mutex_unlock(&self->lock);
    }
    return status;
}

static void leave(nccl_communicator *self, cuda_scope *scope) {
    cuda_leave(scope);
    pthread_mutex_unlock(&self->lock);
}

/* Leaves, and waits for the call that gave `result` to be carried out. */
static wsync_status finish(nccl_communicator *self, cuda_scope *scope, int result,
                           const char *action, wsync_error *error) {
    leave(self, scope);
    const nccl_patience *patience = &self->patience;
    for (int64_t start = clock_now(); result == RESULT_IN_PROGRESS;) {
        int64_t now = clock_now();
        TRY(patience->check(patience->context, now, error));
        if (now - start >= patience->timeout) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "NCCL did not %s in %g s", action,
                             clock_seconds(patience->timeout));
        }
        if (now - start < MILLISECOND) {
            sched_yield();
        } else {
            clock_sleep(200 * MICROSECOND);
        }
        TRY(enter(self, scope, error));
        int asked = library.progress(self->handle, &result);
        result = asked == RESULT_SUCCESS ? result : asked;
        leave(self, scope);
    }
    return result == RESULT_SUCCESS ? WSYNC_OK : refused(result, action, error);
}

wsync_status nccl_open(nccl_communicator **self, wsync_device device, const nccl_id *id, int rank,
                       int ranks, nccl_patience patience, wsync_error *error) {
    int version = 0;
    *self = NULL;
    TRY(nccl_load(&version, error));
    nccl_communicator *made = *self = calloc(1, sizeof *made);
    if (!made) {
        return error_no_memory(error);
    }
    made->device = device;
    made->patience = patience;
    pthread_mutex_init(&made->lock, NULL);
    configuration given = {.size = sizeof given,
                           .magic = 0xcafebeef,
                           .version = OLDEST_VERSION,
                           .blocking = 0,
                           .cluster_size = INT_MIN, /* which stands for the default */
                           .fewest_blocks = INT_MIN,
                           .most_blocks = INT_MIN,
                           .split_share = INT_MIN,
                           .next_field = INT_MIN};
    cuda_scope scope;
    TRY(enter(made, &scope, error));
    int result = library.open(&made->handle, ranks, *id, rank, &given);
    /* It may report success for having begun. */
    result = result == RESULT_SUCCESS ? RESULT_IN_PROGRESS : result;
    return finish(made, &scope, result, "connect the ranks", error);
}

static void *run_abort(void *context) {
    nccl_communicator *self = context;
    pthread_mutex_lock(&self->lock);
    void *handle = self->handle;
    pthread_mutex_unlock(&self->lock);
    cuda_scope scope;
    if (handle && cuda_enter(self->device, &scope, NULL) == WSYNC_OK) {
        library.abort(handle);
        cuda_leave(&scope);
    }
    return NULL;
}

/* NCCL's abort stops its kernels at once, but then blocks: for ever, if a graph still uses it. */
void nccl_abort(nccl_communicator *self) {
    if (atomic_exchange(&self->aborted, true)) {
        return;
    }
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    self->has_aborter = pthread_create(&self->aborter, NULL, run_abort, self) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (!self->has_aborter) {
        run_abort(self);
    }
}

void nccl_close(nccl_communicator *self) {
    if (!self) {
        return;
    }
    nccl_abort(self);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LONGEST_ABORT / SECOND;
    if (self->has_aborter && pthread_timedjoin_np(self->aborter, NULL, &deadline) != 0) {
        log_write(WSYNC_LOG_WARNING,
                  "NCCL is still closing a communicator; does a CUDA graph still use it?");
        pthread_detach(self->aborter); /* which keeps the memory */
        return;
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

wsync_status nccl_all_reduce(nccl_communicator *self, const void *input, void *output,
                             uint64_t size, reduce_type type, reduce_operator fold,
                             wsync_stream stream, wsync_error *error) {
    cuda_scope scope;
    TRY(enter(self, &scope, error));
    int result = library.all_reduce(input, output, size / reduce_type_size(type), type_codes[type],
                                    operator_codes[fold], self->handle, stream);
    return finish(self, &scope, result, "queue an allreduce", error);
}

wsync_status nccl_all_gather(nccl_communicator *self, const void *input, void *output,
                             uint64_t size, wsync_stream stream, wsync_error *error) {
    cuda_scope scope;
    TRY(enter(self, &scope, error));
    int result = library.all_gather(input, output, size, TYPE_UINT8, self->handle, stream);
    return finish(self, &scope, result, "queue an allgather", error);
}

wsync_status nccl_broadcast(nccl_communicator *self, void *data, uint64_t size, int source,
                            wsync_stream stream, wsync_error *error) {
    cuda_scope scope;
    TRY(enter(self, &scope, error));
    int result = library.broadcast(data, data, size, TYPE_UINT8, source, self->handle, stream);
    return finish(self, &scope, result, "queue a broadcast", error);
}
