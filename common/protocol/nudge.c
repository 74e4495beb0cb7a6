#include "common/protocol/nudge.h"

static size_t count_partners(const nudger *self) {
    return SMALLER(self->joined, (uint64_t)NUDGE_PARTNERS);
}

void nudger_hear(nudger *self, channel_peer from, message_type type) {
    for (size_t i = 0; i < count_partners(self); i++) {
        if (self->partners[i].address == from) {
            self->partners[i].allowance = NUDGE_ALLOWANCE;
            return;
        }
    }
    if (type == MESSAGE_OFFER || type == MESSAGE_ACCEPT) {
        self->partners[self->joined++ % NUDGE_PARTNERS] = (nudge_partner){from, NUDGE_ALLOWANCE};
    }
}

void nudger_send(nudger *self, outbox out, message_type type, int64_t now) {
    if (now - self->sent_at < NUDGE_INTERVAL) {
        return;
    }
    self->sent_at = now;
    for (size_t i = 0; i < count_partners(self); i++) {
        nudge_partner *partner = &self->partners[i];
        if (partner->allowance > 0) {
            partner->allowance--;
            (void)out.send(out.context, partner->address, &(message){.type = type});
        }
    }
}
