/* The first part of a round: the offer, and the routes that consumers ask for before they accept.
 */
#ifndef PRODUCER_SEND_OFFER_H
#define PRODUCER_SEND_OFFER_H

#include "producer/ranks/rank_update.h"
#include "producer/send/broadcast_choice.h"
#include "producer/send/route_table.h"
#include "producer/send/terms.h"

typedef struct offering {
    resources *own;
    producer_machine *machine;
    route_table *routes;
    rank_update *ranks;
    broadcast_choice broadcast;

    /* In the present publish. Its owner zeroes them. */
    bool is_made; /* in any round */
    int64_t waiting;
    int64_t planning;
    gpu_uuid gpu; /* that the offer names */
} offering;

/* Without the event loop's lock. Returns once all ranks know who takes part, which may be nobody.
 * `base` is that of a partial update. */
WSYNC_MUST_USE wsync_status offering_make(offering *self, const tensor_list *list,
                                          const send_terms *terms, uint64_t base,
                                          wsync_error *error);

#endif
