/* NCCL's own library, as a backend. */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/collective/gpu/nccl_backend.h"
#include "common/device/cuda_context.h"

#define LIBRARY "libnccl.so.2"

/* The part of NCCL's binary interface that is used, so that building needs none of its files. */
enum {
    OLDEST_VERSION = 21800,
    RESULT_SUCCESS = 0,
    RESULT_SYSTEM_ERROR = 2,
    RESULT_INTERNAL_ERROR = 3,
    RESULT_REMOTE_ERROR = 6,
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
    int (*send)(const void *input, size_t count, int type, int peer, void *handle, void *stream);
    int (*receive)(void *output, size_t count, int type, int peer, void *handle, void *stream);
    int (*start_group)(void);
    int (*end_group)(void);
} library;
static int loaded_version;
static wsync_error load_failure = WSYNC_ERROR_INIT;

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
        {"ncclGetVersion", &library.version},
        {"ncclGetErrorString", &library.result_text},
        {"ncclGetLastError", &library.last_error},
        {"ncclGetUniqueId", &library.make_id},
        {"ncclCommInitRankConfig", &library.open},
        {"ncclCommGetAsyncError", &library.progress},
        {"ncclCommAbort", &library.abort},
        {"ncclAllReduce", &library.all_reduce},
        {"ncclAllGather", &library.all_gather},
        {"ncclBroadcast", &library.broadcast},
        {"ncclSend", &library.send},
        {"ncclRecv", &library.receive},
        {"ncclGroupStart", &library.start_group},
        {"ncclGroupEnd", &library.end_group},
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

static wsync_status load(int *version, wsync_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    *version = loaded_version;
    return load_failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &load_failure);
}

static wsync_status identify_card(wsync_device device, uint64_t *card, wsync_error *error) {
    char place[32] = "";
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    TRY(cuda_finish(&scope, cudaDeviceGetPCIBusId(place, sizeof place, WSYNC_CUDA_ORDINAL(device)),
                    device, "find the GPU's bus", error));
    *card = span_hash(span_of_text(place));
    return WSYNC_OK;
}

static bool is_failure(int result) {
    return result != RESULT_SUCCESS && result != RESULT_IN_PROGRESS;
}

/* Leaves the scope, and gives the status of the call that was made in it. */
static wsync_status finish(cuda_scope *scope, int result, wsync_error *error) {
    cuda_leave(scope);
    if (!is_failure(result)) {
        return WSYNC_OK;
    }
    /* A broken connection gives any of these, depending on what NCCL was doing. */
    bool may_be_remote = result == RESULT_SYSTEM_ERROR || result == RESULT_INTERNAL_ERROR ||
                         result == RESULT_REMOTE_ERROR;
    wsync_status status = may_be_remote ? WSYNC_ERR_TRANSPORT : WSYNC_ERR_DEVICE;
    return error_set(error, status, "%s (%s)", library.result_text(result),
                     library.last_error(NULL));
}

static wsync_status make_id(wsync_device device, nccl_id *id, wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    return finish(&scope, library.make_id(id), error);
}

static wsync_status begin(wsync_device device, const nccl_membership *rank_slot, void **handle,
                          wsync_error *error) {
    configuration given = {.size = sizeof given,
                           .magic = 0xcafebeef,
                           .version = OLDEST_VERSION,
                           .blocking = 0,
                           .cluster_size = INT_MIN, /* which stands for the default */
                           .fewest_blocks = INT_MIN,
                           .most_blocks =
                               rank_slot->most_blocks > 0 ? rank_slot->most_blocks : INT_MIN,
                           .network = rank_slot->stays_on_host ? "Socket" : NULL,
                           .split_share = INT_MIN,
                           .next_field = INT_MIN};
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    return finish(&scope,
                  library.open(handle, rank_slot->ranks, rank_slot->id, rank_slot->rank, &given),
                  error);
}

static int make_call(void *handle, const nccl_call *call, wsync_stream stream) {
    switch (call->verb) {
    case NCCL_CALL_ALL_REDUCE:
        return library.all_reduce(call->input, call->output,
                                  call->size / reduce_type_size(call->type), type_codes[call->type],
                                  operator_codes[call->fold], handle, stream);
    case NCCL_CALL_ALL_GATHER:
        return library.all_gather(call->input, call->output, call->size, TYPE_UINT8, handle,
                                  stream);
    case NCCL_CALL_BROADCAST:
        return library.broadcast(call->output, call->output, call->size, TYPE_UINT8, call->peer,
                                 handle, stream);
    case NCCL_CALL_SEND:
        return library.send(call->input, call->size, TYPE_UINT8, call->peer, handle, stream);
    default:
        return library.receive(call->output, call->size, TYPE_UINT8, call->peer, handle, stream);
    }
}

/* NCCL's group is ended after a failure too, or this thread's later calls would become part of it
 * and never run. */
static int make_calls(void *handle, const nccl_call *calls, size_t count, wsync_stream stream) {
    int result = library.start_group();
    if (is_failure(result)) {
        return result;
    }
    for (size_t i = 0; i < count && !is_failure(result); i++) {
        result = make_call(handle, &calls[i], stream);
    }
    int ended = library.end_group();
    return is_failure(result) ? result : ended;
}

static wsync_status queue(wsync_device device, void *handle, const nccl_call *calls, size_t count,
                          wsync_stream stream, bool *is_busy, wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    int result =
        count == 1 ? make_call(handle, calls, stream) : make_calls(handle, calls, count, stream);
    *is_busy = result == RESULT_IN_PROGRESS;
    return finish(&scope, result, error);
}

static wsync_status progress(wsync_device device, void *handle, bool *is_busy, wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    int result = RESULT_SUCCESS;
    int asked = library.progress(handle, &result);
    result = asked == RESULT_SUCCESS ? result : asked;
    *is_busy = result == RESULT_IN_PROGRESS;
    return finish(&scope, result, error);
}

static void end(wsync_device device, void *handle) {
    cuda_scope scope;
    if (cuda_enter(device, &scope, NULL) == WSYNC_OK) {
        library.abort(handle);
        cuda_leave(&scope);
    }
}

const nccl_backend built_in_nccl = {.load = load,
                                    .identify_card = identify_card,
                                    .make_id = make_id,
                                    .open = begin,
                                    .queue = queue,
                                    .progress = progress,
                                    .abort = end,
                                    .time_to_connect = 30 * SECOND,
                                    .time_to_abort = 10 * SECOND};
