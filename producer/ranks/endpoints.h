/* The endpoints that a producer's ranks derive from the one that the user gave. */
#ifndef PRODUCER_RANKS_ENDPOINTS_H
#define PRODUCER_RANKS_ENDPOINTS_H

#include "common/transport/resources.h"

/* Where this rank listens for consumers: for rank 0, the setting itself. It does not need rank 0,
 * or its name, to exist yet. */
WSYNC_MUST_USE wsync_status rank_endpoint_own(const settings *values,
                                              char endpoint[SETTINGS_TEXT_BYTES],
                                              wsync_error *error);

/* Where rank 0's group listens; for tcp, with port 0. */
WSYNC_MUST_USE wsync_status rank_endpoint_collective(const settings *values,
                                                     char endpoint[SETTINGS_TEXT_BYTES],
                                                     wsync_error *error);
/* The same for another rank, which has been told rank 0's `location`. */
WSYNC_MUST_USE wsync_status rank_endpoint_joining(const settings *values, span location,
                                                  char endpoint[SETTINGS_TEXT_BYTES],
                                                  wsync_error *error);
/* Where consumers reach this rank, once it has reached rank 0. */
WSYNC_MUST_USE wsync_status rank_endpoint_advertised(const resources *self,
                                                     char endpoint[SETTINGS_TEXT_BYTES],
                                                     wsync_error *error);

#endif
