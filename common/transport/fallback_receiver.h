/* Takes the place of a receiver that has failed, for the rest of an update. It gets each chunk by
 * TRANSPORT_FALLBACK and copies it into the same ring, so the ring's reader notices nothing. */
#ifndef COMMON_TRANSPORT_FALLBACK_RECEIVER_H
#define COMMON_TRANSPORT_FALLBACK_RECEIVER_H

#include "common/transport/sender_receiver.h"

/* It has no `create`. */
extern const receiver_ops fallback_receiver;

/* Without the lock. `first` is the first chunk that it will be told to expect. */
WSYNC_MUST_USE wsync_status fallback_receiver_create(receiver **self, receiver_owner owner,
                                                     uint64_t first, wsync_error *error);

#endif
