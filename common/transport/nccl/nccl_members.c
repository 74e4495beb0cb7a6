#include "common/transport/nccl/nccl_members.h"

#include <stdlib.h>

void nccl_members_destroy(nccl_members *self) {
    free(self->all);
    free(self->ranked);
}

wsync_status nccl_members_reset(nccl_members *self, size_t count, wsync_error *error) {
    self->count = 0;
    bool has_room = array_reserve(&self->all, &self->capacity, count, sizeof(*self->all)) &&
                    array_reserve(&self->ranked, &self->ranked_capacity, count, sizeof(uint64_t));
    return has_room ? WSYNC_OK : error_no_memory(error);
}

wsync_status nccl_members_add(nccl_members *self, const recipient *given,
                              const nccl_peer_info *producer, wsync_error *error) {
    nccl_member *added = &self->all[self->count++];
    *added = (nccl_member){.address = given->address,
                           .consumer = given->consumer,
                           .sequence = given->sequence,
                           .stays_on_host = given->stays_on_host,
                           .is_live = true};
    TRY(nccl_peer_info_decode(&added->peer_info, given->peer_info, error));
    TRY(nccl_peer_info_compare(&added->peer_info, producer, "the producer", error));
    for (const nccl_member *other = self->all; other < added; other++) {
        if (other->is_live) {
            TRY(nccl_peer_info_compare(&added->peer_info, &other->peer_info, "another consumer",
                                       error));
        }
    }
    return WSYNC_OK;
}

nccl_member *nccl_members_find(nccl_members *self, uint64_t consumer) {
    for (size_t i = 0; i < self->count; i++) {
        if (self->all[i].consumer == consumer && self->all[i].is_live) {
            return &self->all[i];
        }
    }
    return NULL;
}

/* A broadcast needs every rank to want the same chunks, and starts where none has them yet. */
static uint64_t choose_first_broadcast(const nccl_members *self) {
    const nccl_member *last = NULL;
    uint64_t first = 0;
    for (size_t i = 0; i < self->count; i++) {
        const nccl_member *next = &self->all[i];
        if (!next->is_live) {
            continue;
        }
        if (next->rank == 0 || (last != NULL && next->sequence != last->sequence)) {
            return NCCL_NO_BROADCAST;
        }
        first = LARGER(first, next->sent);
        last = next;
    }
    return first;
}

void nccl_members_assign_ranks(nccl_members *self) {
    self->ranked_count = 0;
    self->stays_on_host = false;
    for (size_t i = 0; i < self->count; i++) {
        nccl_member *next = &self->all[i];
        next->rank = 0;
        if (next->is_live) {
            self->ranked[self->ranked_count++] = next->consumer;
            next->rank = (int)self->ranked_count;
            self->stays_on_host |= next->stays_on_host;
        }
    }
    self->first_broadcast = choose_first_broadcast(self);
}

bool nccl_members_restore_ranks(nccl_members *self, uint64_t generation) {
    for (size_t i = 0; i < self->ranked_count; i++) {
        nccl_member *member = nccl_members_find(self, self->ranked[i]);
        if (member == NULL || member->peer_info.generation != generation) {
            return false;
        }
        member->rank = (int)i + 1;
    }
    self->first_broadcast = choose_first_broadcast(self);
    return true;
}

bool nccl_members_add_chunk(nccl_members *self, const outgoing_chunk *chunk) {
    bool have_ranks = true;
    for (size_t i = 0; i < self->count; i++) {
        nccl_member *next = &self->all[i];
        if (next->is_live && next->sequence == chunk->sequence) {
            next->chunks[chunk->index % SETTINGS_MAX_SLOTS] =
                (nccl_chunk){chunk->data, chunk->size};
            next->announced = chunk->index + 1;
            have_ranks = have_ranks && next->rank != 0;
        }
    }
    return have_ranks;
}

static bool lacks_chunks(const nccl_member *self) {
    return self->is_live && self->sent < self->announced;
}

bool nccl_members_lack_chunks(const nccl_members *self) {
    for (size_t i = 0; i < self->count; i++) {
        if (lacks_chunks(&self->all[i])) {
            return true;
        }
    }
    return false;
}

size_t nccl_members_plan(nccl_members *self, nccl_call *calls) {
    size_t count = 0;
    for (size_t i = 0; i < self->count; i++) {
        nccl_member *next = &self->all[i];
        if (lacks_chunks(next) && next->sent < self->first_broadcast) {
            nccl_chunk chunk = next->chunks[next->sent++ % SETTINGS_MAX_SLOTS];
            calls[count++] = (nccl_call){.verb = NCCL_CALL_SEND,
                                         .input = chunk.data,
                                         .size = chunk.size,
                                         .peer = next->rank};
        }
    }
    if (count > 0) {
        return count;
    }
    for (size_t i = 0; i < self->count; i++) {
        nccl_member *next = &self->all[i];
        if (lacks_chunks(next)) {
            nccl_chunk chunk = next->chunks[next->sent++ % SETTINGS_MAX_SLOTS];
            *calls =
                (nccl_call){.verb = NCCL_CALL_BROADCAST, .output = chunk.data, .size = chunk.size};
        }
    }
    return 1;
}
