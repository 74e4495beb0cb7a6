/* Publishing tensors that are not in memory, such as those of a checkpoint on disk. */
#ifndef PRODUCER_TENSOR_FILE_H
#define PRODUCER_TENSOR_FILE_H

#include "producer/send/terms.h"

/* Like wsync_producer_publish_views, for views with no data, read a few MiB at a time. With
 * `device = auto`, the ring is on a GPU if there is one. For a catch-up, the other arguments must
 * be as they were for the latest update. */
WSYNC_MUST_USE wsync_status producer_publish_file(wsync_producer *producer, const wsync_view *views,
                                                  size_t count, const tensor_file *file,
                                                  const wsync_publish_options *options,
                                                  offer_policy policy, wsync_report **report,
                                                  wsync_error *error);

/* Whether some consumer lacks the latest update, and can be offered it now. */
bool producer_has_consumer_behind(wsync_producer *producer);

#endif
