/* The nccl transport's messages, which docs/internals/nccl.md describes. */
#ifndef COMMON_TRANSPORT_NCCL_NCCL_MESSAGE_H
#define COMMON_TRANSPORT_NCCL_NCCL_MESSAGE_H

#include "common/control/codec.h"
#include "common/protocol/event_loop.h"

enum {
    NCCL_JOIN = 1,
    NCCL_HALT,
    NCCL_HALTED,
    NCCL_PROPOSAL,
    NCCL_TURN
};

typedef struct nccl_message {
    uint64_t type;
    uint64_t generation; /* of the communicator */
    span id;
    uint64_t rank;
    uint64_t ranks;
    uint64_t most_blocks;
    uint64_t index;
    uint64_t status;
    span reason;
    bool stays_on_host;
    bool takes_turns;
    uint64_t turn;
} nccl_message;

extern const codec_schema nccl_message_schema;

/* With the lock held. `envelope` has the epoch, the update and the consumer. If it cannot be sent,
 * the peer is about to be lost, or will miss a deadline. */
void nccl_message_send(const nccl_message *self, message envelope, event_loop *loop,
                       channel_peer to);

/* The failure that it reports, as an error of ours. */
wsync_status nccl_message_failure(const nccl_message *self, wsync_error *error);

#endif
