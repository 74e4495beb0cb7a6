/* The consumers behind a producer's relays, as each relay last described them. They are in the
 * producer's survey, and can be invited and dropped like its own. Only rank 0 knows any.
 *
 * The event loop's lock is held in every call. */
#ifndef PRODUCER_RELAYED_RELAYED_H
#define PRODUCER_RELAYED_RELAYED_H

#include "producer/machine/machine.h"

/* Starts zeroed, but for its machine. */
typedef struct relayed {
    producer_machine *machine;
    struct known_relay *relays;
    size_t count;
    size_t capacity;
    int64_t reviewed_at;
} relayed;

void relayed_destroy(relayed *self);

void relayed_receive(relayed *self, channel_peer from, const message *received);
void relayed_tick(relayed *self, int64_t now);

/* How many consumers there are behind all relays. */
size_t relayed_count(const relayed *self);
/* Calls `add` for each consumer behind `through`, if that is a relay. */
void relayed_survey(const relayed *self, const peer *through,
                    void (*add)(void *context, wsync_consumer_status status), void *context);

/* As producer_machine_describe, and then a row for each consumer behind a relay. */
WSYNC_MUST_USE wsync_status relayed_describe(const relayed *self, int64_t now, blob *encoded,
                                             wsync_error *error);
/* Sends that to `weightsync status`. */
void relayed_answer_status(const relayed *self, channel_peer asker, int64_t now);

/* As producer_machine_invite. It also invites each relay that has any of these consumers. */
WSYNC_MUST_USE wsync_status relayed_invite(relayed *self, const uint64_t *ids, size_t count,
                                           bool awaited, int64_t now, wsync_error *error);
/* Has the relays drop those of the consumers that are theirs. */
void relayed_drop(relayed *self, const uint64_t *ids, size_t count, const char *reason);

/* Before the update is closed: adds the consumers that were invited through a relay. *report may be
 * NULL. If memory runs out it stays as it is, and `failure` becomes one. */
void relayed_extend_report(const relayed *self, wsync_report **report, wsync_error *failure);

#endif
