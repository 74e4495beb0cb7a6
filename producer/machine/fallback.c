/* When a transport fails during an update, the chunks that a consumer lacks are still in the ring,
 * since it has not acked them. So it gets those same chunks another way, and nothing is read twice.
 * Either side may notice first, but only the consumer knows which chunks it has. */
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/transport/transport.h"
#include "producer/machine/machine.h"

/* A name may hold a process id, so consumers that restart would add to the list for ever. */
#define MOST_REMEMBERED 4096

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

/* Only a commit shows that the transport was at fault, and not a peer that was stopped or dying. */
void fallback_remember(producer_machine *self, const peer *member) {
    if (!member->fallback.is_asked) {
        return;
    }
    if (self->failed_count == MOST_REMEMBERED) {
        memmove(self->failed, self->failed + 1, --self->failed_count * sizeof(*self->failed));
    }
    /* With no memory for it, the next update falls back too. */
    if (array_reserve(&self->failed, &self->failed_capacity, self->failed_count + 1,
                      sizeof(*self->failed))) {
        failed_transport *added = &self->failed[self->failed_count++];
        added->kind = member->transport;
        memcpy(added->consumer, member->name, sizeof(added->consumer));
        const char *reason = member->fallback.cause.message;
        text_printable(added->reason, sizeof(added->reason), reason, strlen(reason));
    }
}

wsync_status fallback_check(const producer_machine *self, const peer *asker, transport_kind kind,
                            wsync_error *refusal) {
    for (size_t i = 0; i < self->failed_count && !asker->trust.names_transport; i++) {
        const failed_transport *known = &self->failed[i];
        if (known->kind == kind && strcmp(known->consumer, asker->name) == 0) {
            return error_set(refusal, WSYNC_ERR_TRANSPORT, "it failed in an earlier update: %s",
                             known->reason);
        }
    }
    return WSYNC_OK;
}
