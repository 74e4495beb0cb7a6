/* An update that several ranks send together. They meet; rank 0 gathers the consumers, and tells
 * the others who will ask them for pieces; all send; and all learn the outcome from rank 0, with
 * which a consumer commits last. A producer that is alone needs only the meeting, and only for
 * shards. None of these is called with the event loop's lock held. */
#ifndef PRODUCER_RANKS_RANK_UPDATE_H
#define PRODUCER_RANKS_RANK_UPDATE_H

#include "producer/producer.h"

/* `status` says whether this rank has `listed` to send; if not, the cause is in the update's
 * `failure`, and so is the result's. On success the update has its shard map, if it needs one. */
WSYNC_MUST_USE wsync_status rank_update_exchange(wsync_producer *self, const source *listed,
                                                 wsync_status status);

/* After the meeting: every rank has found the same reason to fail, so none waits for another. */
void rank_update_end_together(wsync_producer *self);

/* Rank 0 calls this after gathering, and the others before. Theirs fills in the offer and the
 * machine's consumer list. */
WSYNC_MUST_USE wsync_status rank_update_share_consumer_list(wsync_producer *self, message *offer,
                                                            wsync_error *error);

/* After this rank's consumers have their outcomes: adds up what all ranks sent, and makes another
 * rank's failure this one's. */
void rank_update_agree(wsync_producer *self);
/* After that and rank 0's report: gives the others the report and the result. */
void rank_update_share_report(wsync_producer *self);

/* Refuses a way of publishing that only a lone producer of whole tensors has. */
WSYNC_MUST_USE wsync_status rank_update_check_alone(const wsync_producer *self, const char *way,
                                                    wsync_error *error);

void rank_update_destroy(rank_update *self);

#endif
