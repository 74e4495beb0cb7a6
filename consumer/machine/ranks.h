/* The rule that ties together a consumer's machines, one for each producer rank that it reads: an
 * update that fails with one rank fails with all. Like the machines, it is pure. */
#ifndef CONSUMER_MACHINE_RANKS_H
#define CONSUMER_MACHINE_RANKS_H

#include "consumer/machine/machine.h"

/* Takes the offer of a rank above 0, if it is part of the update that rank 0's machine has
 * accepted. */
bool consumer_ranks_take(const consumer_machine *rank0, consumer_machine *other);

/* Call it for each rank above 0 after every event of any of the machines. */
void consumer_ranks_review(consumer_machine *rank0, consumer_machine *other);

#endif
