/*     hello/welcome -> part/all parts ... -> gone
 *
 * ZeroMQ does not report a lost connection, but refuses to send on one. So each end pings. */
#include "common/collective/link_protocol.h"

#include <stdlib.h>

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
    RECORD_ALL_PARTS, /* followed by one part for each rank */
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

static channel_result send_record(link_protocol *self, channel_peer to, const record *sent) {
    self->encoded.size = 0;
    if (codec_encode(&schema, sent, &self->encoded, NULL) != WSYNC_OK) {
        return CHANNEL_FULL;
    }
    return event_loop_send_bytes(self->event_loop, to, blob_span(&self->encoded));
}

/* Whether this rank has a connection to that one, which has not ended as far as it knows. */
static bool is_connected(const link_protocol *self, int32_t rank) {
    const link_member *member = &self->members[rank];
    bool adjacent = self->rank == 0 ? member->peer != 0 : rank == 0;
    return adjacent && !(member->unreachable && link_protocol_is_gone(self, rank));
}

static void send_to_all(link_protocol *self, const record *sent) {
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        if (is_connected(self, rank)) {
            send_record(self, self->members[rank].peer, sent);
        }
    }
}

/* ---- Departures ---- */

static void note_gone(link_protocol *self, const record *departure) {
    link_member *member = &self->members[departure->rank];
    bool is_own = departure->rank == (uint64_t)self->rank;
    if (atomic_load(&member->state) != RANK_PRESENT) {
        return;
    }
    if (departure->state == RANK_FAILED && !is_own && self->peer_failure.status == WSYNC_OK) {
        /* These two errors already name the rank at fault, which need not be the one that sent
         * them. */
        if (departure->status == WSYNC_ERR_PEER || departure->status == WSYNC_ERR_MISMATCH) {
            error_write(&self->peer_failure, (wsync_status)departure->status, "%.*s",
                        (int)departure->text.size, departure->text.data);
        } else {
            error_write(&self->peer_failure, WSYNC_ERR_PEER, "rank %d failed: %.*s",
                        (int)departure->rank, (int)departure->text.size, departure->text.data);
        }
    }
    atomic_store(&member->state, (rank_state)departure->state);
    atomic_store(&self->needs_check, true);
    if (departure->state == RANK_FAILED) {
        atomic_store(&self->has_failure, true);
    }
    if (self->rank == 0 || is_own) {
        send_to_all(self, departure);
    }
    if (self->monitor) {
        self->monitor(self->monitor_context, clock_now());
    }
}

static void note_state(link_protocol *self, int32_t rank, rank_state state) {
    note_gone(self, &(record){.kind = RECORD_GONE, .rank = (uint64_t)rank, .state = state});
}

void link_protocol_leave(link_protocol *self) {
    note_state(self, self->rank, RANK_LEFT);
}

void link_protocol_fail(link_protocol *self, const wsync_error *failure) {
    if (link_protocol_is_gone(self, self->rank)) {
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
static int32_t first_cause(const link_protocol *self, int32_t rank) {
    bool has_left = atomic_load(&self->members[rank].state) == RANK_LEFT;
    for (int32_t other = 0; has_left && other < self->ranks; other++) {
        if (atomic_load(&self->members[other].state) == RANK_DIED) {
            return other;
        }
    }
    return rank;
}

wsync_status link_protocol_explain(const link_protocol *self, int32_t rank, wsync_error *error) {
    rank = first_cause(self, rank);
    switch (atomic_load(&self->members[rank].state)) {
    case RANK_PRESENT:
        if (self->peer_failure.status != WSYNC_OK) {
            return error_copy(error, &self->peer_failure);
        }
        return error_set(error, WSYNC_ERR_TIMEOUT, "rank %d kept rank %d waiting for %g s",
                         (int)rank, (int)self->rank,
                         clock_seconds(self->rendezvous->values.timeout));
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

static void refuse(link_protocol *self, channel_peer peer, const wsync_error *reason) {
    send_record(self, peer,
                &(record){.kind = RECORD_REFUSAL, .text = span_of_text(reason->message)});
}

static bool send_ping(link_protocol *self, int32_t rank, bool working) {
    record ping = {.kind = RECORD_PING, .rank = (uint64_t)self->rank, .working = working};
    return send_record(self, self->members[rank].peer, &ping) != CHANNEL_UNREACHABLE;
}

static void remove_member(link_protocol *self, link_member *member) {
    self->joined -= member->peer != 0;
    member->peer = 0;
}

static wsync_status add_member(link_protocol *self, channel_peer from, const record *hello,
                               wsync_error *error) {
    if (hello->ranks != (uint64_t)self->ranks || hello->rank == 0 || hello->rank >= hello->ranks) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "rank %d has world_size %d, but rank 0 has world_size %d",
                         (int)hello->rank, (int)hello->ranks, (int)self->ranks);
    }
    link_member *member = &self->members[hello->rank];
    if (member->peer != 0 && member->peer != from && send_ping(self, (int32_t)hello->rank, false)) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "two callers claim rank %d; does another group have the same endpoint?",
                         (int)hello->rank);
    }
    remove_member(self, member);
    member->peer = from;
    self->joined++;
    return WSYNC_OK;
}

/* A hello to a group that has formed gets no answer. Its sender repeats it, and so joins the next
 * group at this endpoint. */
static void receive_hello(link_protocol *self, channel_peer from, const record *hello) {
    wsync_error reason = WSYNC_ERROR_INIT;
    if (hello->protocol != LINK_VERSION || hello->identity != self->rendezvous->identity) {
        error_write(&reason, WSYNC_ERR_MISMATCH,
                    "the endpoint belongs to another group, or another release of weightsync");
        refuse(self, from, &reason);
    } else if (self->formed || link_protocol_is_gone(self, 0)) {
        return;
    } else if (add_member(self, from, hello, &reason) != WSYNC_OK) {
        refuse(self, from, &reason);
        link_protocol_fail(self, &reason);
    } else if (self->joined == self->ranks - 1) {
        self->formed = true;
        send_to_all(self, &(record){.kind = RECORD_WELCOME});
    }
}

/* ---- Exchanges ---- */

wsync_status link_protocol_send_part(link_protocol *self, span part, wsync_error *error) {
    record sent = {.kind = RECORD_PART, .rank = (uint64_t)self->rank, .data = part};
    self->awaits_all_parts = true;
    /* If rank 0 is unreachable, the next pings will tell whether it left or died. */
    return send_record(self, 0, &sent) == CHANNEL_FULL
               ? error_set(error, WSYNC_ERR_PEER, "rank 0 has stopped reading")
               : WSYNC_OK;
}

wsync_status link_protocol_send_all_parts(link_protocol *self, span own, wsync_error *error) {
    self->all_parts.size = 0;
    TRY(codec_encode(&schema, &(record){.kind = RECORD_ALL_PARTS}, &self->all_parts, error));
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        link_member *member = &self->members[rank];
        record part = {.data = rank == 0 ? own : blob_span(&member->part)};
        TRY(codec_encode(&schema, &part, &self->all_parts, error));
        member->has_part = false;
    }
    for (int32_t rank = 1; rank < self->ranks; rank++) {
        if (event_loop_send_bytes(self->event_loop, self->members[rank].peer,
                                  blob_span(&self->all_parts)) == CHANNEL_FULL) {
            return error_set(error, WSYNC_ERR_PEER, "rank %d has stopped reading", (int)rank);
        }
    }
    return WSYNC_OK;
}

wsync_status link_protocol_read_parts(const link_protocol *self, span *parts, wsync_error *error) {
    span rest = blob_span(&self->all_parts);
    record next;
    TRY(codec_decode_next(&schema, &rest, &next, error));
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        TRY(codec_decode_next(&schema, &rest, &next, error));
        parts[rank] = next.data;
    }
    return WSYNC_OK;
}

static bool keep(link_protocol *self, blob *kept, span bytes) {
    if (blob_assign(kept, bytes)) {
        return true;
    }
    wsync_error failure = WSYNC_ERROR_INIT;
    (void)error_no_memory(&failure);
    link_protocol_fail(self, &failure);
    return false;
}

/* ---- The event loop's hooks ---- */

static bool is_departure(const record *received) {
    return received->kind == RECORD_GONE && received->state >= RANK_LEFT &&
           received->state <= RANK_FAILED;
}

static void note_ping(link_member *member, const record *ping) {
    member->heard_at = clock_now();
    if (ping->working) {
        member->worked_at = member->heard_at;
    }
}

static void receive_as_rank0(link_protocol *self, channel_peer from, const record *received) {
    link_member *member =
        &self->members[received->rank < (uint64_t)self->ranks ? received->rank : 0];
    if (received->kind == RECORD_HELLO) {
        receive_hello(self, from, received);
    } else if (member->peer != from) {
        /* The sender is no member: it joined an earlier group at this endpoint, or it has
         * reconnected. */
        if (received->kind == RECORD_PING) {
            send_record(self, from, &(record){.kind = RECORD_GONE, .state = RANK_DIED});
        }
    } else if (is_departure(received) && !self->formed) {
        remove_member(self, member);
    } else if (is_departure(received)) {
        note_gone(self, received);
    } else if (received->kind == RECORD_PART) {
        member->has_part = keep(self, &member->part, received->data);
    } else if (received->kind == RECORD_PING) {
        note_ping(member, received);
    }
}

static void receive_from_rank0(link_protocol *self, const record *received, span whole) {
    if (received->kind == RECORD_WELCOME) {
        self->formed = true;
    } else if (received->kind == RECORD_PING) {
        note_ping(&self->members[0], received);
    } else if (received->kind == RECORD_REFUSAL) {
        wsync_error reason = WSYNC_ERROR_INIT;
        error_write(&reason, WSYNC_ERR_MISMATCH, "%.*s", (int)received->text.size,
                    received->text.data);
        link_protocol_fail(self, &reason);
    } else if (received->kind == RECORD_ALL_PARTS && self->awaits_all_parts) {
        self->awaits_all_parts = !keep(self, &self->all_parts, whole);
    } else if (is_departure(received) && received->rank < (uint64_t)self->ranks &&
               received->rank != (uint64_t)self->rank) {
        note_gone(self, received);
    }
}

static void receive(void *context, channel_peer from, span bytes) {
    link_protocol *self = context;
    span rest = bytes;
    record received;
    wsync_error error = WSYNC_ERROR_INIT;
    if (codec_decode_next(&schema, &rest, &received, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_DEBUG, "group %s ignored a message: %s", self->rendezvous->name,
                  error.message);
    } else if (self->rank == 0) {
        receive_as_rank0(self, from, &received);
    } else {
        receive_from_rank0(self, &received, bytes);
    }
}

/* False if it should be repeated soon. */
static bool say_hello(link_protocol *self) {
    record hello = {.kind = RECORD_HELLO,
                    .protocol = LINK_VERSION,
                    .identity = self->rendezvous->identity,
                    .rank = (uint64_t)self->rank,
                    .ranks = (uint64_t)self->ranks};
    return link_protocol_is_gone(self, self->rank) || send_record(self, 0, &hello) == CHANNEL_SENT;
}

/* False if it should be repeated soon. A rank counts as dead only when it is found unreachable a
 * second time, so that its last messages have been read by then. */
static bool ping_all(link_protocol *self) {
    bool is_done = true;
    bool working = atomic_exchange(&self->working, false);
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        link_member *member = &self->members[rank];
        if (!is_connected(self, rank) || (!member->unreachable && send_ping(self, rank, working))) {
            continue;
        }
        if (!self->formed) {
            remove_member(self, member);
        } else if (member->unreachable) {
            note_state(self, rank, RANK_DIED);
        } else {
            member->unreachable = true;
            is_done = false;
        }
    }
    return is_done;
}

static int64_t tick(void *context, int64_t now) {
    link_protocol *self = context;
    if (atomic_load(&self->cancelled)) {
        link_protocol_fail(self,
                           &(wsync_error){.status = WSYNC_ERR_CANCELLED, .message = "cancelled"});
    }
    if (now >= self->next_ping) {
        bool is_done = self->rank != 0 && !self->formed ? say_hello(self) : ping_all(self);
        self->next_ping = now + (is_done ? self->ping_interval : RETRY_INTERVAL);
    }
    if (self->monitor) {
        self->monitor(self->monitor_context, now);
    }
    return self->next_ping;
}

event_loop_hooks link_protocol_hooks(link_protocol *self) {
    return (event_loop_hooks){.receive_bytes = receive, .tick = tick, .context = self};
}

wsync_status link_protocol_init(link_protocol *self, event_loop *loop, const rendezvous *found,
                                wsync_error *error) {
    self->event_loop = loop;
    self->rendezvous = found;
    self->rank = found->values.rank;
    self->ranks = found->values.world_size;
    self->ping_interval = LARGER(PING_INTERVAL, self->ranks * PING_INTERVAL_PER_RANK);
    self->members = calloc((size_t)self->ranks, sizeof *self->members);
    return self->members ? WSYNC_OK : error_no_memory(error);
}

void link_protocol_destroy(link_protocol *self) {
    for (int32_t rank = 0; self->members && rank < self->ranks; rank++) {
        blob_destroy(&self->members[rank].part);
    }
    free(self->members);
    blob_destroy(&self->all_parts);
    blob_destroy(&self->encoded);
}

void link_protocol_set_monitor(link_protocol *self, link_monitor monitor, void *context) {
    self->monitor = monitor;
    self->monitor_context = context;
    if (monitor) {
        monitor(context, clock_now());
    }
}

void link_protocol_cancel(link_protocol *self) {
    atomic_store(&self->cancelled, true);
    atomic_store(&self->needs_check, true);
}
