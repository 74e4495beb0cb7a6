#include "common/collective/host/rounds.h"

#include <stdlib.h>

#include "common/base/log.h"

/* Rank 0 sends every slot to every rank, so slots shrink as the group grows. */
#define ALL_SLOTS_BYTES (UINT64_C(4) << 20)
#define SMALLEST_SLOT_BYTES 2048

typedef struct step_result {
    uint32_t status;
    char message[256];
} step_result;

/* Rank 0 offers the shared block, and all say whether they could map it. */
static wsync_status try_sharing(rounds *self, bool may_share, wsync_error *error) {
    group_link *link = self->link;
    wsync_error outcome = WSYNC_ERROR_INIT;
    blob ticket = {0};
    if (!may_share) {
        error_write(&outcome, WSYNC_ERR_UNSUPPORTED, "shared memory is turned off");
    } else if (link->rank == 0) {
        outcome.status = shm_rounds_create(&self->shm_rounds, link, &ticket, &outcome);
    }
    wsync_status status = link_exchange(link, blob_span(&ticket), error);
    blob_destroy(&ticket);
    TRY(status);
    if (may_share && link->rank != 0) {
        outcome.status = shm_rounds_open(&self->shm_rounds, link, link->parts[0], &outcome);
    }
    shm_rounds mapped = self->shm_rounds;
    self->shm_rounds = (shm_rounds){0};
    status = rounds_agree(self, &(group_call){.kind = CALL_OPEN}, &outcome, error);
    if (status == WSYNC_OK && outcome.status == WSYNC_OK) {
        self->shm_rounds = mapped;
        self->capacity = SHM_ROUNDS_SLOT_BYTES;
        shm_rounds_start(&self->shm_rounds);
        return WSYNC_OK;
    }
    shm_rounds_close(&mapped);
    if (status == WSYNC_OK && link->rank == 0) {
        log_write(WSYNC_LOG_INFO, "group %s sends host tensors over its sockets: %s",
                  link->rendezvous.name, outcome.message);
    }
    return status;
}

wsync_status rounds_open(rounds *self, group_link *link, bool may_share, wsync_error *error) {
    self->link = link;
    uint64_t share = round_up(ALL_SLOTS_BYTES / (uint64_t)link->ranks, SHM_ROUNDS_LINE_BYTES);
    self->capacity = LARGER(SMALLER(share, SHM_ROUNDS_SLOT_BYTES), SMALLEST_SLOT_BYTES);
    self->message = malloc(sizeof(group_call) + self->capacity);
    self->slots = calloc((size_t)link->ranks, sizeof *self->slots);
    if (!self->message || !self->slots) {
        return error_no_memory(error);
    }
    return link->ranks > 1 ? try_sharing(self, may_share, error) : WSYNC_OK;
}

void rounds_close(rounds *self) {
    shm_rounds_close(&self->shm_rounds);
    free(self->message);
    free((void *)self->slots);
}

char *rounds_outgoing(const rounds *self) {
    return rounds_share_memory(self) ? shm_rounds_outgoing(&self->shm_rounds)
                                     : self->message + sizeof(group_call);
}

static uint64_t message_size(const group_call *call, int32_t rank, uint64_t size) {
    bool silent = call->kind == CALL_BROADCAST && call->detail != (uint64_t)rank;
    return sizeof *call + (silent ? 0 : size);
}

static wsync_status exchange_over_link(rounds *self, const group_call *call, uint64_t size,
                                       wsync_error *error) {
    group_link *link = self->link;
    memcpy(self->message, call, sizeof *call);
    TRY(link_exchange(link, (span){self->message, message_size(call, link->rank, size)}, error));
    for (int32_t rank = 0; rank < link->ranks; rank++) {
        span part = link->parts[rank];
        group_call theirs = {0};
        if (part.size >= sizeof theirs) {
            memcpy(&theirs, part.data, sizeof theirs);
        }
        TRY(call_compare(call, link->rank, &theirs, rank, error));
        if (part.size != message_size(call, rank, size)) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "rank %d sent a part of the wrong size",
                             (int)rank);
        }
        self->slots[rank] = (char *)part.data + sizeof theirs;
    }
    return WSYNC_OK;
}

wsync_status rounds_wait_for_all(rounds *self, const group_call *call, uint64_t size,
                                 wsync_error *error) {
    return rounds_share_memory(self)
               ? shm_rounds_wait_for_all(&self->shm_rounds, call, self->slots, error)
               : exchange_over_link(self, call, size, error);
}

wsync_status rounds_share(rounds *self, const group_call *call, const void *own, uint64_t size,
                          wsync_error *error) {
    memcpy(rounds_outgoing(self), own, size);
    return rounds_wait_for_all(self, call, size, error);
}

wsync_status rounds_agree(rounds *self, const group_call *call, wsync_error *outcome,
                          wsync_error *error) {
    step_result told = {outcome->status, ""};
    memcpy(told.message, outcome->message, strnlen(outcome->message, sizeof told.message));
    TRY(rounds_share(self, call, &told, sizeof told, error));
    for (int32_t rank = 0; rank < self->link->ranks; rank++) {
        memcpy(&told, self->slots[rank], sizeof told);
        if (told.status != WSYNC_OK) {
            error_write(outcome, (wsync_status)told.status, "rank %d: %.*s", (int)rank,
                        (int)sizeof told.message, told.message);
            break;
        }
    }
    return WSYNC_OK;
}
