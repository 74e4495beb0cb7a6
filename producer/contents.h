/* What must hold of an update's tensors as a whole, whichever way they came in. */
#ifndef PRODUCER_CONTENTS_H
#define PRODUCER_CONTENTS_H

#include "producer/producer.h"

/* Once all the names are known, and without the event loop's lock. A full update must have some
 * bytes, and a tensor for each pattern of the settings. A partial one gets its base. */
WSYNC_MUST_USE wsync_status contents_check(wsync_producer *self, wsync_error *error);

/* Fails if a full update has these tensors. */
WSYNC_MUST_USE wsync_status contents_check_full(const narrowing *rule, const manifest *tensors,
                                                wsync_error *error);

#endif
