/* The consumers that a producer's NCCL communicator serves, and the chunks that each still needs.
 */
#ifndef COMMON_TRANSPORT_NCCL_NCCL_MEMBERS_H
#define COMMON_TRANSPORT_NCCL_NCCL_MEMBERS_H

#include "common/collective/gpu/nccl.h"
#include "common/transport/nccl/nccl_peer_info.h"
#include "common/transport/sender_receiver.h"

/* As the `index` of a join: every chunk goes by send and receive. */
#define NCCL_NO_BROADCAST UINT64_MAX

typedef struct nccl_chunk {
    char *data;
    uint64_t size;
    uint64_t turn; /* its member's proposal, and then that of its call; see nccl_turns.h */
} nccl_chunk;

/* A recipient of this update. */
typedef struct nccl_member {
    channel_peer address;
    uint64_t consumer;
    size_t sequence;
    nccl_peer_info peer_info;
    int rank; /* 0 if it is not in the communicator */
    bool stays_on_host;
    bool is_live;
    bool has_halted;
    nccl_chunk chunks[SETTINGS_MAX_SLOTS]; /* by index, for at least those that it has not acked */

    /* Counts of chunks. */
    uint64_t announced;
    uint64_t proposed;
    uint64_t agreed;
    uint64_t told; /* of its turn */
    uint64_t sent;
} nccl_member;

/* Starts zeroed. */
typedef struct nccl_members {
    nccl_member *all;
    size_t count;
    size_t capacity;
    uint64_t first_broadcast; /* earlier chunks go by send and receive */
    uint64_t last_turn;

    /* The consumer of each rank from 1 on. It outlasts updates. */
    uint64_t *ranked;
    size_t ranked_count;
    size_t ranked_capacity;
    bool stays_on_host; /* the communicator does, since one of those must */
} nccl_members;

void nccl_members_destroy(nccl_members *self);

/* Empties it for an update, with room for `count`. */
WSYNC_MUST_USE wsync_status nccl_members_reset(nccl_members *self, size_t count,
                                               wsync_error *error);
/* Adds a live member, even if it then fails because NCCL would refuse the member. */
WSYNC_MUST_USE wsync_status nccl_members_add(nccl_members *self, const recipient *given,
                                             const nccl_peer_info *producer, wsync_error *error);
/* NULL unless it is live. */
nccl_member *nccl_members_find(nccl_members *self, uint64_t consumer);

/* Gives every live member a rank in a new communicator. */
void nccl_members_assign_ranks(nccl_members *self);
/* Gives members the ranks that they had. False unless every rank of that communicator is a member
 * again. */
bool nccl_members_restore_ranks(nccl_members *self, uint64_t generation);

/* False if the chunk is for a member that has no rank. */
bool nccl_members_add_chunk(nccl_members *self, const outgoing_chunk *chunk);
bool nccl_members_lack_chunks(const nccl_members *self);

/* False, with no effect, unless it is for the member's next chunk. */
bool nccl_member_propose(nccl_member *self, uint64_t index, uint64_t turn);
/* Groups chunks into calls, and gives each its turn, as far as the proposals allow. */
void nccl_members_agree(nccl_members *self, bool needs_proposals);
bool nccl_members_have_call(const nccl_members *self);
/* While they have one: fills in the earliest turn's calls, at most one for each member, and counts
 * those chunks as sent. */
size_t nccl_members_plan(nccl_members *self, nccl_call *calls);

#endif
