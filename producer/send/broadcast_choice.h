/* Whether consumers on other hosts that want the whole model are better served by one broadcast, or
 * by each reading its own copy. Reads cost the link's time once for each consumer, and a broadcast
 * costs a new communicator whenever the consumers change. */
#ifndef PRODUCER_SEND_BROADCAST_CHOICE_H
#define PRODUCER_SEND_BROADCAST_CHOICE_H

#include <stdbool.h>
#include <stdint.h>

/* Starts zeroed. */
typedef struct broadcast_choice {
    uint64_t members;
    uint8_t changes; /* a bit for each recent offer that had other members than the one before */
    bool is_unsteady;
} broadcast_choice;

/* For each offer to `consumers`, of `bytes` each. `members` differs whenever they do. */
bool broadcast_choice_next(broadcast_choice *self, uint64_t consumers, uint64_t members,
                           uint64_t bytes);

#endif
