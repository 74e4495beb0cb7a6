/* An update that several ranks send together. They meet; rank 0 gathers the consumers, and tells
 * the others who will ask them for pieces; all send; and all learn the outcome from rank 0, with
 * which a consumer commits last. A producer that is alone needs only the meeting, and only for
 * shards. None of these is called with the pump's lock held. */
#ifndef PRODUCER_CONCERT_H
#define PRODUCER_CONCERT_H

#include "producer/producer.h"

/* `status` says whether this rank has `listed` to send; if not, the cause is in the update's
 * `failure`, and so is the result's. On success the update has its atlas, if it needs one. */
WSYNC_MUST_USE wsync_status concert_meet(wsync_producer *self, const source *listed,
                                         wsync_status status);

/* After the meeting: every rank has found the same reason to fail, so none waits for another. */
void concert_end_together(wsync_producer *self);

/* Rank 0 calls this after gathering, and the others before. Theirs fills in the offer and the
 * machine's roster. */
WSYNC_MUST_USE wsync_status concert_share_roster(wsync_producer *self, message *offer,
                                                 wsync_error *error);

/* After this rank's consumers have their outcomes: adds up what all ranks sent, and makes another
 * rank's failure this one's. */
void concert_agree(wsync_producer *self);
/* After that and rank 0's report: gives the others the report and the result. */
void concert_share_report(wsync_producer *self);

/* Refuses a way of publishing that only a lone producer of whole tensors has. */
WSYNC_MUST_USE wsync_status concert_check_alone(const wsync_producer *self, const char *way,
                                                wsync_error *error);

void concert_destroy(concert *self);

#endif
