#include "producer/machine/machine.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/transport/transport.h"

/* Beyond this many, consumers that die between updates are not kept for the next report. */
#define MOST_REMEMBERED 64
/* The most sessions of one connection. Each is kept until the update ends, for its report. */
#define MOST_SESSIONS 64
#define MOST_RANKS 65536
/* A stopped consumer's queue must not fill with pings. */
#define SILENT_PING_INTERVAL SECOND

void producer_machine_init(producer_machine *self, const settings *values, uint64_t epoch,
                           outbox out) {
    *self = (producer_machine){.values = values, .out = out, .epoch = epoch};
}

static void destroy_peer(peer *self) {
    blob_destroy(&self->peer_info);
    blob_destroy(&self->wants);
    blob_destroy(&self->sources);
    blob_destroy(&self->check.unused);
}

void producer_machine_destroy(producer_machine *self) {
    for (size_t i = 0; i < self->peer_count; i++) {
        destroy_peer(&self->peers[i]);
    }
    free(self->peers);
    free(self->failed);
    free(self->paused);
    *self = (producer_machine){0};
}

static void lose(producer_machine *self, peer *lost, const char *how) {
    lost->gone = true;
    lost->mapped = 0;
    /* A consumer that refused still counts as having answered. One that had accepted does not, so
     * that the offer waits for a replacement. */
    lost->answered = lost->answered && lost->transport == TRANSPORT_AUTO;
    log_write(lost->left ? WSYNC_LOG_DEBUG : WSYNC_LOG_WARNING, "consumer %s %s", lost->name, how);
    if (lost->phase == PEER_IDLE) {
        error_write(&lost->failure, WSYNC_ERR_PEER, "it %s", how);
    }
    peer_drop(self, lost, WSYNC_ERR_PEER, "it %s", how);
}

void peer_send(producer_machine *self, peer *to, message sent) {
    if (to->gone) {
        return;
    }
    sent.epoch = self->epoch;
    channel_result result = self->out.send(self->out.context, to->address, &sent);
    if (result == CHANNEL_UNREACHABLE) {
        lose(self, to, "died or lost its connection");
    } else if (result == CHANNEL_FULL && sent.type != MESSAGE_PING) {
        /* It has missed a message, so it must start again with a hello. */
        lose(self, to, "stopped reading its messages");
    }
}

static peer *find_peer(producer_machine *self, channel_peer address) {
    for (size_t i = 0; i < self->peer_count; i++) {
        if (self->peers[i].address == address && !self->peers[i].gone) {
            return &self->peers[i];
        }
    }
    return NULL;
}

/* Ends the consumer's earlier sessions. The new one inherits what they may still map. */
static void supersede(producer_machine *self, peer *joined) {
    FOR_OWN_PEERS(earlier, self) {
        if (!earlier->gone && (earlier->id == joined->id || earlier->address == joined->address)) {
            joined->mapped |= earlier->mapped;
            joined->publications = earlier->publications;
            memcpy(joined->held, earlier->held, sizeof(joined->held));
            earlier->left = true;
            lose(self, earlier, "connected again");
        }
    }
}

static void send_detach(producer_machine *self, peer *to) {
    const unsigned direct = transports_where(transport_maps_tensors);
    if ((to->mapped & self->detaching) != 0) {
        peer_send(self, to,
                  (message){.type = MESSAGE_DETACH,
                            .request = self->detach_request,
                            .tensors = (self->detaching & direct) != 0,
                            .rings = (self->detaching & ~direct) != 0});
    }
}

static void reset(producer_machine *self, channel_peer to, const char *reason) {
    message sent = {.type = MESSAGE_RESET, .epoch = self->epoch, .reason = span_of_text(reason)};
    (void)self->out.send(self->out.context, to, &sent);
}

static void copy_name(char name[SETTINGS_NAME_BYTES], span given) {
    text_copy(name, SETTINGS_NAME_BYTES, given.data, given.size);
}

static size_t count_sessions(const producer_machine *self, channel_peer address) {
    size_t count = 0;
    for (size_t i = 0; i < self->peer_count; i++) {
        count += self->peers[i].address == address;
    }
    return count;
}

static void refuse_protocol(producer_machine *self, channel_peer from, const message *hello,
                            const wsync_error *cause) {
    char name[SETTINGS_NAME_BYTES] = "";
    copy_name(name, hello->name);
    /* The consumer repeats its hello several times a second, so log only the first. */
    bool is_first = self->refusal.status == WSYNC_OK;
    error_write(&self->refusal, cause->status, "consumer %s was refused: %s", name, cause->message);
    if (is_first) {
        log_write(WSYNC_LOG_WARNING, "%s", self->refusal.message);
    }
    reset(self, from, cause->message);
}

static void greet(producer_machine *self, channel_peer from, const message *hello, int64_t now) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (message_check_protocols(PROTOCOL_VERSION, hello->protocol, &cause) != WSYNC_OK) {
        refuse_protocol(self, from, hello, &cause);
        return;
    }
    if (hello->ranks > 1 && (hello->rank >= hello->ranks || hello->ranks > MOST_RANKS)) {
        reset(self, from, "no replica can have such a rank");
        return;
    }
    const peer *known = find_peer(self, from);
    if (known != NULL && known->id == hello->consumer && known->session == hello->session) {
        return; /* a repeat: the welcome is on its way */
    }
    if (count_sessions(self, from) >= MOST_SESSIONS ||
        !array_reserve(&self->peers, &self->peer_capacity, self->peer_count + 1, sizeof(peer))) {
        return;
    }
    peer *joined = &self->peers[self->peer_count];
    *joined = (peer){.number = ++self->sessions,
                     .address = from,
                     .id = hello->consumer,
                     .session = hello->session,
                     .timeout = hello->timeout > 0 ? SMALLER(hello->timeout, self->values->timeout)
                                                   : self->values->timeout,
                     .ping_interval = message_ping_interval(self->values->timeout, hello->timeout),
                     .joined_at = now,
                     .heard_at = now,
                     .pinged_at = now,
                     .rank = hello->rank,
                     .state = hello->state,
                     .version = hello->version,
                     .ranks = hello->ranks,
                     .last = TRANSPORT_AUTO,
                     .wanted = TRANSPORT_AUTO,
                     .transport = TRANSPORT_AUTO,
                     .failure = WSYNC_ERROR_INIT,
                     .passed_over = WSYNC_ERROR_INIT};
    copy_name(joined->name, hello->name);
    copy_name(joined->replica, hello->replica);
    catch_up_note_held(self, joined, hello);
    supersede(self, joined);
    self->peer_count++;
    log_write(WSYNC_LOG_DEBUG, "consumer %s connected", joined->name);
    peer_send(self, joined,
              (message){.type = MESSAGE_WELCOME,
                        .session = hello->session,
                        .timeout = self->values->timeout});
    send_detach(self, joined);
    peer_offer(self, joined);
}

void producer_machine_receive(producer_machine *self, channel_peer from, const message *received,
                              int64_t now) {
    if (received->type == MESSAGE_HELLO) {
        greet(self, from, received, now);
        return;
    }
    peer *known = find_peer(self, from);
    if (known == NULL || received->epoch != self->epoch) {
        /* Make it say hello again. Even a known consumer can have the wrong epoch, if the welcome
         * that it got was from an earlier producer on this endpoint. */
        if (received->type == MESSAGE_PING) {
            reset(self, from, "");
        }
        return;
    }
    /* A consumer that wakes after it was dropped for its silence cannot rejoin this update, and
     * nobody will replace it, so the offer must stop waiting for its answer. */
    known->answered = known->answered || (known->silent && known->phase == PEER_FAILED);
    known->heard_at = now;
    known->state = received->state;
    known->version = received->version;
    known->silent = false;
    catch_up_note_held(self, known, received);
    if (received->type == MESSAGE_BYE) {
        known->left = true;
        lose(self, known, "closed");
    } else if (received->type == MESSAGE_ABORTED) {
        known->unanswered_abort =
            received->update == known->unanswered_abort ? 0 : known->unanswered_abort;
    } else if (received->type == MESSAGE_ECHO) {
        peer_send(self, known, (message){.type = MESSAGE_ECHO, .update = received->update});
    } else if (received->type == MESSAGE_DETACHED) {
        known->mapped &= received->request == self->detach_request ? ~self->detaching : ~0U;
    } else if (self->phase != PRODUCER_IDLE && received->update == self->offer.update) {
        peer_receive_update(self, known, received, now);
    } else {
        peer_offer(self, known); /* it may have been silent when the offer went out */
    }
}

static void forget_gone(producer_machine *self) {
    size_t kept = 0;
    size_t remembered = 0;
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *next = &self->peers[i];
        if (next->gone && next->phase == PEER_IDLE &&
            (next->left || ++remembered > MOST_REMEMBERED)) {
            destroy_peer(next);
            continue;
        }
        if (kept++ != i) {
            self->peers[kept - 1] = *next;
        }
    }
    self->peer_count = kept;
}

/* Notices its silence, and pings it if that is due. Gives the time of the next ping. */
static int64_t ping(producer_machine *self, peer *known, int64_t now) {
    if (!known->silent && now - known->heard_at > self->values->timeout) {
        known->silent = true;
        log_write(WSYNC_LOG_WARNING, "consumer %s has been silent for %g s", known->name,
                  clock_seconds(self->values->timeout));
        if (known->phase != PEER_OFFERED || self->rules.by_invitation) {
            peer_drop(self, known, WSYNC_ERR_TIMEOUT, "it was silent for %g s",
                      clock_seconds(self->values->timeout));
        }
    }
    int64_t interval = known->silent ? SILENT_PING_INTERVAL : known->ping_interval;
    if (now - known->pinged_at >= interval) {
        bool working =
            peer_is_in_update(known) && (self->is_inviting || self->worked_at >= known->pinged_at);
        known->pinged_at = now;
        peer_send(
            self, known,
            (message){.type = MESSAGE_PING, .update = self->offer.update, .working = working});
    }
    return known->pinged_at + interval;
}

int64_t producer_machine_tick(producer_machine *self, int64_t now) {
    /* If this process was itself stopped, the silence is not the consumers'. */
    bool was_stopped = now - self->ticked_at > self->values->timeout / 2;
    self->ticked_at = now;
    int64_t next = now + message_ping_interval(self->values->timeout, 0);
    FOR_OWN_PEERS(known, self) {
        if (was_stopped) {
            known->heard_at = now;
            known->progress_at = now;
            known->check.asked_at = now;
        }
        if (!known->gone) {
            int64_t due = ping(self, known, now);
            next = SMALLER(next, due);
        }
    }
    forget_gone(self);
    int64_t due = producer_machine_tick_update(self, now);
    return SMALLER(next, due);
}

void producer_machine_note_work(producer_machine *self, int64_t now) {
    self->worked_at = now;
}

void producer_machine_detach(producer_machine *self, unsigned transports) {
    self->detach_request++;
    self->detaching = transports;
    for (size_t i = 0; i < self->peer_count; i++) {
        send_detach(self, &self->peers[i]);
    }
}

void producer_machine_recall_tensors(producer_machine *self) {
    /* A consumer answers only the latest number that it was sent, so that must not go back. */
    message recall = {.type = MESSAGE_DETACH, .request = self->detach_request, .tensors = true};
    FOR_OWN_PEERS(next, self) {
        if ((next->mapped & transports_where(transport_maps_tensors)) != 0) {
            peer_send(self, next, recall);
        }
    }
}

const peer *producer_machine_still_mapped(const producer_machine *self) {
    /* A consumer with a receiver maps none of our memory, so we need not wait for a silent one. */
    const unsigned carried = transports_where(transport_has_receiver);
    for (size_t i = 0; i < self->peer_count; i++) {
        unsigned awaited = self->detaching & (self->peers[i].silent ? ~carried : ~0U);
        if ((self->peers[i].mapped & awaited) != 0) {
            return &self->peers[i];
        }
    }
    return NULL;
}

bool producer_machine_holds(const producer_machine *self, transport_kind kind,
                            uint64_t generation) {
    FOR_PEERS(next, self) {
        if (!next->gone && (next->held[kind] == generation || next->granted[kind] == generation)) {
            return true;
        }
    }
    return false;
}

void producer_machine_say_goodbye(producer_machine *self) {
    for (size_t i = 0; i < self->peer_count; i++) {
        self->peers[i].left = true;
        peer_send(self, &self->peers[i], (message){.type = MESSAGE_BYE});
    }
}
