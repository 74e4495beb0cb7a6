#include "tests/support/fake_nccl.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/collective/gpu/nccl_backend.h"
#include "common/device/backends.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/fake_stream.h"

enum {
    MOST_RANKS = 16,
    PIPE_BYTES = 6000, /* more than one of the tests' usual chunks, and less than two */
    GARBAGE = 0x6b
};

/* Each message is its size, and then its bytes. */
typedef struct byte_pipe {
    atomic_bool has_writer;
    atomic_bool has_reader;
    _Atomic uint64_t written;
    _Atomic uint64_t read;
    char bytes[PIPE_BYTES];
} byte_pipe;

typedef struct fake_rank {
    _Atomic pid_t process;
    atomic_bool aborted;
    byte_pipe from_root;
    byte_pipe from_previous;
} fake_rank;

typedef struct fake_id {
    device_handle handle;
    fake_rank *ranks; /* in the process that made it */
} fake_id;

/* One direction of one call. */
typedef struct flow {
    byte_pipe *pipe;
    const fake_rank *source; /* NULL for a write */
    char *data;
    uint64_t size;
    uint64_t header;
    uint64_t moved; /* the header's bytes included */
} flow;

typedef struct kernel {
    const fake_rank *own;
    wsync_stream stream;
    bool in_order; /* a broadcast is read before it is passed on */
    size_t count;
    flow flows[MOST_RANKS];
} kernel;

typedef struct communicator {
    fake_rank *ranks;
    nccl_membership rank_slot;
    kernel *connecting;
} communicator;

static int version_code;
static atomic_bool reports_deaths;

static void require(bool condition, const char *rule) {
    if (!condition) {
        fprintf(stderr, "fake NCCL: %s\n", rule);
        abort();
    }
}

static wsync_status load(int *version, wsync_error *error) {
    *version = version_code;
    return version_code != 0 ? WSYNC_OK : error_set(error, WSYNC_ERR_DEVICE, "cannot load NCCL");
}

static wsync_status identify_card(wsync_device device, uint64_t *card, wsync_error *error) {
    gpu_uuid uuid;
    TRY(device_gpus()->describe(device, &uuid, NULL, 0, error));
    *card = uuid.bytes[0];
    return WSYNC_OK;
}

static wsync_status make_id(wsync_device device, nccl_id *id, wsync_error *error) {
    (void)device;
    void *memory = NULL;
    TRY(host_ops.allocate(WSYNC_CPU, MOST_RANKS * sizeof(fake_rank), &memory, error));
    fake_id made = {.ranks = memory};
    TRY(host_ops.export_memory(WSYNC_CPU, memory, &made.handle, error));
    *id = (nccl_id){0};
    memcpy(id->bytes, &made, sizeof made);
    return WSYNC_OK;
}

static wsync_status begin(wsync_device device, const nccl_membership *rank_slot, void **handle,
                          wsync_error *error) {
    (void)device;
    require(rank_slot->rank >= 0 && rank_slot->rank < rank_slot->ranks &&
                rank_slot->ranks <= MOST_RANKS,
            "no such rank");
    fake_id id;
    memcpy(&id, rank_slot->id.bytes, sizeof id);
    void *memory = id.ranks;
    if (rank_slot->rank != 0 && host_ops.import_memory(WSYNC_CPU, &id.handle, 1, &memory, NULL)) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "connection refused");
    }
    communicator *made = *handle = fake_allocate_zeroed(sizeof *made);
    *made = (communicator){.ranks = memory, .rank_slot = *rank_slot};
    require(atomic_exchange(&made->ranks[rank_slot->rank].process, getpid()) == 0,
            "a rank came twice");
    return WSYNC_OK;
}

/* Gives true once the whole message has moved. */
static bool advance_flow(flow *self) {
    byte_pipe *pipe = self->pipe;
    bool is_cut_off = self->source && self->source->aborted;
    _Atomic uint64_t *position = self->source ? &pipe->read : &pipe->written;
    uint64_t end = self->source ? pipe->written : pipe->read + PIPE_BYTES;
    uint64_t at = *position;
    uint64_t total = sizeof self->header + self->size;
    for (; at < end && self->moved < total; at++, self->moved++) {
        char *byte = self->moved < sizeof self->header
                         ? (char *)&self->header + self->moved
                         : self->data + (self->moved - sizeof self->header);
        char *slot = &pipe->bytes[at % PIPE_BYTES];
        *(self->source ? byte : slot) = *(self->source ? slot : byte);
    }
    *position = at;
    require(self->moved < total || self->header == self->size, "the ranks' sizes differ");
    if (self->moved < total && is_cut_off) {
        memset(self->data, GARBAGE, self->size);
        self->moved = total;
        self->header = self->size;
    }
    return self->moved == total;
}

static bool advance_kernel(void *owned) {
    kernel *self = owned;
    bool is_done = true;
    for (size_t i = 0; i < self->count; i++) {
        flow *part = &self->flows[i];
        if (self->own->aborted && part->source) {
            memset(part->data, GARBAGE, part->size);
        } else if (!self->own->aborted && (is_done || !self->in_order)) {
            is_done = advance_flow(part) && is_done;
        }
    }
    return is_done;
}

static void add_flow(kernel *self, byte_pipe *pipe, const fake_rank *source, const void *data,
                     uint64_t size) {
    *(source ? &pipe->has_reader : &pipe->has_writer) = true;
    self->flows[self->count++] = (flow){pipe, source, fake_gpu_host_address(data), size, size, 0};
}

static void add_call(kernel *made, const communicator *self, const nccl_call *call) {
    require(self->ranks != NULL, "the communicator is not open");
    int rank = self->rank_slot.rank;
    fake_rank *own = &self->ranks[rank];
    if (call->verb == NCCL_CALL_SEND) {
        require(rank == 0 && call->peer > 0 && call->peer < self->rank_slot.ranks, "no such peer");
        add_flow(made, &self->ranks[call->peer].from_root, NULL, call->input, call->size);
        return;
    }
    require(call->peer == 0, "only rank 0 can be a source");
    if (call->verb == NCCL_CALL_RECEIVE) {
        add_flow(made, &own->from_root, self->ranks, call->output, call->size);
        return;
    }
    require(call->verb == NCCL_CALL_BROADCAST, "no such call");
    made->in_order = true;
    if (rank > 0) {
        add_flow(made, &own->from_previous, own - 1, call->output, call->size);
    }
    if (rank + 1 < self->rank_slot.ranks) {
        add_flow(made, &own[1].from_previous, NULL, call->output, call->size);
    }
}

static wsync_status queue(wsync_device device, void *handle, const nccl_call *calls, size_t count,
                          wsync_stream stream, bool *is_busy, wsync_error *error) {
    (void)device, (void)error;
    communicator *self = handle;
    require(!self->connecting, "a call came before the last one was carried out");
    kernel *made = self->connecting = fake_allocate_zeroed(sizeof *made);
    made->own = &self->ranks[self->rank_slot.rank];
    made->stream = stream;
    for (size_t i = 0; i < count; i++) {
        add_call(made, self, &calls[i]);
    }
    *is_busy = true;
    return WSYNC_OK;
}

static wsync_status progress(wsync_device device, void *handle, bool *is_busy, wsync_error *error) {
    communicator *self = handle;
    *is_busy = false;
    for (int rank = 0; rank < self->rank_slot.ranks; rank++) {
        pid_t process = self->ranks[rank].process;
        *is_busy = *is_busy || process == 0;
        if (reports_deaths && process != 0 && kill(process, 0) != 0) {
            return error_set(error, WSYNC_ERR_TRANSPORT, "remote process exited");
        }
    }
    for (size_t i = 0; self->connecting && i < self->connecting->count; i++) {
        const byte_pipe *pipe = self->connecting->flows[i].pipe;
        *is_busy = *is_busy || !pipe->has_reader || !pipe->has_writer;
    }
    if (self->connecting && !*is_busy) {
        fake_gpu_queue_kernel(device, self->connecting->stream, advance_kernel, self->connecting);
        self->connecting = NULL;
    }
    return WSYNC_OK;
}

/* The real one frees memory, which waits for every stream of the device. */
static void end(wsync_device device, void *handle) {
    communicator *self = handle;
    self->ranks[self->rank_slot.rank].aborted = true;
    fake_gpu_synchronize(device);
    host_ops.close_import(WSYNC_CPU, self->ranks);
    free(self->connecting);
    free(self);
}

void fake_nccl_install(int version) {
    static const nccl_backend fake = {.load = load,
                                      .identify_card = identify_card,
                                      .make_id = make_id,
                                      .open = begin,
                                      .queue = queue,
                                      .progress = progress,
                                      .abort = end,
                                      .time_to_connect = SECOND,
                                      .time_to_abort = 3 * SECOND};
    version_code = version;
    nccl_install(&fake);
}

void fake_nccl_report_deaths(bool reports) {
    reports_deaths = reports;
}
