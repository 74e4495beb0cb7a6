#include "common/protocol/keep_awake.h"

static size_t count_peers(const keep_awake *self) {
    return SMALLER(self->joined, (uint64_t)KEEP_AWAKE_PEERS);
}

void keep_awake_note_message(keep_awake *self, channel_peer from, message_type type) {
    for (size_t i = 0; i < count_peers(self); i++) {
        if (self->peers[i].address == from) {
            self->peers[i].allowance = KEEP_AWAKE_ALLOWANCE;
            return;
        }
    }
    if (type == MESSAGE_OFFER || type == MESSAGE_ACCEPT) {
        self->peers[self->joined++ % KEEP_AWAKE_PEERS] =
            (keep_awake_peer){from, KEEP_AWAKE_ALLOWANCE};
    }
}

void keep_awake_send(keep_awake *self, outbox out, message_type type, int64_t now) {
    if (now - self->sent_at < KEEP_AWAKE_INTERVAL) {
        return;
    }
    self->sent_at = now;
    for (size_t i = 0; i < count_peers(self); i++) {
        keep_awake_peer *peer = &self->peers[i];
        if (peer->allowance > 0) {
            peer->allowance--;
            (void)out.send(out.context, peer->address, &(message){.type = type});
        }
    }
}
