/* Asks the producer which of an update's tensors no rank of a replica uses. */
#ifndef CONSUMER_INPUT_UNUSED_TENSORS_H
#define CONSUMER_INPUT_UNUSED_TENSORS_H

#include "consumer/input/input.h"

/* `indices` are the tensors that this rank does not use. Replaces them with those that none does.
 */
WSYNC_MUST_USE wsync_status unused_tensors_find(input *from, size_t *indices, size_t *count,
                                                wsync_error *error);

#endif
