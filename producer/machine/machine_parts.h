/* What the machine's files call in each other. Drivers do not include this. */
#ifndef PRODUCER_MACHINE_MACHINE_PARTS_H
#define PRODUCER_MACHINE_MACHINE_PARTS_H

#include "producer/machine/machine.h"

/* How long a consumer that is not busy gets to answer, however short `accept_grace` is. */
#define SHORTEST_ANSWER (250 * MILLISECOND)

#define FOR_OWN_PEERS(next, self)                                                                  \
    for (peer * (next) = (self)->peers; (next) < (self)->peers + (self)->peer_count; (next)++)
/* Walks the replica of a consumer, itself included. */
#define FOR_SIBLINGS(sibling, self, of)                                                            \
    for (peer * (sibling) = NULL; ((sibling) = replica_next(self, of, sibling)) != NULL;)

/* ---- machine.c keeps the list of consumers, and status.c describes it ---- */
void peer_send(producer_machine *self, peer *to, message sent);
void producer_machine_status(producer_machine *self, channel_peer asker, int64_t now);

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
