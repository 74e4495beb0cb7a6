#include "common/protocol/message.h"

#include <inttypes.h>

#include "common/control/codec.h"
#include "common/tensor/dtype.h"

/* Hello, welcome, inquire and survey are spelt alike in every version of the protocol, so that a
 * peer of another version is told why it is refused. */
static const char *const type_names[MESSAGE_TYPE_COUNT] = {
    [MESSAGE_UNKNOWN] = "",
    [MESSAGE_PING] = "ping",
    [MESSAGE_BYE] = "bye",
    [MESSAGE_HELLO] = "hello",
    [MESSAGE_ATTACH] = "attach",
    [MESSAGE_ACCEPT] = "accept",
    [MESSAGE_ACK] = "ack",
    [MESSAGE_PREPARED] = "prepared",
    [MESSAGE_COMMITTED] = "committed",
    [MESSAGE_FAIL] = "fail",
    [MESSAGE_DETACHED] = "detached",
    [MESSAGE_WELCOME] = "welcome",
    [MESSAGE_RESET] = "reset",
    [MESSAGE_OFFER] = "offer",
    [MESSAGE_ROUTE] = "route",
    [MESSAGE_CHUNK] = "chunk",
    [MESSAGE_DONE] = "done",
    [MESSAGE_COMMIT] = "commit",
    [MESSAGE_ABORT] = "abort",
    [MESSAGE_DETACH] = "detach",
    [MESSAGE_KEEP_AWAKE] = "keep_awake",
    [MESSAGE_ECHO] = "echo",
    [MESSAGE_OFFER_SOON] = "offer_soon",
    [MESSAGE_LOCATE] = "locate",
    [MESSAGE_LOCATED] = "located",
    [MESSAGE_TRANSPORT] = "transport",
    [MESSAGE_GET_STATUS] = "inquire",
    [MESSAGE_STATUS] = "survey",
    [MESSAGE_WITHDRAW] = "withdraw",
    [MESSAGE_WITHDRAWN] = "withdrawn",
    [MESSAGE_CHECK] = "check",
    [MESSAGE_CHECKED] = "checked",
    [MESSAGE_ABORTED] = "aborted",
    [MESSAGE_FALLBACK] = "fallback",
    [MESSAGE_RELAYED] = "relayed",
    [MESSAGE_INVITE] = "invite",
    [MESSAGE_DROP] = "drop",
};

static const codec_field message_fields[] = {
    {"type", CODEC_TEXT, offsetof(message, kind)},    CODEC_FIELD(message, protocol, CODEC_UINT),
    CODEC_FIELD(message, epoch, CODEC_UINT),          CODEC_FIELD(message, update, CODEC_UINT),
    CODEC_FIELD(message, index, CODEC_UINT),          CODEC_FIELD(message, size, CODEC_UINT),
    CODEC_FIELD(message, consumer, CODEC_UINT),       CODEC_FIELD(message, session, CODEC_UINT),
    CODEC_FIELD(message, name, CODEC_TEXT),           CODEC_FIELD(message, timeout, CODEC_INT),
    CODEC_FIELD(message, working, CODEC_BOOL),        CODEC_FIELD(message, version, CODEC_INT),
    CODEC_FIELD(message, partial, CODEC_BOOL),        CODEC_FIELD(message, base, CODEC_UINT),
    CODEC_FIELD(message, manifest, CODEC_UINT),       CODEC_FIELD(message, entries, CODEC_BYTES),
    CODEC_FIELD(message, gpu, CODEC_BYTES),           CODEC_FIELD(message, routes, CODEC_UINT),
    CODEC_FIELD(message, transport, CODEC_TEXT),      CODEC_FIELD(message, generation, CODEC_UINT),
    CODEC_FIELD(message, ticket, CODEC_BYTES),        CODEC_FIELD(message, digests, CODEC_BYTES),
    CODEC_FIELD(message, status, CODEC_UINT),         CODEC_FIELD(message, reason, CODEC_TEXT),
    CODEC_FIELD(message, request, CODEC_UINT),        CODEC_FIELD(message, rings, CODEC_BOOL),
    CODEC_FIELD(message, tensors, CODEC_BOOL),        CODEC_FIELD(message, rank, CODEC_UINT),
    CODEC_FIELD(message, ranks, CODEC_UINT),          CODEC_FIELD(message, endpoint, CODEC_TEXT),
    CODEC_FIELD(message, body, CODEC_BYTES),          CODEC_FIELD(message, replica, CODEC_TEXT),
    CODEC_FIELD(message, host, CODEC_UINT),           CODEC_FIELD(message, cuts, CODEC_BOOL),
    CODEC_FIELD(message, shard_map, CODEC_BOOL),      CODEC_FIELD(message, rank0_epoch, CODEC_UINT),
    CODEC_FIELD(message, rank0_update, CODEC_UINT),   CODEC_FIELD(message, wants, CODEC_BYTES),
    CODEC_FIELD(message, peer_info, CODEC_BYTES),     CODEC_FIELD(message, sources, CODEC_BYTES),
    CODEC_FIELD(message, unsent, CODEC_BOOL),         CODEC_FIELD(message, state, CODEC_UINT),
    CODEC_FIELD(message, held_epoch, CODEC_UINT),     CODEC_FIELD(message, held_update, CODEC_UINT),
    CODEC_FIELD(message, delta, CODEC_BOOL),          CODEC_FIELD(message, why_full, CODEC_TEXT),
    CODEC_FIELD(message, delta_size, CODEC_UINT),     CODEC_FIELD(message, staged, CODEC_BOOL),
    CODEC_FIELD(message, dropped, CODEC_BOOL),        CODEC_FIELD(message, unused, CODEC_BYTES),
    CODEC_FIELD(message, loader_tensors, CODEC_UINT), CODEC_FIELD(message, why_loader, CODEC_TEXT),
    CODEC_FIELD(message, revision, CODEC_UINT),       CODEC_FIELD(message, disjoint, CODEC_BOOL),
    CODEC_FIELD(message, named, CODEC_BOOL),          CODEC_FIELD(message, trusted, CODEC_BOOL),
    CODEC_FIELD(message, network, CODEC_UINT),        CODEC_FIELD(message, untrusted, CODEC_BOOL),
    CODEC_FIELD(message, broadcast, CODEC_BOOL),      CODEC_FIELD(message, writable, CODEC_BOOL),
    CODEC_FIELD(message, ids, CODEC_BYTES),           CODEC_FIELD(message, awaited, CODEC_BOOL),
    CODEC_FIELD(message, ended, CODEC_UINT),          CODEC_FIELD(message, report, CODEC_BYTES),
};
static const codec_schema message_schema = {message_fields, COUNT_OF(message_fields)};

typedef struct wire_entry {
    span name;
    span dtype;
    codec_dims shape;
    uint64_t tied; /* the original's index + 1 */
} wire_entry;

static const codec_field entry_fields[] = {
    CODEC_FIELD(wire_entry, name, CODEC_TEXT),
    CODEC_FIELD(wire_entry, dtype, CODEC_TEXT),
    CODEC_FIELD(wire_entry, shape, CODEC_DIMS),
    CODEC_FIELD(wire_entry, tied, CODEC_UINT),
};
static const codec_schema entry_schema = {entry_fields, COUNT_OF(entry_fields)};

wsync_status message_encode(const message *self, blob *out, wsync_error *error) {
    message named = *self;
    named.kind = span_of_text(type_names[self->type]);
    named.protocol = PROTOCOL_VERSION;
    out->size = 0;
    return codec_encode(&message_schema, &named, out, error);
}

wsync_status message_decode(message *self, span bytes, wsync_error *error) {
    TRY(codec_decode(&message_schema, bytes, self, error));
    self->type = MESSAGE_UNKNOWN;
    for (int type = 0; type < MESSAGE_TYPE_COUNT; type++) {
        if (span_equals(self->kind, span_of_text(type_names[type]))) {
            self->type = (message_type)type;
        }
    }
    return WSYNC_OK;
}

wsync_status message_encode_entry(const manifest *tensors, size_t index, blob *out,
                                  wsync_error *error) {
    const manifest_entry *entry = &tensors->entries[index];
    wire_entry sent = {.name = manifest_name_span(tensors, index),
                       .dtype = span_of_text(wsync_dtype_name(entry->dtype)),
                       .shape.count = entry->ndim,
                       .tied = entry->original == index ? 0 : entry->original + 1};
    memcpy(sent.shape.values, manifest_shape(tensors, index),
           (size_t)entry->ndim * sizeof(int64_t));
    TRY(codec_encode(&entry_schema, &sent, out, error));
    if (out->size > MESSAGE_MAX_MANIFEST_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID, "the names and shapes take more than %d MiB",
                         (int)(MESSAGE_MAX_MANIFEST_BYTES >> 20));
    }
    return WSYNC_OK;
}

wsync_status message_decode_entries(manifest *tensors, span entries, wsync_error *error) {
    while (entries.size > 0) {
        wire_entry entry;
        TRY(codec_decode_next(&entry_schema, &entries, &entry, error));
        uint32_t original =
            entry.tied == 0 ? NO_TENSOR : (uint32_t)SMALLER(entry.tied - 1, WSYNC_MAX_TENSORS);
        span name = entry.name.size > 0 ? entry.name : span_of_text("");
        wsync_error cause = WSYNC_ERROR_INIT;
        wsync_status status = manifest_add(tensors, name, dtype_from_name(entry.dtype),
                                           entry.shape.count, entry.shape.values, original, &cause);
        if (status != WSYNC_OK) {
            return error_set(error, status == WSYNC_ERR_INVALID ? WSYNC_ERR_PROTOCOL : status,
                             "cannot use the producer's manifest: %s", cause.message);
        }
    }
    return WSYNC_OK;
}

wsync_status message_failure(const message *self, wsync_error *error) {
    bool known = self->status > WSYNC_OK && self->status <= WSYNC_ERR_SUPERSEDED;
    span reason = self->reason.size > 0 ? self->reason : span_of_text("no reason given");
    return error_set(error, known ? (wsync_status)self->status : WSYNC_ERR_PEER, "%.*s",
                     (int)SMALLER(reason.size, sizeof(error->message)), reason.data);
}

wsync_status message_check_protocols(uint64_t producers, uint64_t consumers, wsync_error *error) {
    if (producers == consumers) {
        return WSYNC_OK;
    }
    return error_set(error, WSYNC_ERR_PROTOCOL,
                     "the producer speaks protocol version %" PRIu64
                     " and the consumer version %" PRIu64
                     "; install the same release of weightsync on both sides",
                     producers, consumers);
}

const char *message_state_name(uint64_t state) {
    static const char *const names[] = {"empty", "ready", "updating", "dirty"};
    return state < COUNT_OF(names) ? names[state] : "unknown";
}

int64_t message_ping_interval(int64_t own_timeout, int64_t peer_timeout) {
    int64_t timeout = peer_timeout > 0 ? SMALLER(own_timeout, peer_timeout) : own_timeout;
    return LARGER(SMALLER(timeout / 4, 250 * MILLISECOND), MILLISECOND);
}
