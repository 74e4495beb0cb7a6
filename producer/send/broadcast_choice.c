#include "producer/send/broadcast_choice.h"

enum {
    FEWEST_CONSUMERS = 3,
    UNSTEADY_CHANGES = 4 /* of the last 8 offers */
};

/* What a link of 200 Gbit/s carries in the 2 s that a new communicator is taken to cost. */
#define BYTES_PER_COMMUNICATOR (UINT64_C(50) * 1000 * 1000 * 1000)

bool broadcast_choice_next(broadcast_choice *self, uint64_t consumers, uint64_t members,
                           uint64_t bytes) {
    self->changes = (uint8_t)(self->changes << 1 | (members != self->members));
    self->members = members;
    /* It lasts until they have stopped changing, since going back and forth costs most. */
    self->is_unsteady = self->is_unsteady ? self->changes != 0
                                          : __builtin_popcount(self->changes) >= UNSTEADY_CHANGES;
    return consumers >= FEWEST_CONSUMERS &&
           (!self->is_unsteady || bytes > BYTES_PER_COMMUNICATOR / (consumers - 1));
}
