/* When a transport fails during an update, the chunks that a consumer lacks are still in the ring,
 * since it has not acked them. So it gets those same chunks another way, and nothing is read twice.
 * Either side may notice first, but only the consumer knows which chunks it has. */
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/transport/transport.h"
#include "producer/machine/machine.h"

/* A name may hold a process id, so consumers that restart would add to the list for ever. */
#define MOST_REMEMBERED 4096
/* A failure may pass, but a try that fails can cost `timeout`. So a transport is left out for this
 * many publications, and for this many times longer after each further failure in a row. */
#define PAUSE_FACTOR 4

static bool can_fall_back(const producer_machine *self, const peer *member, wsync_status failure) {
    return member->phase == PEER_READING && self->values->transport == TRANSPORT_AUTO &&
           !member->trust.names_transport && transport_can_fall_back(member->transport, failure);
}

void producer_machine_lose(producer_machine *self, uint64_t consumer, const wsync_error *cause) {
    FOR_OWN_PEERS(known, self) {
        if (known->id != consumer) {
            continue;
        }
        if (!can_fall_back(self, known, cause->status)) {
            peer_drop(self, known, cause->status, "%s", cause->message);
        } else if (!known->fallback.has_begun) {
            known->fallback.has_begun = true;
            peer_send_in_update(self, known,
                                (message){.type = MESSAGE_FALLBACK,
                                          .status = cause->status,
                                          .reason = span_of_text(cause->message)});
        }
    }
}

void fallback_receive(producer_machine *self, peer *from, const message *received) {
    if (!can_fall_back(self, from, WSYNC_ERR_TRANSPORT) || from->fallback.is_asked ||
        received->index < from->acked || received->index > self->packers[from->packer].announced) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it spoke out of turn");
        return;
    }
    peer_fallback *own = &from->fallback;
    *own = (peer_fallback){.has_begun = true, .is_asked = true, .first = received->index};
    (void)message_failure(received, &own->cause);
    const char *failed = transport_name(from->transport);
    error_write(&from->passed_over, WSYNC_OK, "%s: it failed during this update: %.384s%s%s",
                failed, own->cause.message, from->passed_over.message[0] != '\0' ? "; " : "",
                from->passed_over.message);
    log_write(WSYNC_LOG_WARNING,
              "%s has failed for consumer %s, which gets the rest of this update over %s: %s",
              failed, from->name, transport_name(TRANSPORT_FALLBACK), own->cause.message);
}

static failed_transport *find_failure(const producer_machine *self, const peer *member,
                                      transport_kind kind) {
    for (size_t i = 0; i < self->failed_count; i++) {
        if (self->failed[i].kind == kind && strcmp(self->failed[i].consumer, member->name) == 0) {
            return &self->failed[i];
        }
    }
    return NULL;
}

static void forget_failure(producer_machine *self, failed_transport *known) {
    size_t later = --self->failed_count - (size_t)(known - self->failed);
    memmove(known, known + 1, later * sizeof(*known));
}

static void add_failure(producer_machine *self, const peer *member, uint64_t pause) {
    if (self->failed_count == MOST_REMEMBERED) {
        forget_failure(self, self->failed);
    }
    /* With no memory for it, the next update falls back too. */
    if (array_reserve(&self->failed, &self->failed_capacity, self->failed_count + 1,
                      sizeof(*self->failed))) {
        failed_transport *added = &self->failed[self->failed_count++];
        *added = (failed_transport){
            .kind = member->transport, .pause = pause, .retry_at = self->publications + pause};
        memcpy(added->consumer, member->name, sizeof(added->consumer));
        const char *reason = member->fallback.cause.message;
        text_printable(added->reason, sizeof(added->reason), reason, strlen(reason));
    }
}

/* Only a commit shows that the transport was at fault, and not a peer that was stopped or dying. */
void fallback_remember(producer_machine *self, const peer *member) {
    failed_transport *known = find_failure(self, member, member->transport);
    if (known != NULL && known->retry_at != 0) {
        return; /* another consumer of this name has just met the same failure */
    }
    uint64_t last_pause = known != NULL ? known->pause : 1;
    if (known != NULL) {
        forget_failure(self, known);
    }
    if (member->fallback.is_asked) {
        add_failure(self, member, last_pause * PAUSE_FACTOR);
    }
}

void fallback_end_pauses(producer_machine *self) {
    for (size_t i = 0; i < self->failed_count; i++) {
        failed_transport *known = &self->failed[i];
        if (known->retry_at != 0 && known->retry_at <= self->publications) {
            known->retry_at = 0;
            self->ended_pauses++;
        }
    }
}

wsync_status fallback_check(const producer_machine *self, const peer *asker, transport_kind kind,
                            wsync_error *refusal) {
    const failed_transport *known = find_failure(self, asker, kind);
    return known == NULL || known->retry_at == 0 || asker->trust.names_transport
               ? WSYNC_OK
               : error_set(refusal, WSYNC_ERR_TRANSPORT, "it failed in an earlier update: %s",
                           known->reason);
}

bool fallback_affects(const producer_machine *self, const peer *member) {
    bool is_affected = member->fallback.is_asked;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        is_affected |= fallback_check(self, member, kind, NULL) != WSYNC_OK;
    }
    return is_affected;
}
