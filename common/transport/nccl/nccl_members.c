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
        next->proposed = next->agreed = next->told = next->sent;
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
                (nccl_chunk){chunk->data, chunk->size, 0};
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

static nccl_chunk *chunk_of(nccl_member *self, uint64_t index) {
    return &self->chunks[index % SETTINGS_MAX_SLOTS];
}

bool nccl_member_propose(nccl_member *self, uint64_t index, uint64_t turn) {
    if (index != self->proposed || index >= self->announced) {
        return false;
    }
    chunk_of(self, self->proposed++)->turn = turn;
    return true;
}

static bool awaits_turn(const nccl_member *self) {
    return self->is_live && self->agreed < self->announced;
}

/* One turn is for the next chunk of every member that has one, so that their sends run side by
 * side. Members that must catch up before a broadcast go first. */
static bool agree_on_one_turn(nccl_members *self, bool needs_proposals) {
    bool has_chunk = false;
    bool has_send = false;
    uint64_t turn = self->last_turn + 1;
    for (nccl_member *next = self->all; next < self->all + self->count; next++) {
        if (!awaits_turn(next)) {
            continue;
        }
        if (needs_proposals && next->proposed == next->agreed) {
            return false;
        }
        has_chunk = true;
        has_send |= next->agreed < self->first_broadcast;
        turn = LARGER(turn, chunk_of(next, next->agreed)->turn);
    }
    for (nccl_member *next = self->all; next < self->all + self->count; next++) {
        if (awaits_turn(next) && (next->agreed < self->first_broadcast) == has_send) {
            self->last_turn = chunk_of(next, next->agreed++)->turn = turn;
        }
    }
    return has_chunk;
}

void nccl_members_agree(nccl_members *self, bool needs_proposals) {
    while (agree_on_one_turn(self, needs_proposals)) {
    }
}

static bool has_call(const nccl_member *self) {
    return self->is_live && self->sent < self->agreed;
}

bool nccl_members_have_call(const nccl_members *self) {
    for (size_t i = 0; i < self->count; i++) {
        if (has_call(&self->all[i])) {
            return true;
        }
    }
    return false;
}

size_t nccl_members_plan(nccl_members *self, nccl_call *calls) {
    uint64_t turn = UINT64_MAX;
    for (nccl_member *next = self->all; next < self->all + self->count; next++) {
        turn = has_call(next) ? SMALLER(turn, chunk_of(next, next->sent)->turn) : turn;
    }
    size_t count = 0;
    for (nccl_member *next = self->all; next < self->all + self->count; next++) {
        const nccl_chunk *chunk = chunk_of(next, next->sent);
        if (!has_call(next) || chunk->turn != turn) {
            continue;
        }
        if (next->sent++ < self->first_broadcast) {
            calls[count++] = (nccl_call){.verb = NCCL_CALL_SEND,
                                         .input = chunk->data,
                                         .size = chunk->size,
                                         .peer = next->rank};
        } else {
            *calls = (nccl_call){
                .verb = NCCL_CALL_BROADCAST, .output = chunk->data, .size = chunk->size};
            count = 1;
        }
    }
    return count;
}
