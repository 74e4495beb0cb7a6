/* What the producer says, what time does, and how an update ends. */
#include "consumer/machine/machine.h"

#include <stdio.h>

#include "common/base/log.h"
#include "common/transport/transport.h"

/* A hello that was sent may have gone down with a connection. */
#define HELLO_INTERVAL (250 * MILLISECOND)

void consumer_machine_init(consumer_machine *self, const settings *values, uint64_t id,
                           size_t producer_rank, channel_peer socket, outbox out) {
    *self = (consumer_machine){.values = values,
                               .out = out,
                               .id = id,
                               .producer_rank = producer_rank,
                               .socket = socket,
                               .session = 1,
                               .pinged_at = -HELLO_INTERVAL,
                               .refusal = WSYNC_ERROR_INIT,
                               .outcome = WSYNC_ERROR_INIT,
                               .answer.refusal = WSYNC_ERROR_INIT};
}

void consumer_machine_destroy(consumer_machine *self) {
    blob_destroy(&self->manifest);
    blob_destroy(&self->answer.ticket);
    blob_destroy(&self->unused);
    blob_destroy(&self->entries);
    blob_destroy(&self->digests);
}

static bool is_in_replica(const consumer_machine *self) {
    return self->producer_rank == 0 && self->values->world_size > 1;
}

typedef struct producer_label {
    char text[SETTINGS_TEXT_BYTES + 64];
} producer_label;

static producer_label name_producer(const consumer_machine *self) {
    char rank[32] = "";
    if (self->producer_rank > 0) {
        (void)snprintf(rank, sizeof(rank), "rank %zu of ", self->producer_rank);
    }
    producer_label label;
    (void)snprintf(label.text, sizeof(label.text), "%sthe producer on endpoint %s", rank,
                   self->values->endpoint);
    return label;
}

/* `outcome` says why. A rank of a replica that has accepted counts as written to, since the other
 * ranks may have been, unless the producer says that nothing was sent. */
static void end_in_failure(consumer_machine *self, bool unsent) {
    self->touched |= is_in_replica(self) && self->phase >= CONSUMER_READING && !unsent;
    self->phase = CONSUMER_IDLE;
    if (self->state == WSYNC_UPDATING) {
        self->state = self->touched ? WSYNC_DIRTY : self->state_before;
    }
}

static void lose_producer(consumer_machine *self, const char *how) {
    log_write(WSYNC_LOG_DEBUG, "%s %s", name_producer(self).text, how);
    if (self->phase != CONSUMER_IDLE) {
        error_write(&self->outcome, WSYNC_ERR_PEER, "%s %s", name_producer(self).text, how);
        end_in_failure(self, false);
    }
    self->refusal.status = WSYNC_OK;
    self->session++;
    self->alone_since = 0;
    self->epoch = 0;
    self->pinged_at = -HELLO_INTERVAL;
    self->pending.update = 0;
    self->unmap = (unmap_request){.rings = true, .tensors = true};
}

static void show_state(const consumer_machine *self, message *sent) {
    bool is_spare = self->values->atomic;
    sent->state = is_spare ? self->engine_state : self->state;
    sent->version = sent->state != WSYNC_READY ? 0
                    : is_spare                 ? self->engine_version
                                               : self->version;
    bool holds = self->state == WSYNC_READY && !self->needs_refill;
    sent->held_epoch = holds ? self->held_epoch : 0;
    sent->held_update = holds ? self->held_update : 0;
}

void consumer_machine_send(consumer_machine *self, message sent) {
    if (self->epoch == 0) {
        return;
    }
    show_state(self, &sent);
    sent.epoch = self->epoch;
    channel_result result = self->out.send(self->out.context, self->socket, &sent);
    if (result == CHANNEL_UNREACHABLE) {
        lose_producer(self, "died or lost its connection");
    } else if (result == CHANNEL_FULL && sent.type != MESSAGE_PING) {
        lose_producer(self, "stopped reading its messages");
    }
}

static void send_failure(consumer_machine *self) {
    consumer_machine_send(self, (message){.type = MESSAGE_FAIL,
                                          .update = self->taken.update,
                                          .status = self->outcome.status,
                                          .reason = span_of_text(self->outcome.message)});
}

void consumer_machine_fail(consumer_machine *self, const wsync_error *cause) {
    if (self->phase != CONSUMER_IDLE) {
        (void)error_copy(&self->outcome, cause);
        end_in_failure(self, false);
        send_failure(self);
    }
}

void consumer_machine_confirm(consumer_machine *self, const wsync_error *failure) {
    if (failure == NULL) {
        consumer_machine_send(self, (message){.type = MESSAGE_COMMITTED,
                                              .update = self->taken.update,
                                              .staged = self->values->atomic});
        return;
    }
    (void)error_copy(&self->outcome, failure);
    self->state = WSYNC_DIRTY;
    send_failure(self);
}

static void fail_because(consumer_machine *self, wsync_status status, const char *reason) {
    wsync_error cause = WSYNC_ERROR_INIT;
    error_write(&cause, status, "%s", reason);
    consumer_machine_fail(self, &cause);
}

static void receive_offer(consumer_machine *self, const message *received) {
    if (self->refusal.status != WSYNC_OK) {
        consumer_machine_send(self, (message){.type = MESSAGE_FAIL,
                                              .update = received->update,
                                              .status = self->refusal.status,
                                              .reason = span_of_text(self->refusal.message)});
        return;
    }
    fail_because(self, WSYNC_ERR_ABORTED, "the producer went on to another version");
    if (received->manifest != 0 && received->manifest != self->manifest_id) {
        if (!blob_assign(&self->manifest, received->entries)) {
            lose_producer(self, "sent a manifest for which there is no memory");
            return;
        }
        self->manifest_id = received->manifest;
    }
    self->pending = (offer){.epoch = received->epoch,
                            .update = received->update,
                            .version = received->version,
                            .revision = received->revision,
                            .partial = received->partial,
                            .disjoint = received->disjoint,
                            .base = received->base,
                            .manifest = received->manifest,
                            .shard_map = received->shard_map && received->manifest != 0,
                            .cuts = received->cuts && received->manifest != 0,
                            .broadcast = received->broadcast,
                            .chunk_size = received->size,
                            .delta = received->delta,
                            .rank0_epoch = received->rank0_epoch,
                            .rank0_update = received->rank0_update,
                            .host = received->host,
                            .routes = received->routes,
                            .transport = transport_from_name(received->transport),
                            .has_gpu = received->gpu.size == sizeof(self->pending.gpu)};
    if (self->pending.has_gpu) {
        memcpy(&self->pending.gpu, received->gpu.data, sizeof(self->pending.gpu));
    }
}

/* False if memory runs out. */
static bool keep_entries(consumer_machine *self, span entries) {
    return entries.size == 0 || (self->entries.size <= MESSAGE_MAX_MANIFEST_BYTES &&
                                 blob_append(&self->entries, entries.data, entries.size));
}

static void commit(consumer_machine *self) {
    self->phase = CONSUMER_IDLE;
    self->outcome.status = WSYNC_OK;
    self->state = WSYNC_READY;
    self->version = self->taken.version;
    self->held_epoch = self->taken.epoch;
    self->held_update = self->taken.update;
    self->held_revision = self->taken.revision;
    self->needs_refill = false;
    if (!self->confirms_later) {
        consumer_machine_confirm(self, NULL);
    }
}

void consumer_machine_commit_local(consumer_machine *self) {
    if (self->phase != CONSUMER_IDLE) {
        commit(self);
    }
}

/* False if memory runs out. The base of tensors that came with no list is certain only now. */
static bool receive_done(consumer_machine *self, const message *received) {
    self->done = true;
    self->taken.base = received->base;
    wsync_error cause = WSYNC_ERROR_INIT;
    if (consumer_machine_check_base(self, &cause) != WSYNC_OK) {
        consumer_machine_fail(self, &cause);
    }
    return keep_entries(self, received->entries) && blob_assign(&self->digests, received->digests);
}

void consumer_machine_lose_transport(consumer_machine *self, const wsync_error *cause,
                                     int64_t now) {
    bool is_named =
        self->values->transport != TRANSPORT_AUTO || self->taken.transport != TRANSPORT_AUTO;
    bool may_fall_back = transport_can_fall_back(self->transport, cause->status);
    if (may_fall_back && now - self->heard_at > self->values->timeout / 2) {
        /* No transport could have brought anything, so this one is not to blame. */
        wsync_error silence = WSYNC_ERROR_INIT;
        error_write(&silence, WSYNC_ERR_TIMEOUT, "%s was silent for %.3g s",
                    name_producer(self).text, clock_seconds(now - self->heard_at));
        consumer_machine_fail(self, &silence);
    } else if (may_fall_back && !is_named && self->phase == CONSUMER_READING &&
               self->fallback == FALLBACK_NONE) {
        self->fallback = FALLBACK_DUE;
        self->why_fallback = *cause;
    } else {
        consumer_machine_fail(self, cause);
    }
}

/* It may cross this consumer's own request, or its last ack. */
static void receive_fallback(consumer_machine *self, const message *received) {
    if (self->phase == CONSUMER_READING && self->fallback == FALLBACK_NONE) {
        wsync_error cause = WSYNC_ERROR_INIT;
        (void)message_failure(received, &cause);
        consumer_machine_lose_transport(self, &cause, self->heard_at);
    }
}

static void receive_in_update(consumer_machine *self, const message *received) {
    bool expects_chunk =
        self->phase == CONSUMER_READING && !self->done && received->index == self->announced;
    bool kept = true;
    if (received->type == MESSAGE_CHECKED && self->awaits_unused) {
        self->awaits_unused = false;
        kept = blob_assign(&self->unused, received->unused);
    } else if (received->type == MESSAGE_ECHO && self->awaits_echo) {
        self->awaits_echo = false;
    } else if (received->type == MESSAGE_ROUTE && self->answer.awaited) {
        self->answer.awaited = false;
        self->answer.generation = received->generation;
        (void)message_failure(received, &self->answer.refusal);
        kept = blob_assign(&self->answer.ticket, received->ticket);
    } else if (received->type == MESSAGE_CHUNK && received->delta_size > 0 &&
               (self->base == 0 || received->base != self->base ||
                received->delta_size > received->size)) {
        fail_because(self, WSYNC_ERR_PROTOCOL,
                     "the producer sent a delta that does not fit what this consumer holds");
    } else if (received->type == MESSAGE_CHUNK && expects_chunk &&
               self->announced - self->acked < SETTINGS_MAX_SLOTS) {
        self->delta_sizes[self->announced % SETTINGS_MAX_SLOTS] = received->delta_size;
        self->sizes[self->announced++ % SETTINGS_MAX_SLOTS] = received->size;
        kept = keep_entries(self, received->entries);
    } else if (received->type == MESSAGE_DONE && expects_chunk) {
        kept = receive_done(self, received);
    } else if (received->type == MESSAGE_COMMIT && self->phase == CONSUMER_PREPARED) {
        commit(self);
    } else if (received->type == MESSAGE_FALLBACK) {
        receive_fallback(self, received);
    } else if (received->type != MESSAGE_PING) {
        fail_because(self, WSYNC_ERR_PROTOCOL, "the producer spoke out of turn");
    }
    if (!kept) {
        fail_because(self, WSYNC_ERR_OUT_OF_MEMORY, "out of host memory");
    }
}

static void receive_unjoined(consumer_machine *self, const message *received, int64_t now) {
    if (received->type == MESSAGE_RESET && received->reason.size > 0) {
        (void)message_failure(received, &self->refusal);
    } else if (received->type == MESSAGE_WELCOME && received->session == self->session) {
        self->epoch = received->epoch;
        self->ping_interval = message_ping_interval(self->values->timeout, received->timeout);
        self->heard_at = self->pinged_at = now;
        self->manifest_id = 0;
        /* It stays connected all the same, so that the producer's caller learns why too. */
        self->refusal.status =
            message_check_protocols(received->protocol, PROTOCOL_VERSION, &self->refusal);
    }
}

static void receive_abort(consumer_machine *self, const message *received) {
    wsync_error told = WSYNC_ERROR_INIT;
    bool by_choice = message_failure(received, &told) == WSYNC_ERR_ABORTED;
    if (received->update == self->pending.update) {
        self->pending.update = 0;
    } else if (self->phase != CONSUMER_IDLE && received->update == self->taken.update) {
        error_write(&self->outcome, WSYNC_ERR_ABORTED, "the producer %s: %s",
                    by_choice ? "aborted the update" : "went on without this consumer",
                    told.message);
        end_in_failure(self, received->unsent);
    }
    if (received->dropped && self->is_polling) {
        error_write(&self->interruption, WSYNC_ERR_ABORTED, "%s", told.message);
    }
    if (received->update != 0) {
        consumer_machine_send(self, (message){.type = MESSAGE_ABORTED, .update = received->update});
    }
}

/* The producer can withdraw only an offer that the caller has not yet taken. */
static void receive_withdrawal(consumer_machine *self, uint64_t update) {
    if (update == self->pending.update) {
        self->pending.update = 0;
        consumer_machine_send(self, (message){.type = MESSAGE_WITHDRAWN, .update = update});
    }
}

void consumer_machine_receive(consumer_machine *self, const message *received, int64_t now) {
    if (self->epoch == 0) {
        receive_unjoined(self, received, now);
        return;
    }
    if (received->type == MESSAGE_RESET) {
        lose_producer(self,
                      received->epoch == self->epoch ? "lost its connection" : "was replaced");
        return;
    }
    if (received->epoch != self->epoch) {
        return;
    }
    self->heard_at = now;
    if (received->type == MESSAGE_BYE) {
        lose_producer(self, "closed");
    } else if (received->type == MESSAGE_DETACH) {
        self->unmap = (unmap_request){self->unmap.rings || received->rings,
                                      self->unmap.tensors || received->tensors, received->request,
                                      self->session};
    } else if (received->type == MESSAGE_OFFER) {
        receive_offer(self, received);
    } else if (received->type == MESSAGE_ABORT) {
        receive_abort(self, received);
    } else if (received->type == MESSAGE_WITHDRAW) {
        receive_withdrawal(self, received->update);
    } else if (self->phase != CONSUMER_IDLE && received->update == self->taken.update &&
               received->type != MESSAGE_UNKNOWN) {
        if (received->type != MESSAGE_PING || received->working) {
            self->progress_at = now;
        }
        receive_in_update(self, received);
    }
}

static int64_t say_hello(consumer_machine *self, int64_t now) {
    if (now - self->pinged_at >= HELLO_INTERVAL) {
        message hello = {.type = MESSAGE_HELLO,
                         .consumer = self->id,
                         .session = self->session,
                         .name = span_of_text(self->values->name),
                         .timeout = self->values->timeout};
        show_state(self, &hello);
        if (is_in_replica(self)) {
            hello.replica = span_of_text(self->values->replica);
            hello.rank = (uint64_t)self->values->rank;
            hello.ranks = (uint64_t)self->values->world_size;
        }
        if (self->out.send(self->out.context, self->socket, &hello) == CHANNEL_SENT) {
            self->pinged_at = now;
        }
    }
    /* Nothing announces a connection, so it looks often at first, and then ever more rarely. */
    self->alone_since = self->alone_since != 0 ? self->alone_since : now;
    return now + SMALLER(LARGER((now - self->alone_since) / 16, MILLISECOND), HELLO_INTERVAL / 4);
}

static bool waits_for_producer(const consumer_machine *self) {
    return (self->phase == CONSUMER_TAKEN && self->answer.awaited) ||
           (self->phase != CONSUMER_IDLE && (self->awaits_unused || self->awaits_echo)) ||
           (self->phase == CONSUMER_READING && !self->done && self->acked == self->announced) ||
           self->phase == CONSUMER_PREPARED;
}

int64_t consumer_machine_tick(consumer_machine *self, int64_t now) {
    int64_t timeout = self->values->timeout;
    /* If this process was itself stopped, the silence is not the producer's. */
    if (now - self->ticked_at > timeout / 2) {
        self->progress_at = now;
    }
    self->ticked_at = now;
    if (waits_for_producer(self) && now - self->progress_at > timeout) {
        wsync_error cause = WSYNC_ERROR_INIT;
        error_write(&cause, WSYNC_ERR_TIMEOUT,
                    "%s %s for %g s; if it is only slow, raise the consumer's timeout",
                    name_producer(self).text,
                    now - self->heard_at > timeout / 2 ? "was silent" : "made no progress",
                    clock_seconds(timeout));
        consumer_machine_fail(self, &cause);
    }
    /* A producer that has been silent for long is stopped, and its queue must not fill. */
    int64_t interval = now - self->heard_at > timeout ? SECOND : self->ping_interval;
    if (self->epoch != 0 && now - self->pinged_at >= interval) {
        bool working = self->phase != CONSUMER_IDLE && self->worked_at >= self->pinged_at;
        self->pinged_at = now;
        consumer_machine_send(self, (message){.type = MESSAGE_PING,
                                              .update = working ? self->taken.update : 0,
                                              .working = working});
    }
    int64_t next = self->epoch == 0 ? say_hello(self, now) : self->pinged_at + interval;
    return SMALLER(next, now + message_ping_interval(timeout, 0));
}

void consumer_machine_say_goodbye(consumer_machine *self) {
    consumer_machine_send(self, (message){.type = MESSAGE_BYE});
}
