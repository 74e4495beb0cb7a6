/* For an owner that has more to say to the producer than a consumer does, as a relay has. */
#ifndef CONSUMER_INPUT_LISTENER_H
#define CONSUMER_INPUT_LISTENER_H

#include "common/protocol/message.h"

/* Both are called with the event loop's lock held, on any thread. Zeroed for none. */
typedef struct input_listener {
    /* Sees each message from the producer's rank 0 first. True keeps it from the state machine. */
    bool (*receive)(void *context, const message *received);
    /* After the state machine's. Gives the time at which it must next be called. */
    int64_t (*tick)(void *context, int64_t now);
    void *context;
} input_listener;

#endif
