/*     hello/welcome -> part/bundle ... -> gone
 *
 * ZeroMQ does not report a lost connection, but refuses to send on one. So each end pings. */
#include "common/collective/link_protocol.h"

#include "common/base/log.h"
#include "common/control/codec.h"

#define PING_INTERVAL (100 * MILLISECOND)
#define RETRY_INTERVAL (2 * MILLISECOND)
#define PING_INTERVAL_PER_RANK (500 * MICROSECOND)

enum {
    LINK_VERSION = 1
};

typedef enum record_kind {
    RECORD_HELLO = 1,
    RECORD_WELCOME,
    RECORD_REFUSAL,
    RECORD_PING,
    RECORD_PART,
    RECORD_BUNDLE, /* followed by one part for each rank */
    RECORD_GONE
} record_kind;

typedef struct record {
    uint64_t kind;
    uint64_t protocol;
    uint64_t identity;
    uint64_t rank;
    uint64_t ranks;
    uint64_t state;
    uint64_t status;
    bool working;
    span text;
    span data;
} record;

static const codec_field fields[] = {
    CODEC_FIELD(record, kind, CODEC_UINT),     CODEC_FIELD(record, protocol, CODEC_UINT),
    CODEC_FIELD(record, identity, CODEC_UINT), CODEC_FIELD(record, rank, CODEC_UINT),
    CODEC_FIELD(record, ranks, CODEC_UINT),    CODEC_FIELD(record, state, CODEC_UINT),
    CODEC_FIELD(record, status, CODEC_UINT),   CODEC_FIELD(record, text, CODEC_TEXT),
    CODEC_FIELD(record, data, CODEC_BYTES),    CODEC_FIELD(record, working, CODEC_BOOL),
};
static const codec_schema schema = {fields, COUNT_OF(fields)};

static channel_result send_record(group_link *self, channel_peer to, const record *sent) {
    self->encoded.size = 0;
    if (codec_encode(&schema, sent, &self->encoded, NULL) != WSYNC_OK) {
        return CHANNEL_FULL;
    }
    return event_loop_send_bytes(&self->event_loop, to, blob_span(&self->encoded));
}

/* Whether this rank has a connection to that one, which has not ended as far as it knows. */
static bool is_connected(const group_link *self, int32_t rank) {
    const link_rank_slot *rank_slot = &self->rank_slots[rank];
    bool adjacent = self->rank == 0 ? rank_slot->peer != 0 : rank == 0;
    return adjacent && !(rank_slot->unreachable && link_is_gone(self, rank));
}

static void send_to_all(group_link *self, const record *sent) {
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        if (is_connected(self, rank)) {
            send_record(self, self->rank_slots[rank].peer, sent);
        }
    }
}

/* ---- Departures ---- */

static void note_gone(group_link *self, const record *news) {
    link_rank_slot *rank_slot = &self->rank_slots[news->rank];
    bool is_own = news->rank == (uint64_t)self->rank;
    if (atomic_load(&rank_slot->state) != RANK_PRESENT) {
        return;
    }
    if (news->state == RANK_FAILED && !is_own && self->peer_failure.status == WSYNC_OK) {
        /* These two name the rank at fault already; the one that reports them is a bystander. */
        if (news->status == WSYNC_ERR_PEER || news->status == WSYNC_ERR_MISMATCH) {
            error_write(&self->peer_failure, (wsync_status)news->status, "%.*s",
                        (int)news->text.size, news->text.data);
        } else {
            error_write(&self->peer_failure, WSYNC_ERR_PEER, "rank %d failed: %.*s",
                        (int)news->rank, (int)news->text.size, news->text.data);
        }
    }
    atomic_store(&rank_slot->state, (rank_state)news->state);
    atomic_store(&self->troubled, true);
    if (news->state == RANK_FAILED) {
        atomic_store(&self->failed, true);
    }
    if (self->rank == 0 || is_own) {
        send_to_all(self, news);
    }
    if (self->watcher) {
        self->watcher(self->watcher_context, clock_now());
    }
}

static void note_state(group_link *self, int32_t rank, rank_state state) {
    note_gone(self, &(record){.kind = RECORD_GONE, .rank = (uint64_t)rank, .state = state});
}

void link_announce_leaving(group_link *self) {
    note_state(self, self->rank, RANK_LEFT);
}

void link_announce_failure(group_link *self, const wsync_error *failure) {
    if (link_is_gone(self, self->rank)) {
        return;
    }
    error_copy(&self->failure, failure);
    note_gone(self, &(record){.kind = RECORD_GONE,
                              .rank = (uint64_t)self->rank,
                              .state = RANK_FAILED,
                              .status = failure->status,
                              .text = span_of_text(self->failure.message)});
}

/* A rank that has left may have done so because another died. */
static int32_t first_cause(const group_link *self, int32_t rank) {
    bool has_left = atomic_load(&self->rank_slots[rank].state) == RANK_LEFT;
    for (int32_t other = 0; has_left && other < self->ranks; other++) {
        if (atomic_load(&self->rank_slots[other].state) == RANK_DIED) {
            return other;
        }
    }
    return rank;
}

wsync_status link_explain(const group_link *self, int32_t rank, wsync_error *error) {
    rank = first_cause(self, rank);
    switch (atomic_load(&self->rank_slots[rank].state)) {
    case RANK_PRESENT:
        if (self->peer_failure.status != WSYNC_OK) {
            return error_copy(error, &self->peer_failure);
        }
        return error_set(error, WSYNC_ERR_TIMEOUT, "rank %d kept rank %d waiting for %g s",
                         (int)rank, (int)self->rank,
                         clock_seconds(self->rendezvous.values.timeout));
    case RANK_LEFT:
        return error_set(error, WSYNC_ERR_PEER, "rank %d has left the group", (int)rank);
    case RANK_DIED:
        return error_set(error, WSYNC_ERR_PEER, "rank %d has died or lost its connection",
                         (int)rank);
    default:
        return error_copy(error, rank == self->rank ? &self->failure : &self->peer_failure);
    }
}

/* ---- Joining ---- */

static void refuse(group_link *self, channel_peer peer, const wsync_error *reason) {
    send_record(self, peer,
                &(record){.kind = RECORD_REFUSAL, .text = span_of_text(reason->message)});
}

static bool answers_ping(group_link *self, int32_t rank, bool working) {
    record ping = {.kind = RECORD_PING, .rank = (uint64_t)self->rank, .working = working};
    return send_record(self, self->rank_slots[rank].peer, &ping) != CHANNEL_UNREACHABLE;
}

static void vacate(group_link *self, link_rank_slot *rank_slot) {
    self->has_slot -= rank_slot->peer != 0;
    rank_slot->peer = 0;
}

static wsync_status take_rank_slot(group_link *self, channel_peer from, const record *hello,
                                   wsync_error *error) {
    if (hello->ranks != (uint64_t)self->ranks || hello->rank == 0 || hello->rank >= hello->ranks) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "rank %d has world_size %d, but rank 0 has world_size %d",
                         (int)hello->rank, (int)hello->ranks, (int)self->ranks);
    }
    link_rank_slot *rank_slot = &self->rank_slots[hello->rank];
    if (rank_slot->peer != 0 && rank_slot->peer != from &&
        answers_ping(self, (int32_t)hello->rank, false)) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "two callers claim rank %d; does another group have the same endpoint?",
                         (int)hello->rank);
    }
    vacate(self, rank_slot);
    rank_slot->peer = from;
    self->has_slot++;
    return WSYNC_OK;
}

/* A hello to a group that has formed gets no answer. Its sender repeats it, and so joins the next
 * group at this endpoint. */
static void greet(group_link *self, channel_peer from, const record *hello) {
    wsync_error reason = WSYNC_ERROR_INIT;
    if (hello->protocol != LINK_VERSION || hello->identity != self->rendezvous.identity) {
        error_write(&reason, WSYNC_ERR_MISMATCH,
                    "the endpoint belongs to another group, or another release of weightsync");
        refuse(self, from, &reason);
    } else if (self->formed || link_is_gone(self, 0)) {
        return;
    } else if (take_rank_slot(self, from, hello, &reason) != WSYNC_OK) {
        refuse(self, from, &reason);
        link_announce_failure(self, &reason);
    } else if (self->has_slot == self->ranks - 1) {
        self->formed = true;
        send_to_all(self, &(record){.kind = RECORD_WELCOME});
    }
}

/* ---- Exchanges ---- */

wsync_status link_send_part(group_link *self, span part, wsync_error *error) {
    record sent = {.kind = RECORD_PART, .rank = (uint64_t)self->rank, .data = part};
    self->awaits_bundle = true;
    /* If rank 0 is unreachable, the next pings will tell whether it left or died. */
    return send_record(self, 0, &sent) == CHANNEL_FULL
               ? error_set(error, WSYNC_ERR_PEER, "rank 0 has stopped reading")
               : WSYNC_OK;
}

wsync_status link_send_bundle(group_link *self, span own, wsync_error *error) {
    self->bundle.size = 0;
    TRY(codec_encode(&schema, &(record){.kind = RECORD_BUNDLE}, &self->bundle, error));
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        link_rank_slot *rank_slot = &self->rank_slots[rank];
        record part = {.data = rank == 0 ? own : blob_span(&rank_slot->part)};
        TRY(codec_encode(&schema, &part, &self->bundle, error));
        rank_slot->has_part = false;
    }
    for (int32_t rank = 1; rank < self->ranks; rank++) {
        if (event_loop_send_bytes(&self->event_loop, self->rank_slots[rank].peer,
                                  blob_span(&self->bundle)) == CHANNEL_FULL) {
            return error_set(error, WSYNC_ERR_PEER, "rank %d has stopped reading", (int)rank);
        }
    }
    return WSYNC_OK;
}

wsync_status link_open_bundle(group_link *self, wsync_error *error) {
    span rest = blob_span(&self->bundle);
    record next;
    TRY(codec_decode_next(&schema, &rest, &next, error));
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        TRY(codec_decode_next(&schema, &rest, &next, error));
        self->parts[rank] = next.data;
    }
    return WSYNC_OK;
}

static bool keep(group_link *self, blob *kept, span bytes) {
    if (blob_assign(kept, bytes)) {
        return true;
    }
    wsync_error failure = WSYNC_ERROR_INIT;
    (void)error_no_memory(&failure);
    link_announce_failure(self, &failure);
    return false;
}

/* ---- The event loop's hooks ---- */

static bool is_departure(const record *received) {
    return received->kind == RECORD_GONE && received->state >= RANK_LEFT &&
           received->state <= RANK_FAILED;
}

static void note_ping(link_rank_slot *rank_slot, const record *ping) {
    rank_slot->heard_at = clock_now();
    if (ping->working) {
        rank_slot->worked_at = rank_slot->heard_at;
    }
}

static void receive_as_hub(group_link *self, channel_peer from, const record *received) {
    link_rank_slot *rank_slot =
        &self->rank_slots[received->rank < (uint64_t)self->ranks ? received->rank : 0];
    if (received->kind == RECORD_HELLO) {
        greet(self, from, received);
    } else if (rank_slot->peer != from) {
        /* Its rank 0 was an earlier listener here, or it has lost a connection and made another. */
        if (received->kind == RECORD_PING) {
            send_record(self, from, &(record){.kind = RECORD_GONE, .state = RANK_DIED});
        }
    } else if (is_departure(received) && !self->formed) {
        vacate(self, rank_slot);
    } else if (is_departure(received)) {
        note_gone(self, received);
    } else if (received->kind == RECORD_PART) {
        rank_slot->has_part = keep(self, &rank_slot->part, received->data);
    } else if (received->kind == RECORD_PING) {
        note_ping(rank_slot, received);
    }
}

static void receive_from_hub(group_link *self, const record *received, span whole) {
    if (received->kind == RECORD_WELCOME) {
        self->formed = true;
    } else if (received->kind == RECORD_PING) {
        note_ping(&self->rank_slots[0], received);
    } else if (received->kind == RECORD_REFUSAL) {
        wsync_error reason = WSYNC_ERROR_INIT;
        error_write(&reason, WSYNC_ERR_MISMATCH, "%.*s", (int)received->text.size,
                    received->text.data);
        link_announce_failure(self, &reason);
    } else if (received->kind == RECORD_BUNDLE && self->awaits_bundle) {
        self->awaits_bundle = !keep(self, &self->bundle, whole);
    } else if (is_departure(received) && received->rank < (uint64_t)self->ranks &&
               received->rank != (uint64_t)self->rank) {
        note_gone(self, received);
    }
}

static void receive(void *context, channel_peer from, span bytes) {
    group_link *self = context;
    span rest = bytes;
    record received;
    wsync_error error = WSYNC_ERROR_INIT;
    if (codec_decode_next(&schema, &rest, &received, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_DEBUG, "group %s ignored a message: %s", self->rendezvous.name,
                  error.message);
    } else if (self->rank == 0) {
        receive_as_hub(self, from, &received);
    } else {
        receive_from_hub(self, &received, bytes);
    }
}

/* False if it should be repeated soon. */
static bool say_hello(group_link *self) {
    record hello = {.kind = RECORD_HELLO,
                    .protocol = LINK_VERSION,
                    .identity = self->rendezvous.identity,
                    .rank = (uint64_t)self->rank,
                    .ranks = (uint64_t)self->ranks};
    return link_is_gone(self, self->rank) || send_record(self, 0, &hello) == CHANNEL_SENT;
}

/* The same. A rank is dead at the second miss, so that its last words have been read by then. */
static bool ping_all(group_link *self) {
    bool settled = true;
    bool working = atomic_exchange(&self->working, false);
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        link_rank_slot *rank_slot = &self->rank_slots[rank];
        if (!is_connected(self, rank) ||
            (!rank_slot->unreachable && answers_ping(self, rank, working))) {
            continue;
        }
        if (!self->formed) {
            vacate(self, rank_slot);
        } else if (rank_slot->unreachable) {
            note_state(self, rank, RANK_DIED);
        } else {
            rank_slot->unreachable = true;
            settled = false;
        }
    }
    return settled;
}

int64_t link_ping_interval(const group_link *self) {
    return LARGER(PING_INTERVAL, self->ranks * PING_INTERVAL_PER_RANK);
}

static int64_t tick(void *context, int64_t now) {
    group_link *self = context;
    if (atomic_load(&self->cancelled)) {
        link_announce_failure(
            self, &(wsync_error){.status = WSYNC_ERR_CANCELLED, .message = "cancelled"});
    }
    if (now >= self->next_ping) {
        bool settled = self->rank != 0 && !self->formed ? say_hello(self) : ping_all(self);
        self->next_ping = now + (settled ? link_ping_interval(self) : RETRY_INTERVAL);
    }
    if (self->watcher) {
        self->watcher(self->watcher_context, now);
    }
    return self->next_ping;
}

event_loop_hooks link_hooks(group_link *self) {
    return (event_loop_hooks){.receive_bytes = receive, .tick = tick, .context = self};
}
