#include "common/collective/buffer_set.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/identity.h"

typedef struct buffer_info {
    uint64_t process;
    uint64_t offset; /* of the caller's memory in the allocation that the ticket names */
    uint64_t ticket_size;
    char ticket[232];
} buffer_info;

static wsync_status zero_gpu_memory(const shared_buffer *buffer, int64_t timeout,
                                    wsync_error *error) {
    const gpu_backend *gpus = device_gpus();
    wsync_device device = buffer->device;
    wsync_stream stream = NULL;
    TRY(gpus->stream_create(device, &stream, error));
    wsync_status status = gpus->ops.zero(device, buffer->data, buffer->size, stream, error);
    if (status == WSYNC_OK) {
        status = device_wait_for_stream(device, stream, timeout, NULL, error);
    }
    gpus->stream_destroy(device, stream);
    return status;
}

static wsync_status adopt(buffer_set *self, void *data, buffer_info *own, wsync_error *error) {
    wsync_device device = self->shown.device;
    if (device == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "only GPU memory can be registered; let the group allocate host memory");
    }
    device_allocation allocation;
    TRY(device_gpus()->find_allocation(device, data, &allocation, error));
    own->offset = (uintptr_t)data - (uintptr_t)allocation.base;
    if (self->shown.size > allocation.size - own->offset) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "%" PRIu64 " bytes at %p run past the end of their allocation",
                         self->shown.size, data);
    }
    return shared_buffer_adopt(&self->buffers[self->rank], device, &allocation, error);
}

static wsync_status make_own(buffer_set *self, const group_link *link, bool registers, void *data,
                             buffer_info *own, wsync_error *error) {
    shared_buffer *buffer = &self->buffers[self->rank];
    if (registers) {
        TRY(adopt(self, data, own, error));
    } else {
        TRY(shared_buffer_create(buffer, self->shown.device, self->shown.size, error));
        if (buffer->device != WSYNC_CPU) {
            TRY(zero_gpu_memory(buffer, link->rendezvous.values.timeout, error));
        }
    }
    blob ticket = {0};
    wsync_status status = shared_buffer_ticket(buffer, &ticket, error);
    if (status == WSYNC_OK) {
        own->ticket_size = SMALLER(ticket.size, sizeof own->ticket);
        memcpy(own->ticket, ticket.data, own->ticket_size);
    }
    blob_destroy(&ticket);
    return status;
}

static wsync_status map_all(buffer_set *self, char *const *infos, wsync_error *error) {
    wsync_device device = self->shown.device;
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        shared_buffer *buffer = &self->buffers[rank];
        buffer_info theirs;
        memcpy(&theirs, infos[rank], sizeof theirs);
        span ticket = {theirs.ticket, SMALLER(theirs.ticket_size, sizeof theirs.ticket)};
        wsync_status status =
            rank == self->rank ? WSYNC_OK : shared_buffer_open(buffer, ticket, device, error);
        if (status == WSYNC_OK &&
            (theirs.offset > buffer->size || self->shown.size > buffer->size - theirs.offset)) {
            status = error_set(error, WSYNC_ERR_PROTOCOL, "it is too small");
        }
        if (status != WSYNC_OK) {
            error_add_context(error, "cannot map the buffer of rank %d", (int)rank);
            return status;
        }
        self->pointers[rank] = (char *)buffer->data + theirs.offset;
        self->aligned = self->aligned && theirs.offset % BUFFER_SET_ALIGNMENT == 0;
        self->exported_from_gpu = self->exported_from_gpu ||
                                  (device != WSYNC_CPU && theirs.process != identity_of_process());
    }
    return WSYNC_OK;
}

static buffer_set *new_set(const group_link *link, wsync_device device, uint64_t size) {
    size_t ranks = (size_t)link->ranks;
    buffer_set *self = calloc(1, sizeof *self + ranks * (sizeof(shared_buffer) + sizeof(void *)));
    if (self) {
        self->pointers = (void **)&self->buffers[ranks];
        self->shown = (wsync_shared_buffer){sizeof self->shown, size, device, self->pointers};
        self->rank = link->rank;
        self->ranks = link->ranks;
        self->aligned = true;
    }
    return self;
}

static wsync_status fill(buffer_set *self, rounds *shared, const group_call *call, void *data,
                         wsync_error *outcome, wsync_error *error) {
    /* Allocating may wait for the whole GPU, where an earlier call's kernel may be waiting for
     * another rank. So first wait until all ranks have queued their earlier calls. */
    TRY(rounds_wait_for_all(shared, call, 0, error));
    buffer_info own = {.process = identity_of_process()};
    outcome->status =
        make_own(self, shared->link, call->kind == CALL_REGISTER, data, &own, outcome);
    TRY(rounds_agree(shared, call, outcome, error));
    if (outcome->status != WSYNC_OK) {
        return WSYNC_OK;
    }
    TRY(rounds_share(shared, call, &own, sizeof own, error));
    outcome->status = map_all(self, shared->slots, outcome);
    TRY(rounds_agree(shared, call, outcome, error));
    if (outcome->status == WSYNC_OK) {
        return WSYNC_OK;
    }
    buffer_set_unmap(self);
    return rounds_wait_for_all(shared, call, 0, error);
}

wsync_status buffer_set_create(buffer_set **made, rounds *shared, const group_call *call,
                               wsync_device device, void *data, wsync_error *outcome,
                               wsync_error *error) {
    *made = NULL;
    buffer_set *self = new_set(shared->link, device, call->size);
    if (!self) {
        return error_no_memory(error);
    }
    wsync_status status = fill(self, shared, call, data, outcome, error);
    if (status == WSYNC_OK && outcome->status == WSYNC_OK) {
        *made = self;
        return WSYNC_OK;
    }
    buffer_set_destroy(self);
    return status == WSYNC_OK ? rounds_wait_for_all(shared, call, 0, error) : status;
}

void buffer_set_unmap(buffer_set *self) {
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        if (rank != self->rank) {
            shared_buffer_close(&self->buffers[rank]);
        }
    }
}

void buffer_set_destroy(buffer_set *self) {
    if (self) {
        buffer_set_unmap(self);
        shared_buffer_close(&self->buffers[self->rank]);
        free(self);
    }
}

const buffer_set *buffer_set_holding(const buffer_set *first, wsync_device device, const void *data,
                                     uint64_t size, uint64_t *offset) {
    for (const buffer_set *set = first; set; set = set->next) {
        *offset = (uintptr_t)data - (uintptr_t)set->pointers[set->rank];
        if (set->shown.device == device && *offset <= set->shown.size &&
            size <= set->shown.size - *offset) {
            return set;
        }
    }
    return NULL;
}
