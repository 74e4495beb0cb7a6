#include "common/protocol/keep_awake.h"

static size_t count_partners(const keep_awake *self) {
    return SMALLER(self->joined, (uint64_t)KEEP_AWAKE_PEERS);
}

void keep_awake_note_message(keep_awake *self, channel_peer from, message_type type) {
    for (size_t i = 0; i < count_partners(self); i++) {
        if (self->partners[i].address == from) {
            self->partners[i].allowance = KEEP_AWAKE_ALLOWANCE;
            return;
        }
    }
    if (type == MESSAGE_OFFER || type == MESSAGE_ACCEPT) {
        self->partners[self->joined++ % KEEP_AWAKE_PEERS] =
            (keep_awake_peer){from, KEEP_AWAKE_ALLOWANCE};
    }
}

void keep_awake_send(keep_awake *self, outbox out, message_type type, int64_t now) {
    if (now - self->sent_at < KEEP_AWAKE_INTERVAL) {
        return;
    }
    self->sent_at = now;
    for (size_t i = 0; i < count_partners(self); i++) {
        keep_awake_peer *partner = &self->partners[i];
        if (partner->allowance > 0) {
            partner->allowance--;
            (void)out.send(out.context, partner->address, &(message){.type = type});
        }
    }
}
