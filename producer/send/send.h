/* Sends updates to the consumers of one endpoint, on the thread that calls it, one thread at a
 * time.
 *
 * Every publish is send_begin, send_list, send_views until the tensors are all there, send_finish
 * and send_close. A list with data, or with a file, needs one send_views, and an iterator one for
 * each tensor. The event loop's lock is not held. */
#ifndef PRODUCER_SEND_SEND_H
#define PRODUCER_SEND_SEND_H

#include "producer/machine/changes.h"
#include "producer/ranks/rank_group.h"
#include "producer/relayed/relayed.h"
#include "producer/send/route_table.h"
#include "producer/send/terms.h"

typedef struct send_state send_state;

/* Listens, and starts the event loop. The arguments must outlive it, and `revisions` is under the
 * loop's lock. Unless it is NULL, *self must be destroyed after a failure too. */
WSYNC_MUST_USE wsync_status send_create(send_state **self, resources *own, const dtype_rules *rules,
                                        changes *revisions, wsync_error *error);
/* Waits briefly for consumers to unmap, stops the event loop, and says goodbye. */
void send_shut_down(send_state *self);
/* Closes the event loop too. */
void send_destroy(send_state *self);
/* Frees the rings and all working memory, once no consumer maps them. */
WSYNC_MUST_USE wsync_status send_release(send_state *self, wsync_error *error);

/* For use with the event loop's lock held, on any thread. */
producer_machine *send_machine(send_state *self);
relayed *send_relayed(send_state *self);
/* For use between updates. */
route_table *send_routes(send_state *self);
rank_group *send_rank_group(send_state *self);
/* Any thread: whether some consumer lacks the latest update, and can be offered it now. */
bool send_has_consumer_behind(send_state *self);

/* Between updates. See rank_exchange_meet. */
WSYNC_MUST_USE wsync_status send_meet_ranks(send_state *self, wsync_error *error);

void send_begin(send_state *self, const send_terms *terms);
/* Says what the tensors will be: `list`, or with NULL whatever is added. If `failure` is one, this
 * rank cannot publish, and all fail with it. Gives the update's status, as the next call does. */
wsync_status send_list(send_state *self, tensor_list *list, const wsync_error *failure,
                       wsync_error *error);
/* Gives the packers the next tensors: all of the list if it has data or a file, and otherwise
 * `view`. They are packed at once, but for a list with data, which send_finish packs. After a
 * failure the update is over, and further calls fail at once. */
wsync_status send_views(send_state *self, const wsync_view *view, wsync_stream stream,
                        wsync_error *error);
/* Both end the update, unless it is over. The first returns once every consumer has its outcome. */
void send_finish(send_state *self);
void send_abort(send_state *self, const char *reason);
/* Hands over the result. `report` is optional. */
wsync_status send_close(send_state *self, wsync_report **report, wsync_error *error);

/* All after send_begin, for a list with data or a file, in as many rounds as the quorum needs. */
wsync_status send_whole_list(send_state *self, tensor_list *list, const wsync_error *failure,
                             wsync_report **report, wsync_error *error);

/* With the lock held: all ranks' tensors while consumers are being invited to an update that has a
 * list, and otherwise NULL. */
const manifest *send_offered_tensors(const send_state *self);

bool send_is_open(const send_state *self);
bool send_is_adding(const send_state *self);
/* Whether the last publish got as far as an offer. */
bool send_was_offered(const send_state *self);

#endif
