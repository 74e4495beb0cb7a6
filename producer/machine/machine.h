/* The producer's side of the protocol. It is pure: events and the time go in, and messages come out
 * through the outbox. It touches no socket, thread, clock or device. Its driver may read every
 * field, but changes them only by the calls below. */
#ifndef PRODUCER_MACHINE_MACHINE_H
#define PRODUCER_MACHINE_MACHINE_H

#include <weightsync/weightsync.h>

#include "common/control/trust.h"
#include "common/protocol/message.h"
#include "producer/machine/totals.h"

enum {
    PRODUCER_MOST_PACKERS = 1024
};

typedef enum peer_phase {
    PEER_IDLE,      /* not in this update */
    PEER_OFFERED,   /* has neither accepted nor refused */
    PEER_READING,   /* holds up its packer's slots */
    PEER_PREPARED,  /* has read everything, and waits for the rest of its replica */
    PEER_GRANTED,   /* may commit, and has not said that it did */
    PEER_COMMITTED, /* these last three are outcomes */
    PEER_FAILED,
    PEER_BUSY
} peer_phase;

/* Whether a consumer lacks the latest update, and when that may be offered to it again. */
typedef struct peer_lag {
    uint64_t holds; /* the update of this epoch that it holds, or 0 */
    int64_t retry_at;
    int64_t retry_delay;
    bool is_postponed; /* its failure in this update has already moved `retry_at` */
    bool is_invited;   /* to a catch-up, or to an offer that is being withdrawn from others */
    bool gave_back;    /* its offer of this update, when that was withdrawn */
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

/* How far the read check is, for a consumer that has read everything. */
typedef enum peer_read_check {
    READ_CHECK_NONE,
    READ_CHECK_DUE,
    READ_CHECK_RUNNING
} peer_read_check;

/* A consumer whose transport has failed gets the rest of the update by TRANSPORT_FALLBACK. */
typedef struct peer_fallback {
    bool has_begun; /* so its own transport sends it nothing more */
    bool is_asked;  /* the consumer is ready for the chunks from `first` on */
    uint64_t first;
    wsync_error cause; /* only the message is used */
} peer_fallback;

/* A transport that `auto` passes over for a while, for consumers of this name. */
typedef struct failed_transport {
    char consumer[SETTINGS_NAME_BYTES];
    transport_kind kind;
    uint64_t pause;    /* in publications */
    uint64_t retry_at; /* a count of publications; 0 once it may be tried again */
    char reason[384];
} failed_transport;

/* An engine that its driver has paused. Its workers' consumers are called NAME/PLACE. */
typedef struct paused_engine {
    char name[SETTINGS_NAME_BYTES];
    int64_t since;
} paused_engine;

/* One session of a consumer, as the producer knows it. */
typedef struct peer {
    uint64_t number; /* unlike its id, no other session has it */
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
    int64_t joined_at;
    int64_t heard_at;
    int64_t pinged_at;
    bool silent;                    /* for `timeout`; it may wake, and still maps what it mapped */
    bool gone;                      /* kept only to be named in a report */
    bool left;                      /* it said goodbye */
    uint64_t manifest;              /* the id of the last one that it was sent */
    transport_kind last;            /* of the last update that it accepted */
    unsigned mapped;                /* a bit for each transport whose memory it may map */
    uint64_t held[TRANSPORT_COUNT]; /* the routes that it last accepted, by generation, */
    uint64_t granted[TRANSPORT_COUNT]; /* and those that it has been sent since */
    blob peer_info;
    trust trust; /* as its last attach to an unencrypted transport told */
    peer_lag lag;

    /* In the present update. */
    peer_phase phase;
    peer_invitation invitation;
    peer_check check;
    peer_fallback fallback;
    peer_read_check read_check;
    bool is_dropped;        /* by the caller */
    bool answered;          /* it has refused, or accepted with all its replica */
    bool is_duplicate_rank; /* another consumer has its rank in its replica */
    bool is_staged;         /* what it committed is in its spare copy */
    bool engaged;           /* it is on its way to accepting */
    bool is_settled;        /* its outcome is from an earlier round of this publish */
    int64_t accepted_at;
    int64_t progress_at;
    transport_kind wanted; /* of the route that it waits for; TRANSPORT_AUTO if none */
    bool wants_writable;
    blob wants;
    uint64_t held_generation;
    transport_kind transport; /* TRANSPORT_AUTO until it accepts */
    size_t packer;
    blob sources; /* a bit for each of the producer's ranks that it reads */
    uint64_t acked;
    uint64_t wanted_bytes; /* that it said it would read */
    wsync_error failure;
    wsync_error passed_over; /* only the message is used */
    uint64_t base;           /* the update that its destinations hold; 0 if it takes no delta */
    bool gets_deltas;
    char why_full[256];
    uint64_t loader_tensors;
    wsync_error why_loader; /* only the message is used */
} peer;

/* How far one packer's readers have been told of the update. */
typedef struct packer_state {
    transport_kind kind;
    uint64_t generation; /* of its route; 0 if that is not on offer */
    uint64_t announced;
    uint64_t last_size; /* of the last chunk announced; all before it are full */
    bool done;
} packer_state;

typedef struct publication {
    int64_t version;
    int64_t offered_at;
} publication;

/* Who gets an offer, and how long it stands. Zeroed, it goes to all until the quorum accepts. */
typedef struct offer_rules {
    uint32_t quorum;    /* how many must commit; 0 for the `consumers` setting */
    bool catches_up;    /* it is the latest update again, for those that lack it */
    bool by_invitation; /* only those get it that the caller invites */
    bool may_withhold;  /* the offer, until enough consumers are connected */
    bool may_resume;    /* the driver can send the same tensors again, in a further round */
    bool checks_reads;  /* no commit is granted before a read check */
    /* On a rank above 0: the only consumers to wait for. Borrowed until the update is closed. */
    const uint64_t *consumer_list;
    size_t consumer_list_count;
} offer_rules;

/* What is being done about consumers that are missing from the quorum. */
typedef struct quorum_wait {
    bool is_withheld;
    int64_t cut_short_by; /* the timeout that has ended this round's offer early, or 0 */
    bool is_resumed;      /* this is a further round */
    int64_t deadline;     /* of the offer */
} quorum_wait;

typedef enum producer_phase {
    PRODUCER_IDLE,
    PRODUCER_OFFERING,
    PRODUCER_SENDING
} producer_phase;

typedef struct producer_machine {
    const settings *values;
    outbox out;
    uint64_t epoch;
    peer *peers; /* by rising number; they may move on any event */
    size_t peer_count;
    size_t peer_capacity;
    uint64_t sessions; /* so far */
    int64_t ticked_at;
    int64_t worked_at;

    producer_phase phase;
    message offer; /* its spans are borrowed until the update is closed */
    offer_rules rules;
    int64_t offered_at;
    int64_t quorum_at; /* 0 until enough have accepted */
    quorum_wait wait;
    packer_state packers[PRODUCER_MOST_PACKERS];
    size_t packer_count;
    bool is_inviting; /* the offer cannot end until the caller has invited all that it wants */
    uint64_t latest;  /* the last update that was no catch-up */
    bool is_withdrawing;
    int64_t withdrawn_at;

    /* Attempts in a row at one version count as one publication. */
    uint64_t publications;
    publication history[256]; /* the latest, by their number */
    update_totals totals;     /* its driver adds to them */

    failed_transport *failed;
    size_t failed_count;
    size_t failed_capacity;
    uint64_t ended_pauses; /* so far, of failed transports */

    paused_engine *paused;
    size_t paused_count;
    size_t paused_capacity;

    bool has_advised_trust;
    wsync_error refusal; /* of the last consumer with another protocol, until an update closes */

    uint64_t detach_request; /* the latest */
    unsigned detaching;      /* the transports that it is about; 0 once it is over */
} producer_machine;

#define FOR_PEERS(next, machine)                                                                   \
    for (const peer *(next) = (machine)->peers; (next) < (machine)->peers + (machine)->peer_count; \
         (next)++)

static inline bool peer_is_in_update(const peer *member) {
    return member->phase >= PEER_OFFERED && member->phase <= PEER_GRANTED;
}

/* Its texts are the peer's. */
wsync_consumer_status peer_status(const peer *asked);
/* Whether it is out of touch, and a consumer of its name has started in its place. */
bool producer_machine_is_replaced(const producer_machine *self, const peer *asked);

/* ---- At any time ---- */

/* `values` must outlive it. */
void producer_machine_init(producer_machine *self, const settings *values, uint64_t epoch,
                           outbox out);
void producer_machine_destroy(producer_machine *self);

void producer_machine_receive(producer_machine *self, channel_peer from, const message *received,
                              int64_t now);
/* Gives the time at which it must next be called. */
int64_t producer_machine_tick(producer_machine *self, int64_t now);
/* The driver is advancing the update, and the next pings tell its consumers so. */
void producer_machine_note_work(producer_machine *self, int64_t now);

/* Asks consumers to unmap the memory of some transports. A mask of 0 ends the request. */
void producer_machine_detach(producer_machine *self, unsigned transports);
/* Asks them to unmap the tensors, and awaits no answer. Any such request stays as it is. */
void producer_machine_recall_tensors(producer_machine *self);
/* A consumer that has not yet unmapped, or NULL. */
const peer *producer_machine_still_mapped(const producer_machine *self);
/* Whether a consumer may still have this route open. */
bool producer_machine_holds(const producer_machine *self, transport_kind kind, uint64_t generation);
/* Between updates: whether a catch-up would be offered to anyone. */
bool producer_machine_has_consumer_behind(const producer_machine *self, int64_t now);
void producer_machine_say_goodbye(producer_machine *self);
/* Only the status shows it. Gives false if memory runs out. */
bool producer_machine_note_pause(producer_machine *self, const char *engine, bool is_paused,
                                 int64_t now);
/* Appends the head and the rows of common/protocol/status.h. */
WSYNC_MUST_USE wsync_status producer_machine_describe(const producer_machine *self, int64_t now,
                                                      blob *encoded, wsync_error *error);
/* The row of any consumer, without what only a peer has. It serves publication number `served`. */
status_row producer_machine_row(const producer_machine *self, wsync_consumer_status status,
                                uint64_t served, int64_t now);
/* The number of the latest publication of a version, from 1; or 0 if none is remembered. */
uint64_t producer_machine_find_version(const producer_machine *self, int64_t version);

/* ---- Offering ---- */

/* Says which route a packer fills; a generation of 0 for none. */
void producer_machine_set_packer(producer_machine *self, size_t packer, transport_kind kind,
                                 uint64_t generation);
/* Fills in the offer's `update`. The phase goes on to PRODUCER_SENDING by itself. */
WSYNC_MUST_USE wsync_status producer_machine_offer(producer_machine *self, const message *offer,
                                                   offer_rules rules, int64_t now,
                                                   wsync_error *error);
/* Offers an update by invitation to these consumers, unless sending has begun. */
void producer_machine_invite(producer_machine *self, const uint64_t *ids, size_t count,
                             bool awaited, int64_t now);
/* From now on the offer of such an update may end, and its deadlines run. */
void producer_machine_end_inviting(producer_machine *self, int64_t now);
/* Ends the offer as soon as that fails no consumer which has taken it. */
void producer_machine_withdraw(producer_machine *self, int64_t now);
/* A consumer that waits for a route, or NULL. */
const peer *producer_machine_asker(const producer_machine *self);
/* Answers the consumer, if it still waits: with its ticket, or with `refusal` if not NULL. */
void producer_machine_route(producer_machine *self, uint64_t consumer, uint64_t generation,
                            span ticket, const wsync_error *refusal, int64_t now);

/* ---- Sending ---- */

/* Whether anyone still reads the packer. If so, *acked is how many chunks all of them have read. */
bool producer_machine_readers(const producer_machine *self, size_t packer, uint64_t *acked);

/* Updates that all had the same contents. Zeroed for none. */
typedef struct update_range {
    uint64_t first;
    uint64_t last;
} update_range;
/* Before the packer's first chunk: those of its readers that hold one of the updates in its delta
 * base get deltas. `base` is NULL if its transport carries none. */
void producer_machine_choose_deltas(producer_machine *self, size_t packer,
                                    const update_range *base);

/* The packer's next chunk is complete in its slot. `delta_size` is 0 if it has no delta. */
void producer_machine_announce(producer_machine *self, size_t packer, uint64_t size,
                               uint64_t delta_size, span entries, int64_t now);
/* The true base of a partial update that was offered before all its names were known. */
void producer_machine_set_base(producer_machine *self, uint64_t base);
/* The packer has no more chunks. From now on its readers may be granted their commits. */
void producer_machine_done(producer_machine *self, size_t packer, span entries, span digests,
                           int64_t now);
/* Whether any consumers have read everything, and wait for the caller to check that the tensors did
 * not change meanwhile. If that check passes, the second call lets those consumers commit. */
bool producer_machine_begin_read_check(producer_machine *self);
void producer_machine_pass_read_check(producer_machine *self, int64_t now);

/* ---- Ending ---- */

/* The session of this consumer that is in the update, or NULL. */
const peer *producer_machine_member(const producer_machine *self, uint64_t consumer);
/* Its transport has failed. It is told to fall back if that can help, and is otherwise dropped. */
void producer_machine_lose(producer_machine *self, uint64_t consumer, const wsync_error *cause);
/* Fails these consumers and their replicas, short of a grant, and ends their polls. */
void producer_machine_drop(producer_machine *self, const uint64_t *ids, size_t count,
                           const char *reason, int64_t now);
/* Fails every consumer that has no outcome yet. */
void producer_machine_abort(producer_machine *self, const wsync_error *cause);
/* Whether every consumer has its outcome. */
bool producer_machine_settled(const producer_machine *self);
/* Once it is settled. If the offer was cut short and the quorum is still lacking, this ends the
 * round and gives true: the next offer must be the same, and goes to those that have no outcome. */
bool producer_machine_end_round(producer_machine *self);
/* After the outcomes have been read. */
void producer_machine_close_update(producer_machine *self);

/* ==== The rest is only for the machine's own files. ==== */

/* How long a consumer that is not busy gets to answer, however short `accept_grace` is. */
#define SHORTEST_ANSWER (250 * MILLISECOND)

#define FOR_OWN_PEERS(next, self)                                                                  \
    for (peer * (next) = (self)->peers; (next) < (self)->peers + (self)->peer_count; (next)++)
/* Walks the replica of a consumer, itself included. */
#define FOR_SIBLINGS(sibling, self, of)                                                            \
    for (peer * (sibling) = NULL; ((sibling) = replica_next(self, of, sibling)) != NULL;)

/* ---- machine.c keeps the list of consumers ---- */
void peer_send(producer_machine *self, peer *to, message sent);

/* ---- update.c takes them from the offer to their outcomes ---- */
void peer_send_in_update(producer_machine *self, peer *to, message sent);
void peer_receive_update(producer_machine *self, peer *from, const message *received, int64_t now);
/* Takes it out of the update, if it is in one, and tells it so. */
PRINTF_LIKE(4)
void peer_drop(producer_machine *self, peer *dropped, wsync_status status, const char *format, ...);
/* Gives it the outcome whose reason is already in `failure`. `unsent` tells it that no rank of its
 * replica has been sent a chunk. */
void peer_dismiss(producer_machine *self, peer *dismissed, peer_phase outcome, bool unsent);
void peer_clear_outcome(peer *member);
/* Gives the next deadline. */
int64_t producer_machine_tick_update(producer_machine *self, int64_t now);

/* ---- offer.c is the part before the first chunk ---- */
void peer_offer(producer_machine *self, peer *to);
void peer_receive_while_offered(producer_machine *self, peer *from, const message *received);
int64_t producer_machine_tick_offer(producer_machine *self, int64_t now);

/* ---- quorum.c keeps consumers that are ready from being held up by those that are not ---- */
void quorum_start(producer_machine *self, int64_t now);
bool quorum_withholds(const producer_machine *self, const peer *known);
/* May let the offer out, or withdraw it. Gives the time at which it must next be called. */
int64_t quorum_review(producer_machine *self, int64_t now);

/* ---- replica.c keeps the ranks of a replica in step ---- */
bool peer_is_sibling(const peer *a, const peer *b);
peer *replica_next(producer_machine *self, peer *of, peer *after);
/* It has accepted. It counts as having answered once all its replica has. */
void replica_admit(producer_machine *self, peer *joining);
/* It has read everything. The replica is granted its commit once all its ranks have. */
void replica_prepare(producer_machine *self, peer *prepared);
/* It has failed before its grant. */
void replica_lose(producer_machine *self, peer *lost);
/* Fails a consumer because `lost`, of its replica, has failed. */
void replica_fail_with(producer_machine *self, peer *member, const peer *lost);
/* Fails it if it waits for a rank of its replica that has failed. */
void replica_review(producer_machine *self, peer *member);
/* Fails it, and gives false, if its replica has refused or another consumer has its rank there. */
bool replica_has_place(producer_machine *self, peer *joining);
/* The first rank of its replica that has no consumer for which `is_there` holds. */
uint64_t replica_missing_rank(producer_machine *self, peer *member,
                              bool (*is_there)(const peer *sibling));

/* ---- check.c finds the tensors that no rank of a replica uses ---- */
void check_receive(producer_machine *self, peer *from, const message *received, int64_t now);
/* Fails a rank that waits for an answer which cannot come, or is overdue. */
void check_review(producer_machine *self, peer *member, int64_t now);

/* ---- fallback.c takes a consumer off a transport that has failed, and remembers that ---- */
void fallback_receive(producer_machine *self, peer *from, const message *received);
/* It has committed. */
void fallback_remember(producer_machine *self, const peer *member);
/* After each update. */
void fallback_end_pauses(producer_machine *self);
/* Whether a transport has failed for it in this update, or is passed over for an earlier failure.
 */
bool fallback_affects(const producer_machine *self, const peer *member);
/* Fails if the transport has lately failed for a consumer of this name, unless that insists on it.
 */
WSYNC_MUST_USE wsync_status fallback_check(const producer_machine *self, const peer *asker,
                                           transport_kind kind, wsync_error *refusal);

/* ---- invitation.c lets the caller choose who takes part ---- */
/* When an offer by invitation ends, unless something happens first. */
int64_t invitation_deadline(producer_machine *self, int64_t now);

/* ---- catch_up.c serves those that lack the latest update, and withdraws offers ---- */
void catch_up_note_held(const producer_machine *self, peer *from, const message *received);
void catch_up_withdraw(producer_machine *self, int64_t now);
/* When a catch-up or a withdrawn offer ends, or is next looked at. */
int64_t catch_up_deadline(producer_machine *self, int64_t now);
void catch_up_close(producer_machine *self);

#endif
