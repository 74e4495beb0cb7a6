#include "common/transport/rdma/ucx.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/transport/rdma/ucx_library.h"

/* Reliable connections on InfiniBand and RoCE, and their like on EFA. */
#define CARD_TRANSPORTS "rc,srd"

bool ucx_may_use_tcp(const settings *values) {
    const char *list = values->ucx_transports;
    return strstr(list, "tcp") != NULL || strstr(list, "all") != NULL || strchr(list, '^') != NULL;
}

/* TCP has no other way to read. Elsewhere it is the remedy that UCX's own error suggests. */
static bool may_emulate(const settings *values) {
    const char *asked = getenv("UCX_PROTO_EMULATION_ENABLE");
    return ucx_may_use_tcp(values) || (asked != NULL && asked[0] == 'y');
}

static bool has_card(void) {
    glob_t found;
    bool has_any = glob("/dev/infiniband/uverbs*", 0, NULL, &found) == 0;
    globfree(&found);
    return has_any;
}

wsync_status ucx_check_possible(const settings *values, wsync_error *error) {
    if (ucx_may_use_tcp(values) && values->transport != TRANSPORT_RDMA) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "ucx_transports allows TCP, over which anyone can read and write this "
                         "process's memory; that needs transport = rdma at both ends");
    }
    if (values->ucx_transports[0] == '\0' && !has_card()) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "there is no RDMA card in /dev/infiniband");
    }
    return WSYNC_OK;
}

wsync_status ucx_check(const settings *values, wsync_error *error) {
    TRY(ucx_check_possible(values, error));
    return ucx_load(values->ucx_library, error);
}

/* The transports are always named, since UCX's own choice, and many a UCX_TLS, includes TCP. */
static wsync_status configure(void *config, const settings *values, bool wants_gpu,
                              wsync_error *error) {
    const char *named =
        values->ucx_transports[0] != '\0' ? values->ucx_transports : CARD_TRANSPORTS;
    bool is_plain_list = named[0] != '^' && strcmp(named, "all") != 0;
    /* UCX serves a read of a peer's GPU in software only if this end could copy from one too. */
    bool adds_cuda = is_plain_list && (wants_gpu || may_emulate(values));
    char transports[SETTINGS_TEXT_BYTES + 16];
    (void)snprintf(transports, sizeof(transports), "%s%s", named, adds_cuda ? ",cuda_copy" : "");
    TRY(ucx_status(ucx.config_set(config, "TLS", transports), "take ucx_transports", error));
    TRY(ucx_status(ucx.config_set(config, "WARN_INVALID_CONFIG", "n"), "be configured", error));
    /* With the cache, a key would stay valid after its memory is unregistered. */
    TRY(ucx_status(ucx.config_set(config, "RCACHE_ENABLE", "n"), "be configured", error));
    return ucx_status(
        ucx.config_set(config, "PROTO_EMULATION_ENABLE", may_emulate(values) ? "y" : "n"),
        "be configured", error);
}

static wsync_status open_context(ucx_worker *self, const settings *values, bool wants_gpu,
                                 wsync_error *error) {
    void *config = NULL;
    TRY(ucx_status(ucx.config_read(NULL, NULL, &config), "read its UCX_* variables", error));
    wsync_status status = configure(config, values, wants_gpu, error);
    if (status == WSYNC_OK) {
        ucx_context_options options = {UCX_CONTEXT_HAS_FEATURES, UCX_FEATURE_RMA};
        status = ucx_status(ucx.context_open(UCX_RELEASE_PARTS(UCX_OLDEST_RELEASE), &options,
                                             config, &self->context),
                            "find a device (see ucx_info -d, and UCX_NET_DEVICES)", error);
    }
    ucx.config_free(config);
    return status;
}

wsync_status ucx_open(ucx_worker *self, const settings *values, bool wants_gpu,
                      wsync_error *error) {
    ucx_forget_log();
    self->may_emulate = may_emulate(values);
    TRY(open_context(self, values, wants_gpu, error));
    ucx_context_facts facts = {.mask = UCX_CONTEXT_TELL_MEMORY_TYPES};
    TRY(ucx_status(ucx.context_query(self->context, &facts), "describe itself", error));
    self->reaches_gpu = wants_gpu && (facts.memory_types >> UCX_MEMORY_CUDA & 1) != 0;
    ucx_worker_options options = {UCX_WORKER_HAS_THREADING, UCX_ONE_THREAD_AT_A_TIME};
    TRY(ucx_status(ucx.worker_open(self->context, &options, &self->handle),
                   "open its devices (see ulimit -l)", error));
    void *address = NULL;
    size_t size = 0;
    TRY(ucx_status(ucx.worker_address(self->handle, &address, &size), "give its address", error));
    bool is_copied = blob_append(&self->address, address, size);
    ucx.address_free(self->handle, address);
    return is_copied ? WSYNC_OK : error_no_memory(error);
}

void ucx_close(ucx_worker *self) {
    if (self->handle != NULL) {
        ucx.worker_close(self->handle);
    }
    if (self->context != NULL) {
        ucx.context_close(self->context);
    }
    blob_destroy(&self->address);
    *self = (ucx_worker){0};
}

bool ucx_progress(ucx_worker *self) {
    return ucx.worker_progress(self->handle) != 0;
}

/* ---- Memory ---- */

/* UCX takes a GPU's memory that it does not recognise for the host's, and crashes later. */
static wsync_status check_on_gpu(ucx_memory *memory, wsync_error *error) {
    ucx_memory_facts facts = {.mask = UCX_MEMORY_TELL_TYPE};
    TRY(ucx_status(ucx.memory_query(memory, &facts), "describe memory", error));
    return facts.type == UCX_MEMORY_CUDA
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_TRANSPORT, "UCX does not recognise the GPU's memory");
}

static wsync_status pack_key(ucx_worker *self, ucx_memory *memory, blob *key, wsync_error *error) {
    void *packed = NULL;
    size_t size = 0;
    TRY(ucx_status(ucx.key_pack(self->context, memory, &packed, &size), "make a key", error));
    bool is_copied = blob_append(key, packed, size);
    ucx.packed_key_free(packed);
    return is_copied ? WSYNC_OK : error_no_memory(error);
}

wsync_status ucx_register(ucx_worker *self, void *data, uint64_t size, bool on_gpu,
                          ucx_memory **made, blob *key, wsync_error *error) {
    ucx_forget_log();
    ucx_memory_options options = {.mask = UCX_MEMORY_HAS_RANGE | UCX_MEMORY_HAS_ACCESS,
                                  .data = data,
                                  .size = size,
                                  .access = UCX_ACCESS_LOCAL |
                                            (key != NULL ? UCX_ACCESS_REMOTE_READ : 0)};
    void *memory = NULL;
    TRY(ucx_status(ucx.memory_register(self->context, &options, &memory),
                   on_gpu ? "register GPU memory" : "register memory (see ulimit -l)", error));
    wsync_status status = on_gpu ? check_on_gpu(memory, error) : WSYNC_OK;
    if (status == WSYNC_OK && key != NULL) {
        status = pack_key(self, memory, key, error);
    }
    if (status != WSYNC_OK) {
        ucx_unregister(self, memory);
        return status;
    }
    *made = memory;
    return WSYNC_OK;
}

void ucx_unregister(ucx_worker *self, ucx_memory *memory) {
    (void)ucx.memory_unregister(self->context, memory);
}

/* ---- Reading ---- */

static ucx_result failure_of(const void *request) {
    intptr_t value = (intptr_t)request;
    return (ucx_result)(value < 0 && value >= UCX_LOWEST_RESULT ? value : UCX_DONE);
}

/* Frees the request, and sets it to NULL, once it is no longer in progress. */
static ucx_result settle(void **request) {
    if (*request == NULL) {
        return UCX_DONE;
    }
    ucx_result result = ucx.request_result(*request);
    if (result != UCX_IN_PROGRESS) {
        ucx.request_free(*request);
        *request = NULL;
    }
    return result;
}

static void note_failure(void *context, void *endpoint, ucx_result result) {
    (void)endpoint;
    ((ucx_connection *)context)->failure = result;
}

wsync_status ucx_connect(ucx_connection *self, ucx_worker *worker, span address, span key,
                         wsync_error *error) {
    ucx_forget_log();
    ucx_endpoint_options options = {UCX_ENDPOINT_HAS_ADDRESS | UCX_ENDPOINT_HAS_ERROR_HANDLING,
                                    address.data, UCX_REPORT_PEER_FAILURES, note_failure, self};
    void *made = NULL;
    TRY(ucx_status(ucx.endpoint_open(worker->handle, &options, &made), "connect", error));
    self->endpoint = made;
    TRY(ucx_status(ucx.key_unpack(self->endpoint, key.data, &made), "unpack the key", error));
    self->key = made;
    return WSYNC_OK;
}

wsync_status ucx_read(ucx_connection *self, ucx_memory *memory, void *target, uint64_t source,
                      uint64_t size, wsync_error *error) {
    TRY(ucx_status(self->failure, "read", error));
    ucx_request_options options = {.mask = UCX_REQUEST_HAS_MEMORY, .memory = memory};
    void *request = ucx.read(self->endpoint, target, size, source, self->key, &options);
    TRY(ucx_status(failure_of(request), "read", error));
    self->reads[self->posted++ % UCX_MOST_READS] = request;
    return WSYNC_OK;
}

wsync_status ucx_poll(ucx_connection *self, wsync_error *error) {
    for (; self->finished < self->posted; self->finished++) {
        ucx_result result = settle(&self->reads[self->finished % UCX_MOST_READS]);
        TRY(ucx_status(result, "read", error));
        if (result == UCX_IN_PROGRESS) {
            break;
        }
    }
    return ucx_status(self->failure, "read", error);
}

bool ucx_disconnect(ucx_connection *self) {
    if (self->endpoint != NULL) {
        ucx_request_options options = {.mask = UCX_REQUEST_HAS_FLAGS, .flags = UCX_CLOSE_BY_FORCE};
        void *request = ucx.endpoint_close(self->endpoint, &options);
        self->closing = failure_of(request) == UCX_DONE ? request : NULL;
        self->endpoint = NULL;
    }
    bool is_over = settle(&self->closing) != UCX_IN_PROGRESS;
    for (size_t i = 0; i < UCX_MOST_READS; i++) {
        is_over &= settle(&self->reads[i]) != UCX_IN_PROGRESS;
    }
    if (is_over) {
        if (self->key != NULL) {
            ucx.key_free(self->key);
        }
        *self = (ucx_connection){0};
    }
    return is_over;
}
