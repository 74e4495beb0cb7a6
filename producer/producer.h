/* The handle. Only the files of the public calls, which lie beside this one, include it. */
#ifndef PRODUCER_PRODUCER_H
#define PRODUCER_PRODUCER_H

#include "producer/snapshot/snapshots.h"

struct wsync_producer {
    resources resources;
    dtype_rules rules;
    changes changes; /* under the event loop's lock */
    read_check read_check;
    tensor_list registered;
    tensor_list passed; /* the views of the last call that brought its own */
    send_state *send;
    snapshots snapshots;
};

/* Fails in a forked child. */
WSYNC_MUST_USE wsync_status producer_check_process(const wsync_producer *self, wsync_error *error);
/* Fails there too, and while an update is open. */
WSYNC_MUST_USE wsync_status producer_check_idle(const wsync_producer *self, wsync_error *error);

/* Unless this fails, the update must be closed. `report` is optional, and becomes NULL. */
WSYNC_MUST_USE wsync_status producer_begin_send(wsync_producer *self,
                                                const wsync_publish_options *given,
                                                send_terms *terms, wsync_report **report,
                                                wsync_error *error);

/* Makes `list`, which is one of the producer's two, a list of the views, unless it is already. */
WSYNC_MUST_USE wsync_status producer_set_list(wsync_producer *self, tensor_list *list,
                                              const wsync_view *views, size_t count,
                                              bool needs_data, wsync_error *error);

#endif
