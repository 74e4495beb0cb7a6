/* Answering whoever asks how the consumers stand. */
#include <stdio.h>

#include "common/protocol/status.h"
#include "producer/machine/machine.h"

static const publication *publication_at(const producer_machine *self, uint64_t index) {
    return &self->history[index % COUNT_OF(self->history)];
}

static uint64_t count_forgotten(const producer_machine *self) {
    return self->publications - SMALLER(self->publications, COUNT_OF(self->history));
}

/* Among the first `count` publications. */
static uint64_t find_version(const producer_machine *self, int64_t version, uint64_t count) {
    for (; count > count_forgotten(self); count--) {
        if (publication_at(self, count - 1)->version == version) {
            return count;
        }
    }
    return 0;
}

uint64_t producer_machine_find_version(const producer_machine *self, int64_t version) {
    return find_version(self, version, self->publications);
}

/* The number of the publication that the consumer serves. This goes by the version that it reports,
 * and not by its last commit, which may only have been staged. */
static uint64_t find_served(const producer_machine *self, const peer *asked) {
    if (asked->state == WSYNC_READY) {
        uint64_t found = find_version(self, asked->version, asked->publications);
        return found != 0 ? found : SMALLER(asked->publications, count_forgotten(self));
    }
    /* An engine that serves nothing lacks at least what it has staged. */
    return asked->state == WSYNC_EMPTY
               ? 0
               : asked->publications - (asked->is_staged && asked->publications > 0);
}

static wsync_step step_of(const peer *asked) {
    static const wsync_step steps[] = {
        [PEER_IDLE] = WSYNC_STEP_NONE,       [PEER_OFFERED] = WSYNC_STEP_OFFERED,
        [PEER_READING] = WSYNC_STEP_READING, [PEER_PREPARED] = WSYNC_STEP_READING,
        [PEER_GRANTED] = WSYNC_STEP_READING, [PEER_COMMITTED] = WSYNC_STEP_COMMITTED,
        [PEER_FAILED] = WSYNC_STEP_FAILED,   [PEER_BUSY] = WSYNC_STEP_FAILED};
    return asked->phase == PEER_OFFERED && asked->check.has_passed ? WSYNC_STEP_CHECKED
                                                                   : steps[asked->phase];
}

wsync_consumer_status peer_status(const peer *asked) {
    /* Nothing that a peer makes up may pass for a state in which it can serve. */
    wsync_state said = (wsync_state)SMALLER(asked->state, WSYNC_DIRTY);
    wsync_state state = asked->unanswered_abort != 0 ? WSYNC_UPDATING : said;
    return (wsync_consumer_status){.struct_size = sizeof(wsync_consumer_status),
                                   .id = asked->id,
                                   .name = asked->name,
                                   .connection = asked->gone     ? WSYNC_LOST
                                                 : asked->silent ? WSYNC_SILENT
                                                                 : WSYNC_CONNECTED,
                                   .state = state,
                                   .version = state == WSYNC_READY ? asked->version : 0,
                                   .step = step_of(asked),
                                   .error = asked->failure.message};
}

bool producer_machine_is_replaced(const producer_machine *self, const peer *asked) {
    if (!asked->gone && !asked->silent) {
        return false;
    }
    for (const peer *later = asked + 1; later < self->peers + self->peer_count; later++) {
        /* Two that were heard at the same time merely share a name. */
        if (!later->left && later->joined_at >= asked->heard_at &&
            strcmp(later->name, asked->name) == 0) {
            return true;
        }
    }
    return false;
}

static paused_engine *find_pause(const producer_machine *self, span engine) {
    for (size_t i = 0; i < self->paused_count; i++) {
        if (span_equals(span_of_text(self->paused[i].name), engine)) {
            return &self->paused[i];
        }
    }
    return NULL;
}

bool producer_machine_note_pause(producer_machine *self, const char *engine, bool is_paused,
                                 int64_t now) {
    paused_engine *known = find_pause(self, span_of_text(engine));
    if (known != NULL && !is_paused) {
        *known = self->paused[--self->paused_count];
    } else if (known == NULL && is_paused) {
        if (!array_reserve(&self->paused, &self->paused_capacity, self->paused_count + 1,
                           sizeof(paused_engine))) {
            return false;
        }
        paused_engine *added = &self->paused[self->paused_count++];
        (void)snprintf(added->name, sizeof(added->name), "%s", engine);
        added->since = now;
    }
    return true;
}

status_row producer_machine_row(const producer_machine *self, wsync_consumer_status status,
                                uint64_t served, int64_t now) {
    static const char *const connections[] = {
        [WSYNC_CONNECTED] = "connected", [WSYNC_SILENT] = "silent", [WSYNC_LOST] = "lost"};
    uint64_t lag = self->publications - served;
    uint64_t lacked = self->publications - SMALLER(lag, COUNT_OF(self->history));
    const char *place = strrchr(status.name, '/');
    const paused_engine *pause =
        place ? find_pause(self, (span){status.name, (size_t)(place - status.name)}) : NULL;
    return (status_row){.name = span_of_text(status.name),
                        .id = status.id,
                        .connection = span_of_text(connections[status.connection]),
                        .state = span_of_text(message_state_name(status.state)),
                        .version = status.state == WSYNC_READY ? status.version : 0,
                        .lag = lag,
                        .lag_time = lag > 0 ? now - publication_at(self, lacked)->offered_at : 0,
                        .error = span_of_text(status.error),
                        .paused = pause != NULL,
                        .paused_time = pause != NULL ? now - pause->since : 0};
}

static status_row describe(const producer_machine *self, const peer *asked, int64_t now) {
    status_row row = producer_machine_row(self, peer_status(asked), find_served(self, asked), now);
    /* What it last said, even if an abort is unanswered, since the lag is counted from that. */
    row.state = span_of_text(message_state_name(asked->state));
    row.version = asked->state == WSYNC_READY ? asked->version : 0;
    row.replica = span_of_text(asked->replica);
    row.rank = asked->rank;
    row.transport = span_of_text(asked->last != TRANSPORT_AUTO ? transport_name(asked->last) : "");
    row.answered = self->phase != PRODUCER_IDLE && asked->answered;
    return row;
}

wsync_status producer_machine_describe(const producer_machine *self, int64_t now, blob *encoded,
                                       wsync_error *error) {
    static const char *const activities[] = {[PRODUCER_IDLE] = "idle",
                                             [PRODUCER_OFFERING] = "gathering",
                                             [PRODUCER_SENDING] = "sending"};
    status_head head = {.activity = span_of_text(activities[self->phase]),
                        .versions = self->publications,
                        .version = self->publications > 0
                                       ? publication_at(self, self->publications - 1)->version
                                       : 0,
                        .consumers = self->values->consumers,
                        .totals = totals_describe(&self->totals, now)};
    TRY(codec_encode(&status_head_schema, &head, encoded, error));
    FOR_PEERS(next, self) {
        if (!next->left && !producer_machine_is_replaced(self, next)) {
            status_row row = describe(self, next, now);
            TRY(codec_encode(&status_row_schema, &row, encoded, error));
        }
    }
    return WSYNC_OK;
}
