/* The endpoints that a producer's ranks derive from the one that the user gave. */
#ifndef PRODUCER_RANKS_ENDPOINTS_H
#define PRODUCER_RANKS_ENDPOINTS_H

#include "common/transport/resources.h"

/* Opens this rank's listener for consumers: for rank 0, on the endpoint itself. If rank 0's name or
 * the way to it does not exist yet, another rank starts listening in rank_endpoint_advertised. */
WSYNC_MUST_USE wsync_status rank_endpoint_listen(const settings *values, channel **listener,
                                                 wsync_error *error);

/* Where rank 0's group listens; for tcp, with port 0. */
WSYNC_MUST_USE wsync_status rank_endpoint_collective(const settings *values,
                                                     char endpoint[SETTINGS_TEXT_BYTES],
                                                     wsync_error *error);
/* The same for another rank, which has been told rank 0's `location`. */
WSYNC_MUST_USE wsync_status rank_endpoint_joining(const settings *values, span location,
                                                  char endpoint[SETTINGS_TEXT_BYTES],
                                                  wsync_error *error);
/* Where consumers reach this rank, once it has reached rank 0. Without the event loop's lock. */
WSYNC_MUST_USE wsync_status rank_endpoint_advertised(resources *self,
                                                     char endpoint[SETTINGS_TEXT_BYTES],
                                                     wsync_error *error);

#endif
