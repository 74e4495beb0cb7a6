/* The producer's side of the protocol. It is pure: events and the time go in, and messages come out
 * through the outbox. It touches no socket, thread, clock or device.
 *
 * machine.c keeps the list of consumers; update.c takes them through an update, whose
 * first part is offer.c; quorum.c keeps those that are ready from being held by
 * those that are not; replica.c keeps the ranks of a replica in step, and
 * check.c compares what they use; invitation.c lets the caller choose who takes
 * part, and catch_up.c serves those that lack the latest update. */
#ifndef PRODUCER_MACHINE_MACHINE_H
#define PRODUCER_MACHINE_MACHINE_H

#include <weightsync/weightsync.h>

#include "common/protocol/message.h"

enum {
    PRODUCER_MOST_LANES = 1024
};

/* For an answer from a consumer that is not busy, however short `accept_grace` is. */
#define SHORTEST_ANSWER (250 * MILLISECOND)

typedef enum peer_phase {
    PEER_IDLE,      /* not in this update */
    PEER_OFFERED,   /* has neither accepted nor refused */
    PEER_READING,   /* holds up its lane's slots */
    PEER_PREPARED,  /* has read everything, and waits for the rest of its replica */
    PEER_GRANTED,   /* may commit, and has not said that it did */
    PEER_COMMITTED, /* these last three are outcomes */
    PEER_FAILED,
    PEER_BUSY
} peer_phase;

/* Whether a consumer needs catching up, and when it may be asked. */
typedef struct peer_lag {
    uint64_t holds; /* the update of this epoch that it holds, or 0 */
    int64_t retry_at;
    int64_t retry_delay;
    bool is_postponed; /* for its failure in this update */
    bool is_invited;   /* to an update that is not open to all */
    bool gave_back;    /* its offer of this update */
} peer_lag;

typedef enum peer_invitation {
    INVITATION_NONE,
    INVITATION_OPTIONAL,
    INVITATION_AWAITED
} peer_invitation;

/* A rank's question which tensors its whole replica leaves unused. */
typedef struct peer_check {
    bool is_waiting; /* for the other ranks to ask too */
    int64_t asked_at;
    blob unused;
    bool has_passed; /* the last answer named no tensor */
} peer_check;

/* With `checks_reads`, of a consumer that has read everything. */
typedef enum peer_read_check {
    READ_CHECK_NONE,
    READ_CHECK_DUE,
    READ_CHECK_RUNNING
} peer_read_check;

/* A consumer, as the producer knows it. */
typedef struct peer {
    channel_peer address;
    uint64_t id;
    uint64_t session;
    char name[SETTINGS_NAME_BYTES];
    char replica[SETTINGS_NAME_BYTES];
    uint64_t rank;
    uint64_t ranks; /* of its replica; at most 1 if it is in none */
    uint64_t state; /* as it last said, like `version` */
    int64_t version;
    uint64_t unanswered_abort; /* the update whose abort may still change `state`, or 0 */
    uint64_t publications;     /* how many there had been at its last commit */
    int64_t timeout;           /* the shorter of its own and ours */
    int64_t ping_interval;
    int64_t heard_at;
    int64_t pinged_at;
    bool silent;         /* its lease ran out, but it may wake, and still maps what it mapped */
    bool gone;           /* kept only to be named in a report */
    bool left;           /* it said goodbye */
    uint64_t manifest;   /* the last one that it was sent */
    transport_kind last; /* of the last update that it accepted */
    unsigned mapped;     /* a bit for each transport whose memory it may map */
    uint64_t held[TRANSPORT_COUNT];    /* the generations that it last accepted, */
    uint64_t granted[TRANSPORT_COUNT]; /* and those that it has been sent since */
    blob peer_info;
    peer_lag lag;

    peer_phase phase;
    peer_invitation invitation;
    peer_check check;
    peer_read_check read_check;
    bool is_dropped;        /* by the caller */
    bool answered;          /* the gathering counts it among `consumers`, whatever its outcome */
    bool is_duplicate_rank; /* another has its place in its replica */
    bool is_staged;         /* what it committed is in its spare copy */
    bool engaged;           /* it is on its way to accepting */
    bool is_settled;        /* its outcome is from an earlier round of this publish */
    int64_t accepted_at;
    int64_t progress_at;
    transport_kind wanted; /* the route that it waits for; TRANSPORT_AUTO if none */
    blob wants;
    uint64_t held_generation;
    transport_kind transport; /* TRANSPORT_AUTO until it accepts */
    size_t lane;
    blob sources; /* a bit for each of the producer's ranks that it reads */
    uint64_t acked;
    uint64_t bytes;  /* that it said it would read, until the driver puts what it did */
    bool is_carried; /* the driver's: a sender has it in hand */
    wsync_error failure;
    wsync_error passed_over; /* only the message is used */
    uint64_t base;   /* the update that it says its destinations hold; 0 if it cannot be patched */
    bool is_patched; /* the driver's: it gets each chunk's patch, where there is one */
    char why_full[256];
    uint64_t loader_tensors;
    wsync_error why_loader; /* only the message is used */
} peer;

/* One route's share of an update. */
typedef struct lane_state {
    transport_kind kind;
    uint64_t generation; /* of the route being served; 0 if there is none */
    uint64_t announced;
    bool done;
    uint64_t delta_bytes; /* the driver's, for the next chunk; 0 if that has no patch */
} lane_state;

typedef struct publication {
    int64_t version;
    int64_t offered_at;
} publication;

/* What is done about consumers that are missing from the quorum. */
typedef struct quorum_wait {
    /* The caller sets these two before each offer. */
    bool may_withhold; /* the offer, until enough consumers are connected */
    bool may_resume;   /* it can send the same tensors again, in a further round */

    bool is_withheld;
    int64_t cut_short_by; /* the timeout that has ended this round's gathering early, or 0 */
    bool is_resumed;      /* this is a further round */
    int64_t deadline;     /* of the gathering */
} quorum_wait;

typedef enum producer_phase {
    PRODUCER_IDLE,
    PRODUCER_GATHERING,
    PRODUCER_SENDING
} producer_phase;

typedef struct producer_machine {
    const settings *values;
    outbox out;
    uint64_t epoch;
    peer *peers; /* may move on any event */
    size_t peer_count;
    size_t peer_capacity;
    int64_t ticked_at;
    int64_t worked_at; /* when the caller was last seen advancing the update */

    producer_phase phase;
    message offer; /* its spans are the caller's until the update is closed */
    int64_t offered_at;
    uint32_t
        quorum; /* how many must commit: the `consumers` setting, unless set before the offer */
    int64_t quorum_at; /* 0 until enough have accepted */
    quorum_wait wait;
    lane_state lanes[PRODUCER_MOST_LANES];
    size_t lane_count;
    /* On a rank above 0: the only consumers to wait for, which the caller sets before the offer. */
    const uint64_t *consumer_list;
    size_t consumer_list_count;
    /* Set before the offer too: it is the latest update again, whole, for those that lack it. */
    bool catches_up;
    bool by_invitation; /* and so is this: only those get it that the caller invites */
    bool is_inviting;   /* gathering cannot end until the caller says so */
    uint64_t latest;    /* the last update that was no catch-up */
    bool is_withdrawing;
    int64_t withdrawn_at;

    bool checks_reads; /* set before the offer: no commit is granted before a read check */

    /* Attempts in a row at one version count as one publication. */
    uint64_t publications;
    publication history[256]; /* the latest, by their number */

    wsync_error refusal; /* of the last consumer with another protocol, until an update closes */

    uint64_t detach_request; /* the latest */
    unsigned detaching;      /* the transports that it is about; 0 once it is over */
} producer_machine;

/* `values` must outlive it. */
void producer_machine_init(producer_machine *self, const settings *values, uint64_t epoch,
                           outbox out);
void producer_machine_destroy(producer_machine *self);

void producer_machine_receive(producer_machine *self, channel_peer from, const message *received,
                              int64_t now);
/* Gives the time at which it must next be called. */
int64_t producer_machine_tick(producer_machine *self, int64_t now);

/* Asks consumers to unmap the memory of some transports. A mask of 0 ends the request. */
void producer_machine_detach(producer_machine *self, unsigned transports);
/* A consumer that has not yet unmapped, or NULL. */
const peer *producer_machine_still_mapped(const producer_machine *self);
/* Whether a consumer may still have this route open. */
bool producer_machine_holds(const producer_machine *self, transport_kind kind, uint64_t generation);
void producer_machine_say_goodbye(producer_machine *self);

/* Says which route a lane serves; a generation of 0 for none. */
void producer_machine_set_lane(producer_machine *self, size_t lane, transport_kind kind,
                               uint64_t generation);
/* Starts to gather consumers; `update` is filled in. Sending starts by itself. */
WSYNC_MUST_USE wsync_status producer_machine_offer(producer_machine *self, const message *offer,
                                                   int64_t now, wsync_error *error);
/* Offers an update by invitation to these consumers, unless gathering is over. */
void producer_machine_invite(producer_machine *self, const uint64_t *ids, size_t count,
                             bool awaited, int64_t now);
/* From now on such an update's gathering may end, and its deadlines run. */
void producer_machine_end_inviting(producer_machine *self, int64_t now);
/* Fails these consumers and their replicas, short of a grant, and ends the polls that they are
 * in. */
void producer_machine_drop(producer_machine *self, const uint64_t *ids, size_t count,
                           const char *reason, int64_t now);
/* Its texts are the peer's. */
wsync_consumer_status peer_status(const peer *asked);
/* Ends the gathering as soon as that fails no consumer which has taken its offer. */
void producer_machine_withdraw(producer_machine *self, int64_t now);
/* Between updates: whether a catch-up would be offered to anyone. */
bool producer_machine_has_consumer_behind(const producer_machine *self, int64_t now);
/* A consumer that waits for a route, or NULL. */
peer *producer_machine_asker(producer_machine *self);
/* Answers the consumer, if it still waits: with its ticket, or with `refusal` if not NULL. */
void producer_machine_route(producer_machine *self, uint64_t consumer, uint64_t generation,
                            span ticket, const wsync_error *refusal, int64_t now);

/* Whether anyone still reads the lane. If so, *acked is how many chunks all of them have read. */
bool producer_machine_readers(const producer_machine *self, size_t lane, uint64_t *acked);
/* The lane's next chunk is complete in its slot. */
void producer_machine_announce(producer_machine *self, size_t lane, uint64_t size, span entries,
                               int64_t now);
/* The lane has no more chunks. From now on its readers may be granted their commits. They are told
 * the offer's `base` again, which the caller may have raised. */
void producer_machine_done(producer_machine *self, size_t lane, span entries, span digests,
                           int64_t now);
/* Whether any consumers have read everything, and wait for the caller to check that the tensors did
 * not change meanwhile. If that check passes, the second call lets those consumers commit. */
bool producer_machine_begin_read_check(producer_machine *self);
void producer_machine_pass_read_check(producer_machine *self, int64_t now);
/* Whether every consumer has its outcome. */
bool producer_machine_settled(const producer_machine *self);
/* Gives every consumer that has none its outcome. */
void producer_machine_abort(producer_machine *self, const wsync_error *cause);
/* Once it is settled. If the gathering was cut short and the quorum is still lacking, this ends the
 * round and gives true: the next offer must be the same, and goes to those that have no outcome. */
bool producer_machine_end_round(producer_machine *self);
/* After the outcomes have been read. */
void producer_machine_close_update(producer_machine *self);

/* Between the machine's files. */
void producer_machine_status(producer_machine *self, channel_peer asker, int64_t now);
void peer_send(producer_machine *self, peer *to, message sent);
void peer_send_in_update(producer_machine *self, peer *to, message sent);
bool peer_is_in_update(const peer *member);
void peer_offer(producer_machine *self, peer *to);
void peer_receive_update(producer_machine *self, peer *from, const message *received, int64_t now);
void peer_receive_while_offered(producer_machine *self, peer *from, const message *received);
/* Takes it out of the update, if it is in one, and tells it so. */
PRINTF_LIKE(4)
void peer_drop(producer_machine *self, peer *dropped, wsync_status status, const char *format, ...);
/* Gives it the outcome whose reason is already in `failure`. `unsent` tells it that no rank of its
 * replica has been sent a chunk. */
void peer_dismiss(producer_machine *self, peer *dismissed, peer_phase outcome, bool unsent);

/* Makes it a consumer that is in no update. */
void peer_clear_outcome(peer *member);

/* When a round is offered. */
void quorum_start(producer_machine *self, int64_t now);
/* Whether the offer is to be kept from it. */
bool quorum_withholds(const producer_machine *self, const peer *known);
/* While the quorum is lacking: gives the time at which it must next be called. It may let the offer
 * out, or recall it. */
int64_t quorum_review(producer_machine *self, int64_t now);

bool peer_is_sibling(const peer *a, const peer *b);
/* It has accepted. It counts as having answered once all its replica has. */
void replica_admit(producer_machine *self, peer *joining);
void replica_prepare(producer_machine *self, peer *prepared);
/* It has failed before its grant. */
void replica_lose(producer_machine *self, peer *lost);
void replica_explain_loss(wsync_error *failure, const peer *lost);
/* Fails it if it waits for a rank of its replica that has failed. */
void replica_review(producer_machine *self, peer *member);
/* Fails it, and gives false, if its replica has refused or another has its place there. */
bool replica_has_place(producer_machine *self, peer *joining);
/* Walks its replica, itself included: starts with NULL, and gives NULL after the last. */
peer *replica_next(producer_machine *self, peer *of, peer *after);
#define FOR_SIBLINGS(sibling, self, of)                                                            \
    for (peer * (sibling) = NULL; ((sibling) = replica_next(self, of, sibling)) != NULL;)
/* The first rank of its replica that has not accepted. */
uint64_t replica_absentee(producer_machine *self, peer *member);

void check_receive(producer_machine *self, peer *from, const message *received, int64_t now);
/* Fails a rank that waits for an answer which cannot come, or is overdue. */
void check_review(producer_machine *self, peer *member, int64_t now);

/* Gives the time at which gathering ends unless something happens first. */
int64_t invitation_gather(producer_machine *self, int64_t now);

void catch_up_hear(const producer_machine *self, peer *from, const message *received);
void catch_up_take_back(peer *from);
void catch_up_withdraw(producer_machine *self, int64_t now);
/* For a catch-up or a recall: gives the time at which gathering ends, or is next looked at. */
int64_t catch_up_gather(producer_machine *self, int64_t now);
void catch_up_close(producer_machine *self);

/* These give the next deadline. */
int64_t producer_machine_tick_gathering(producer_machine *self, int64_t now);
int64_t producer_machine_tick_update(producer_machine *self, int64_t now);

#endif
