/* What producers and consumers say to each other. docs/internals/protocol.md gives the fields. */
#ifndef COMMON_PROTOCOL_MESSAGE_H
#define COMMON_PROTOCOL_MESSAGE_H

#include "common/base/clock.h"
#include "common/control/channel.h"
#include "common/tensor/manifest.h"

#define PROTOCOL_VERSION 2
#define MESSAGE_MAX_MANIFEST_BYTES (CHANNEL_MAX_MESSAGE_BYTES / 2)

typedef enum message_type {
    MESSAGE_UNKNOWN, /* from a later release */
    MESSAGE_PING,
    MESSAGE_BYE,
    MESSAGE_KEEP_AWAKE,
    MESSAGE_ECHO, /* from a consumer, and back */
    /* From a consumer. */
    MESSAGE_HELLO,
    MESSAGE_ATTACH,
    MESSAGE_ACCEPT,
    MESSAGE_ACK,
    MESSAGE_PREPARED,
    MESSAGE_COMMITTED,
    MESSAGE_FAIL,
    MESSAGE_DETACHED,
    MESSAGE_WITHDRAWN,
    MESSAGE_CHECK,
    MESSAGE_ABORTED,
    /* From a producer. */
    MESSAGE_WELCOME,
    MESSAGE_RESET,
    MESSAGE_OFFER_SOON,
    MESSAGE_OFFER,
    MESSAGE_ROUTE,
    MESSAGE_CHUNK,
    MESSAGE_DONE,
    MESSAGE_COMMIT,
    MESSAGE_ABORT,
    MESSAGE_DETACH,
    MESSAGE_WITHDRAW,
    MESSAGE_CHECKED,
    /* From anyone, and the answer. */
    MESSAGE_GET_STATUS,
    MESSAGE_STATUS,
    /* Between the ranks of a producer. */
    MESSAGE_LOCATE,
    MESSAGE_LOCATED,
    /* From either side's end of a transport, which alone reads its `body`. */
    MESSAGE_TRANSPORT,
    /* From either side, when a transport has failed during an update. */
    MESSAGE_FALLBACK,
    /* From a relay about its own consumers, and to it about them. */
    MESSAGE_RELAYED,
    MESSAGE_INVITE,
    MESSAGE_DROP,
    MESSAGE_TYPE_COUNT
} message_type;

/* Each type uses a few fields and leaves the rest zero. Spans are borrowed. */
typedef struct message {
    message_type type;
    span kind; /* `type` as it travels; only encoding and decoding use it */
    uint64_t protocol;
    uint64_t epoch;
    uint64_t update;

    uint64_t consumer;
    uint64_t session;
    span name;
    int64_t timeout;
    bool working;
    span replica;
    uint64_t state;      /* a consumer's wsync_state, with `version` if it is ready */
    uint64_t held_epoch; /* the update that it then holds */
    uint64_t held_update;

    int64_t version;
    uint64_t revision;
    bool partial;
    bool disjoint; /* no two of its tensors share memory, unless they are tied */
    uint64_t base;
    uint64_t manifest; /* 0 in an offer whose tensors are listed as they arrive */
    span entries;
    span gpu;
    uint64_t routes;
    uint64_t host;
    bool cuts;
    bool broadcast; /* suits the consumers that want the whole model */
    bool shard_map; /* `entries` is one */
    uint64_t rank0_epoch;
    uint64_t rank0_update;

    span transport;
    uint64_t generation;
    span ticket;
    bool writable;
    span wants;
    span peer_info;
    bool named; /* these three are the consumer's `trust`, in an attach */
    bool trusted;
    uint64_t network;
    bool untrusted; /* in an accept: lack of trust kept it from a transport between GPUs */
    span sources;
    span body;

    uint64_t index;
    uint64_t size;
    span digests;

    uint64_t status;
    span reason;
    bool unsent;
    bool staged;
    bool dropped;

    span unused; /* a bit for each tensor, without trailing zero bytes */
    uint64_t loader_tensors;
    span why_loader;

    bool delta;
    span why_full;
    uint64_t delta_size;

    uint64_t request;
    bool rings;
    bool tensors;

    uint64_t rank;
    uint64_t ranks;
    span endpoint;

    span ids; /* of consumers, 8 bytes each */
    bool awaited;
    uint64_t ended; /* the last update that is over behind a relay */
    span report;
} message;

/* How a state machine acts. The message is valid until `send` returns. */
typedef struct outbox {
    channel_result (*send)(void *context, channel_peer to, const message *sent);
    void *context;
} outbox;

/* Replaces the contents of `out`. */
WSYNC_MUST_USE wsync_status message_encode(const message *self, blob *out, wsync_error *error);
WSYNC_MUST_USE wsync_status message_decode(message *self, span bytes, wsync_error *error);

/* Appends one entry of a manifest as it travels. */
WSYNC_MUST_USE wsync_status message_encode_entry(const manifest *tensors, size_t index, blob *out,
                                                 wsync_error *error);
/* Adds every entry of `entries` to `tensors`. */
WSYNC_MUST_USE wsync_status message_decode_entries(manifest *tensors, span entries,
                                                   wsync_error *error);

/* The failure that a peer reports, as an error of ours. */
wsync_status message_failure(const message *self, wsync_error *error);

/* Fails unless both sides speak one protocol. Either may show the message. */
WSYNC_MUST_USE wsync_status message_check_protocols(uint64_t producers, uint64_t consumers,
                                                    wsync_error *error);

/* Such as "ready"; `state` may be a peer's. */
const char *message_state_name(uint64_t state);

/* How often to ping, so that neither side's timeout passes between a few pings. */
int64_t message_ping_interval(int64_t own_timeout, int64_t peer_timeout);

#endif
