#include "producer/relayed/relayed.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "producer/ranks/report_codec.h"
#include "producer/relayed/relayed_rows.h"

#define REVIEW_INTERVAL (100 * MILLISECOND)

typedef struct known_relay {
    uint64_t number; /* of its peer */
    relayed_rows behind;
    uint64_t about;       /* the update that the rows' steps are part of, or 0 */
    uint64_t ended;       /* the last update that is over behind it */
    wsync_report *report; /* its own, or NULL, */
    uint64_t reported;    /* of this update */
} known_relay;

#define FOR_RELAYS(next, self)                                                                     \
    for (known_relay * (next) = (self)->relays; (next) < (self)->relays + (self)->count; (next)++)
#define FOR_ROWS(next, relay)                                                                      \
    for (relayed_row * (next) = (relay)->behind.rows;                                              \
         (next) < (relay)->behind.rows + (relay)->behind.count; (next)++)

static void destroy_relay(known_relay *self) {
    free(self->behind.rows);
    wsync_report_destroy(self->report);
}

void relayed_destroy(relayed *self) {
    FOR_RELAYS(next, self) {
        destroy_relay(next);
    }
    free(self->relays);
}

static known_relay *relay_of(const relayed *self, const peer *known) {
    FOR_RELAYS(next, self) {
        if (next->number == known->number) {
            return next;
        }
    }
    return NULL;
}

/* NULL once the machine has forgotten it. */
static const peer *peer_of(const relayed *self, const known_relay *relay) {
    FOR_PEERS(next, self->machine) {
        if (next->number == relay->number) {
            return next;
        }
    }
    return NULL;
}

/* 0 between updates. */
static uint64_t open_update(const relayed *self) {
    return self->machine->phase != PRODUCER_IDLE ? self->machine->offer.update : 0;
}

static bool is_invited(const relayed *self, const relayed_row *row) {
    return row->invited_to != 0 && row->invited_to == open_update(self);
}

static bool has_failed(const peer *known) {
    return known->phase == PEER_FAILED || known->phase == PEER_BUSY;
}

/* NULL unless the relay has reported on the open update. */
static const wsync_report *report_of(const relayed *self, const known_relay *relay) {
    return relay->reported == open_update(self) ? relay->report : NULL;
}

static void explain_failure(const peer *relay, wsync_error *failure) {
    error_write(failure, WSYNC_ERR_PEER, "its relay %s failed: %s", relay->name,
                relay->failure.message);
}

/* ---- What relays say ---- */

static wsync_status take_message(relayed *self, const peer *from, const message *received,
                                 wsync_error *error) {
    known_relay *relay = relay_of(self, from);
    if (relay == NULL) {
        if (!array_reserve(&self->relays, &self->capacity, self->count + 1, sizeof(*relay))) {
            return error_no_memory(error);
        }
        relay = &self->relays[self->count++];
        *relay = (known_relay){.number = from->number};
    }
    TRY(relayed_rows_decode(&relay->behind, received->entries, error));
    FOR_ROWS(row, relay) {
        if (row->said.state == WSYNC_READY) {
            row->served = producer_machine_find_version(self->machine, row->said.version);
        }
    }
    relay->about = received->update;
    relay->ended = received->ended;
    if (received->report.size == 0) {
        return WSYNC_OK;
    }
    wsync_report_destroy(relay->report);
    relay->report = NULL;
    relay->reported = received->update;
    return report_decode(received->report, &relay->report, &(wsync_error)WSYNC_ERROR_INIT, error);
}

void relayed_receive(relayed *self, channel_peer from, const message *received) {
    FOR_PEERS(known, self->machine) {
        wsync_error error = WSYNC_ERROR_INIT;
        if (known->address == from && !known->gone && received->epoch == self->machine->epoch &&
            take_message(self, known, received, &error) != WSYNC_OK) {
            log_write(WSYNC_LOG_WARNING, "cannot read the consumers of relay %s: %s", known->name,
                      error.message);
        }
    }
}

/* ---- What they are told ---- */

/* The machine's next ping finds out if the relay has gone. */
static void tell(const relayed *self, const peer *relay, message sent) {
    const producer_machine *machine = self->machine;
    sent.epoch = machine->epoch;
    sent.update = open_update(self);
    if (!relay->gone) {
        (void)machine->out.send(machine->out.context, relay->address, &sent);
    }
}

static bool is_among(uint64_t consumer, const uint64_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (ids[i] == consumer) {
            return true;
        }
    }
    return false;
}

/* A relay passes over the ids that are not its own, so each gets them all. */
static span span_of_ids(const uint64_t *ids, size_t count) {
    return (span){(const char *)ids, count * sizeof(*ids)};
}

/* Gives whether the relay itself needs the update. */
static bool invite_behind(relayed *self, known_relay *relay, const peer *known, const uint64_t *ids,
                          size_t count) {
    bool is_needed = is_among(known->id, ids, count);
    FOR_ROWS(row, relay) {
        if (is_among(row->said.id, ids, count)) {
            row->invited_to = open_update(self);
            is_needed = true;
        }
    }
    return is_needed;
}

wsync_status relayed_invite(relayed *self, const uint64_t *ids, size_t count, bool awaited,
                            int64_t now, wsync_error *error) {
    producer_machine *machine = self->machine;
    if (!machine->rules.by_invitation || machine->phase != PRODUCER_OFFERING || count == 0) {
        return WSYNC_OK;
    }
    uint64_t *invited = malloc((count + self->count) * sizeof(*ids));
    if (invited == NULL) {
        return error_no_memory(error);
    }
    memcpy(invited, ids, count * sizeof(*ids));
    size_t invited_count = count;
    FOR_RELAYS(relay, self) {
        const peer *known = peer_of(self, relay);
        if (known != NULL && !known->left && invite_behind(self, relay, known, ids, count)) {
            /* Before the offer, so that the relay knows that it is not for all its consumers. */
            tell(self, known,
                 (message){.type = MESSAGE_INVITE,
                           .ids = span_of_ids(ids, count),
                           .awaited = awaited,
                           .timeout = machine->values->accept_timeout});
            invited[invited_count++] = known->id;
        }
    }
    producer_machine_invite(machine, invited, invited_count, awaited, now);
    free(invited);
    return WSYNC_OK;
}

void relayed_drop(relayed *self, const uint64_t *ids, size_t count, const char *reason) {
    wsync_error printable = WSYNC_ERROR_INIT;
    error_write(&printable, WSYNC_ERR_ABORTED, "%s", reason);
    FOR_RELAYS(relay, self) {
        const peer *known = peer_of(self, relay);
        bool has_any = false;
        FOR_ROWS(row, relay) {
            has_any = has_any || is_among(row->said.id, ids, count);
        }
        if (known != NULL && has_any) {
            tell(self, known,
                 (message){.type = MESSAGE_DROP,
                           .ids = span_of_ids(ids, count),
                           .reason = span_of_text(printable.message)});
        }
    }
}

/* A relay that has refused the update makes no offer, and its consumers may begin to poll for one
 * at any time. A drop ends only a poll that is under way, so it is repeated. */
static void end_polls(relayed *self, const known_relay *relay, const peer *known) {
    wsync_error failure = WSYNC_ERROR_INIT;
    explain_failure(known, &failure);
    FOR_ROWS(row, relay) {
        if (is_invited(self, row)) {
            tell(self, known,
                 (message){.type = MESSAGE_DROP,
                           .ids = span_of_ids(&row->said.id, 1),
                           .reason = span_of_text(failure.message)});
        }
    }
}

void relayed_tick(relayed *self, int64_t now) {
    if (self->count == 0 || now - self->reviewed_at < REVIEW_INTERVAL) {
        return;
    }
    self->reviewed_at = now;
    size_t kept = 0;
    FOR_RELAYS(relay, self) {
        const peer *known = peer_of(self, relay);
        if (known == NULL) {
            destroy_relay(relay);
            continue;
        }
        if (has_failed(known) && !known->silent) {
            end_polls(self, relay, known);
        }
        self->relays[kept++] = *relay;
    }
    self->count = kept;
}

/* ---- Surveys and reports ---- */

size_t relayed_count(const relayed *self) {
    size_t count = 0;
    FOR_RELAYS(relay, self) {
        count += relay->behind.count;
    }
    return count;
}

static bool has_committed(const wsync_report *report, const char *name) {
    for (size_t i = 0; i < report->consumer_count; i++) {
        if (outcome_counts(report->consumers[i]->outcome) &&
            strcmp(report->consumers[i]->name, name) == 0) {
            return true;
        }
    }
    return false;
}

/* What a relay has said lags behind what it was told. So a consumer counts as offered from its
 * invitation on, and as updating until the relay says that an earlier update is over. */
static wsync_consumer_status describe(const relayed *self, const known_relay *relay,
                                      const peer *through, const relayed_row *row,
                                      wsync_error *failure) {
    wsync_consumer_status shown = row->said;
    shown.name = row->name;
    shown.error = row->failure.message;
    shown.connection = LARGER(shown.connection, peer_status(through).connection);
    bool is_about = relay->about != 0 && relay->about == open_update(self);
    bool is_in_other = !is_about && self->machine->rules.by_invitation &&
                       shown.step >= WSYNC_STEP_OFFERED && shown.step <= WSYNC_STEP_READING;
    if (is_in_other || (!is_invited(self, row) && row->invited_to > relay->ended)) {
        shown.state = WSYNC_UPDATING;
        shown.version = 0;
    }
    shown.step = is_about ? shown.step : WSYNC_STEP_NONE;
    const wsync_report *report = report_of(self, relay);
    if (!is_invited(self, row)) {
        return shown;
    }
    if (report != NULL && has_committed(report, row->name)) {
        shown.step = WSYNC_STEP_COMMITTED;
    } else if (has_failed(through)) {
        explain_failure(through, failure);
        shown.error = failure->message;
        shown.step = WSYNC_STEP_FAILED;
    } else if (report != NULL) {
        shown.step = WSYNC_STEP_FAILED;
    } else if (shown.step == WSYNC_STEP_NONE && !is_in_other) {
        shown.step = WSYNC_STEP_OFFERED;
    }
    return shown;
}

void relayed_survey(const relayed *self, const peer *through,
                    void (*add)(void *context, wsync_consumer_status status), void *context) {
    const known_relay *relay = relay_of(self, through);
    for (size_t i = 0; relay != NULL && i < relay->behind.count; i++) {
        wsync_error failure = WSYNC_ERROR_INIT;
        add(context, describe(self, relay, through, &relay->behind.rows[i], &failure));
    }
}

/* Whether a consumer of this name is in touch, directly or through any relay. */
static bool is_connected(const relayed *self, const char *name) {
    FOR_PEERS(known, self->machine) {
        if (known->gone || known->silent) {
            continue;
        }
        if (strcmp(known->name, name) == 0) {
            return true;
        }
        const known_relay *relay = relay_of(self, known);
        for (size_t i = 0; relay != NULL && i < relay->behind.count; i++) {
            const relayed_row *row = &relay->behind.rows[i];
            if (row->said.connection == WSYNC_CONNECTED && strcmp(row->name, name) == 0) {
                return true;
            }
        }
    }
    return false;
}

static wsync_status add_status_rows(const relayed *self, const known_relay *relay,
                                    const peer *through, int64_t now, blob *encoded,
                                    wsync_error *error) {
    FOR_ROWS(row, relay) {
        wsync_error failure = WSYNC_ERROR_INIT;
        wsync_consumer_status shown = describe(self, relay, through, row, &failure);
        /* A relay that has died goes on being known, and its consumers may be back by another. */
        if (shown.connection == WSYNC_CONNECTED || !is_connected(self, row->name)) {
            status_row added = producer_machine_row(self->machine, shown, row->served, now);
            added.relay = span_of_text(through->name);
            added.answered = shown.step >= WSYNC_STEP_READING;
            TRY(codec_encode(&status_row_schema, &added, encoded, error));
        }
    }
    return WSYNC_OK;
}

wsync_status relayed_describe(const relayed *self, int64_t now, blob *encoded, wsync_error *error) {
    TRY(producer_machine_describe(self->machine, now, encoded, error));
    FOR_RELAYS(relay, self) {
        const peer *through = peer_of(self, relay);
        if (through != NULL && !through->left) {
            TRY(add_status_rows(self, relay, through, now, encoded, error));
        }
    }
    return WSYNC_OK;
}

void relayed_answer_status(const relayed *self, channel_peer asker, int64_t now) {
    const producer_machine *machine = self->machine;
    blob encoded = {0};
    if (relayed_describe(self, now, &encoded, NULL) == WSYNC_OK) {
        message answer = {
            .type = MESSAGE_STATUS, .epoch = machine->epoch, .entries = blob_span(&encoded)};
        (void)machine->out.send(machine->out.context, asker, &answer);
    }
    blob_destroy(&encoded);
}

static void copy_rows(wsync_report *into, const wsync_report *from) {
    for (size_t i = 0; i < from->consumer_count; i++) {
        const wsync_consumer_report *row = from->consumers[i];
        wsync_consumer_report shown = *row;
        if (shown.outcome < WSYNC_COMMITTED || shown.outcome > WSYNC_STAGED) {
            shown.outcome = WSYNC_FAILED;
        }
        report_add(into, shown,
                   (report_texts){span_of_text(row->name), span_of_text(row->reason),
                                  span_of_text(row->passed_over), span_of_text(row->why_full),
                                  span_of_text(row->why_loader)});
    }
}

static void add_relays_rows(const relayed *self, const known_relay *relay, wsync_report *into) {
    const wsync_report *own = report_of(self, relay);
    const peer *known = peer_of(self, relay);
    if (known != NULL && own != NULL && (!has_failed(known) || report_counted(own) > 0)) {
        copy_rows(into, own);
        return;
    }
    wsync_error failure = {sizeof(failure), WSYNC_ERR_PEER, "its relay gave no report"};
    if (known != NULL && has_failed(known)) {
        explain_failure(known, &failure);
    }
    FOR_ROWS(row, relay) {
        if (is_invited(self, row)) {
            report_add(into,
                       (wsync_consumer_report){
                           .outcome = WSYNC_FAILED, .status = failure.status, .transport = ""},
                       (report_texts){.name = span_of_text(row->name),
                                      .reason = span_of_text(failure.message)});
        }
    }
}

void relayed_extend_report(const relayed *self, wsync_report **report, wsync_error *failure) {
    if (*report == NULL || self->count == 0 || !self->machine->rules.by_invitation) {
        return;
    }
    size_t most = (*report)->consumer_count + relayed_count(self);
    FOR_RELAYS(relay, self) {
        most += relay->report != NULL ? relay->report->consumer_count : 0;
    }
    wsync_report totals = **report;
    totals.consumer_count = totals.committed = totals.staged = 0;
    wsync_report *made = report_create(&totals, most);
    if (made == NULL) {
        (void)error_no_memory(failure->status == WSYNC_OK ? failure : NULL);
        return;
    }
    copy_rows(made, *report);
    FOR_RELAYS(relay, self) {
        add_relays_rows(self, relay, made);
    }
    wsync_report_destroy(*report);
    *report = made;
}
