#include "relay/uplink.h"

#include "consumer/input/producer_input.h"
#include "producer/forwarding.h"
#include "producer/ranks/report_codec.h"
#include "producer/relayed/relayed_rows.h"

/* How often the consumers are looked at: a driver waits for their steps during an update. */
#define BUSY_INTERVAL (4 * MILLISECOND)
#define IDLE_INTERVAL (50 * MILLISECOND)

static void forget_invitations(invitations *self) {
    self->optional.size = self->awaited.size = self->dropped.size = 0;
}

/* Update numbers mean nothing to another producer, and a new session knows no rows. */
static void follow_session(uplink *self) {
    const consumer_machine *machine = self->upstream->machine;
    if (self->epoch != machine->epoch || self->session != machine->session) {
        self->epoch = machine->epoch;
        self->session = machine->session;
        self->offered = self->handled = self->invited.update = 0;
        self->is_open = self->has_sent = false;
    }
    bool has_offer = machine->pending.update != 0;
    if (atomic_exchange(&self->has_offer, has_offer) != has_offer) {
        producer_wake(self->downstream);
    }
}

/* ---- From the producer ---- */

static size_t count_of_ids(const blob *ids) {
    return ids->size / sizeof(uint64_t);
}

/* If memory runs out, the consumers are not in the report, which shows that they lack the update.
 */
static void invite(uplink *self, const blob *ids, bool awaited) {
    (void)!wsync_producer_invite(self->downstream, (const void *)ids->data, count_of_ids(ids),
                                 awaited, NULL);
}

static void drop(uplink *self, const blob *ids, const char *reason) {
    (void)!wsync_producer_drop(self->downstream, (const void *)ids->data, count_of_ids(ids), reason,
                               NULL);
}

static void pass_on_invitations(uplink *self) {
    invitations *invited = &self->invited;
    if (self->is_open && invited->update == self->handled) {
        invite(self, &invited->awaited, true);
        invite(self, &invited->optional, false);
        drop(self, &invited->dropped, invited->why_dropped.message);
        forget_invitations(invited);
    }
}

static bool keep_ids(blob *into, span ids) {
    return ids.size > 0 && ids.size % sizeof(uint64_t) == 0 &&
           blob_append(into, ids.data, ids.size);
}

static void receive_invite(uplink *self, const message *received) {
    invitations *invited = &self->invited;
    if (invited->update != received->update) {
        forget_invitations(invited);
    }
    invited->update = received->update;
    invited->accept_timeout = SMALLER(LARGER(received->timeout, 0), LONGEST_DURATION);
    (void)keep_ids(received->awaited ? &invited->awaited : &invited->optional, received->ids);
    pass_on_invitations(self);
}

/* A poll ends at once, but an invitation that is still to be passed on must be undone then. */
static void receive_drop(uplink *self, const message *received) {
    invitations *invited = &self->invited;
    wsync_error cause = WSYNC_ERROR_INIT;
    (void)message_failure(received, &cause);
    blob ids = {0};
    if (keep_ids(&ids, received->ids)) {
        drop(self, &ids, cause.message);
    }
    blob_destroy(&ids);
    const consumer_machine *machine = self->upstream->machine;
    bool is_ahead =
        !self->is_open && invited->update == received->update &&
        (machine->pending.update != 0 || machine->phase != CONSUMER_IDLE || self->handled != 0);
    if (is_ahead && keep_ids(&invited->dropped, received->ids)) {
        invited->why_dropped = cause;
    }
}

static bool on_message(void *context, const message *received) {
    uplink *self = context;
    follow_session(self);
    if (self->epoch == 0 || received->epoch != self->epoch) {
        return false;
    }
    if (received->type == MESSAGE_OFFER) {
        self->offered = received->update;
    } else if (received->type == MESSAGE_INVITE) {
        receive_invite(self, received);
    } else if (received->type == MESSAGE_DROP) {
        receive_drop(self, received);
    }
    return received->type == MESSAGE_INVITE || received->type == MESSAGE_DROP;
}

/* ---- To the producer ---- */

static uint64_t last_ended(const uplink *self) {
    const consumer_machine *machine = self->upstream->machine;
    uint64_t oldest_open = self->handled != 0                ? self->handled
                           : machine->phase != CONSUMER_IDLE ? machine->taken.update
                                                             : machine->pending.update;
    return oldest_open != 0 ? oldest_open - 1 : self->offered;
}

/* False if there is nothing to send. */
static bool survey_consumers(uplink *self) {
    wsync_survey *survey = NULL;
    if (wsync_producer_survey(self->downstream, &survey, NULL) != WSYNC_OK) {
        return false;
    }
    for (size_t i = 0; i < survey->consumer_count; i++) {
        if (survey->consumers[i]->id == self->upstream->machine->id) {
            atomic_store(&self->is_in_circle, true);
        }
    }
    wsync_status status = relayed_rows_encode(survey, &self->fresh_rows, NULL);
    wsync_survey_destroy(survey);
    return status == WSYNC_OK && !atomic_load(&self->is_in_circle);
}

static uint64_t update_of_steps(const uplink *self) {
    return self->is_open ? self->handled : 0;
}

static bool has_moved_on(const uplink *self) {
    return !self->has_sent || self->sent_about != update_of_steps(self) ||
           self->sent_ended != last_ended(self);
}

static void send_rows(uplink *self, span report) {
    if (!survey_consumers(self) ||
        (report.size == 0 && !has_moved_on(self) &&
         span_equals(blob_span(&self->rows), blob_span(&self->fresh_rows)))) {
        return;
    }
    blob earlier = self->rows;
    self->rows = self->fresh_rows;
    self->fresh_rows = earlier;
    self->has_sent = true;
    self->sent_about = update_of_steps(self);
    self->sent_ended = last_ended(self);
    consumer_machine_send(self->upstream->machine, (message){.type = MESSAGE_RELAYED,
                                                             .update = self->sent_about,
                                                             .ended = self->sent_ended,
                                                             .entries = blob_span(&self->rows),
                                                             .report = report});
}

static int64_t on_tick(void *context, int64_t now) {
    uplink *self = context;
    consumer_machine *machine = self->upstream->machine;
    follow_session(self);
    consumer_machine_show_engine(machine, machine->state, machine->version, false);
    int64_t interval = self->is_open ? BUSY_INTERVAL : IDLE_INTERVAL;
    if (self->epoch == 0) {
        return now + interval;
    }
    if (now - self->surveyed_at >= interval || has_moved_on(self)) {
        self->surveyed_at = now;
        send_rows(self, (span){0});
    }
    /* The machine is idle once it has its grant, but the producer waits for the invited. */
    if (self->handled != 0 && machine->phase == CONSUMER_IDLE &&
        now - self->pinged_at >= machine->ping_interval) {
        self->pinged_at = now;
        consumer_machine_send(
            machine, (message){.type = MESSAGE_PING, .update = self->handled, .working = true});
    }
    return self->surveyed_at + interval;
}

/* ---- For the relay's thread ---- */

void uplink_start(uplink *self, input *upstream, wsync_producer *downstream) {
    self->upstream = upstream;
    self->downstream = downstream;
    INPUT_LOCKED(upstream,
                 producer_input_listen(upstream, (input_listener){on_message, on_tick, self}));
}

void uplink_destroy(uplink *self) {
    blob_destroy(&self->invited.optional);
    blob_destroy(&self->invited.awaited);
    blob_destroy(&self->invited.dropped);
    blob_destroy(&self->rows);
    blob_destroy(&self->fresh_rows);
}

bool uplink_begin(uplink *self, int64_t *accept_timeout) {
    event_loop *loop = &self->upstream->resources->event_loop;
    const offer *taken = &self->upstream->offer;
    event_loop_lock(loop);
    follow_session(self);
    bool is_by_invitation = taken->epoch == self->epoch && taken->update == self->invited.update;
    self->handled = is_by_invitation ? taken->update : 0;
    *accept_timeout = self->invited.accept_timeout;
    event_loop_unlock(loop);
    return is_by_invitation;
}

void uplink_open(uplink *self) {
    event_loop *loop = &self->upstream->resources->event_loop;
    event_loop_lock(loop);
    follow_session(self);
    self->is_open = self->handled != 0;
    pass_on_invitations(self);
    event_loop_unlock(loop);
}

void uplink_end(uplink *self, const wsync_report *report, bool owes_confirmation,
                const wsync_error *failure) {
    event_loop *loop = &self->upstream->resources->event_loop;
    consumer_machine *machine = self->upstream->machine;
    blob encoded = {0};
    if (report != NULL &&
        report_encode(report, &(wsync_error)WSYNC_ERROR_INIT, &encoded, NULL) != WSYNC_OK) {
        encoded.size = 0;
    }
    event_loop_lock(loop);
    follow_session(self);
    if (self->is_open) {
        send_rows(self, blob_span(&encoded));
    }
    if (self->handled != 0 && owes_confirmation) {
        consumer_machine_confirm(machine, failure);
    }
    self->handled = 0;
    self->is_open = false;
    event_loop_unlock(loop);
    blob_destroy(&encoded);
}
