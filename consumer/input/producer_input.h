/* The input that reads from the producer, over a connection to each rank that has something wanted.
 */
#ifndef CONSUMER_INPUT_PRODUCER_INPUT_H
#define CONSUMER_INPUT_PRODUCER_INPUT_H

#include "consumer/input/input.h"
#include "consumer/input/listener.h"

/* Starts the event loop of `own`, which must outlive the input. Sets *self on failure too. */
WSYNC_MUST_USE wsync_status producer_input_open(input **self, resources *own, wsync_error *error);
/* Stops the event loop, unmaps everything, and says goodbye to the producer. Takes NULL. */
void producer_input_close(input *self);

/* With the event loop's lock held. The listener's context must last until the close. */
void producer_input_listen(input *self, input_listener listener);

/* Between updates: frees the memory that is the consumer's own. */
void producer_input_free_memory(input *self);
/* Any thread. See consumer_lend. */
void producer_input_lend(input *self, bool is_lent);
/* See offered_tensors_number_arrived. */
uint64_t producer_input_number_arrived(input *self, bool have_all_arrived);

#endif
