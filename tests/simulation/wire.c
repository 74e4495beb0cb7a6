/* Connections that keep order, delay at random, and lose messages only when they break. */
#include <stdlib.h>

#include "tests/simulation/world.h"

/* The codec would take most of a run's time, so most runs only copy. Of the spans that the
 * machines send here, only the reason does not outlive the call. */
static bool write_letter(const world *all, letter *self, const message *sent) {
    if (self->sent == NULL && (self->sent = malloc(sizeof(message))) == NULL) {
        return false;
    }
    if (all->uses_codec) {
        return message_encode(sent, &self->bytes, NULL) == WSYNC_OK &&
               message_decode(self->sent, blob_span(&self->bytes), NULL) == WSYNC_OK;
    }
    *self->sent = *sent;
    self->sent->protocol = PROTOCOL_VERSION;
    if (sent->reason.size > 0) {
        bool is_copied = blob_assign(&self->bytes, sent->reason);
        self->sent->reason = blob_span(&self->bytes);
        return is_copied;
    }
    return true;
}

static void plant_bug(planted_bug bug, message *sent) {
    if (bug == REPLICAS_IGNORED) {
        sent->ranks = 0;
    } else if (bug == BASE_UNCHECKED) {
        sent->partial = false;
    } else if (bug == NEWCOMERS_IGNORED && sent->state == WSYNC_EMPTY) {
        sent->held_epoch = sent->epoch;
        sent->held_update = UINT64_MAX;
    }
}

static channel_result post(wire *self, mailbox *box, const message *sent) {
    world *all = self->world;
    if (all->now < self->down_until) {
        return CHANNEL_UNREACHABLE;
    }
    if (box->count == MOST_QUEUED) {
        return CHANNEL_FULL;
    }
    box->first = box->count > 0 ? box->first : 0; /* so that few letters are ever allocated */
    letter *added = &box->letters[(box->first + box->count) % MOST_QUEUED];
    if (!write_letter(all, added, sent)) {
        world_violate(all, "a message of type %d cannot be sent", sent->type);
        return CHANNEL_FULL;
    }
    box->count++;
    plant_bug(all->bug, added->sent);
    world_count(all, OFFERS_GIVEN_BACK, sent->type == MESSAGE_WITHDRAWN);
    added->due = all->now + (int64_t)world_pick(all, world_has_fault(all, 16) ? 10 : 2) * STEP;
    return CHANNEL_SENT;
}

static channel_result send_to_rank(void *context, channel_peer to, const message *sent) {
    (void)to;
    wire *self = context;
    return post(self, &self->to_rank, sent);
}

static channel_result send_to_engine(void *context, channel_peer to, const message *sent) {
    trainer_rank *from = context;
    for (size_t i = 0; i < from->world->engine_count; i++) {
        wire *self = &from->world->engines[i].wires[from->index];
        if (self->address == to) {
            return post(self, &self->to_engine, sent);
        }
    }
    return CHANNEL_UNREACHABLE;
}

outbox wire_outbox_of_engine(wire *self) {
    return (outbox){send_to_rank, self};
}

outbox wire_outbox_of_rank(trainer_rank *self) {
    return (outbox){send_to_engine, self};
}

/* An engine can still read what had reached it. */
void wire_reset(wire *self, int64_t duration) {
    self->to_rank.count = 0;
    self->to_engine.count = world_pick(self->world, self->to_engine.count + 1);
    self->address = ++self->world->last_id;
    self->down_until = self->world->now + duration;
}

static void destroy_mailbox(mailbox *self) {
    for (size_t i = 0; i < MOST_QUEUED && self->letters[i].sent != NULL; i++) {
        free(self->letters[i].sent);
        blob_destroy(&self->letters[i].bytes);
    }
}

void wire_destroy(wire *self) {
    destroy_mailbox(&self->to_rank);
    destroy_mailbox(&self->to_engine);
}
