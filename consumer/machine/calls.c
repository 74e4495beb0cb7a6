/* The steps by which the caller takes an update through the machine. */
#include <inttypes.h>

#include "common/transport/transport.h"
#include "consumer/machine/machine.h"

static void send_in_update(consumer_machine *self, message sent, int64_t now) {
    if (self->phase != CONSUMER_IDLE) {
        self->progress_at = now;
        sent.update = self->taken.update;
        consumer_machine_send(self, sent);
    }
}

unmap_request consumer_machine_take_unmap_request(consumer_machine *self) {
    unmap_request taken = self->unmap;
    self->unmap = (unmap_request){0};
    return taken;
}

void consumer_machine_unmapped(consumer_machine *self, unmap_request met) {
    if (met.number != 0 && met.session == self->session) {
        consumer_machine_send(self, (message){.type = MESSAGE_DETACHED, .request = met.number});
    }
}

void consumer_machine_note_work(consumer_machine *self, int64_t at) {
    self->worked_at = LARGER(self->worked_at, at);
}

void consumer_machine_note_traffic(consumer_machine *self, int64_t at) {
    self->progress_at = LARGER(self->progress_at, at);
}

void consumer_machine_set_busy(consumer_machine *self, bool is_busy) {
    self->is_busy = is_busy;
}

void consumer_machine_hold(consumer_machine *self, int64_t until) {
    self->held_until = until;
}

void consumer_machine_set_polling(consumer_machine *self, bool is_polling) {
    self->is_polling = is_polling;
    self->interruption.status = WSYNC_OK;
}

void consumer_machine_show_engine(consumer_machine *self, wsync_state state, int64_t version,
                                  bool has_ended) {
    self->needs_refill |= state == WSYNC_DIRTY && (has_ended || self->engine_state != state);
    self->engine_state = state;
    self->engine_version = version;
}

void consumer_machine_mark_dirty(consumer_machine *self) {
    *(self->state == WSYNC_UPDATING ? &self->state_before : &self->state) = WSYNC_DIRTY;
}

bool consumer_machine_take(consumer_machine *self) {
    if (self->pending.update == 0) {
        return false;
    }
    self->taken = self->pending;
    self->pending.update = 0;
    self->phase = CONSUMER_TAKEN;
    self->touched = false;
    self->held_until = 0;
    self->answer.awaited = self->awaits_unused = self->awaits_echo = false;
    self->loader_tensors = 0;
    self->why_loader.message[0] = '\0';
    self->announced = self->acked = 0;
    self->entries.size = self->digests.size = 0;
    self->done = false;
    self->fallback = FALLBACK_NONE;
    return true;
}

void consumer_machine_take_local(consumer_machine *self, int64_t version, bool partial) {
    self->pending = (offer){.update = 1, .version = version, .partial = partial};
    (void)consumer_machine_take(self);
}

wsync_status consumer_machine_check(const consumer_machine *self, wsync_error *error) {
    if (self->phase != CONSUMER_IDLE) {
        return WSYNC_OK;
    }
    return self->outcome.status != WSYNC_OK
               ? error_copy(error, &self->outcome)
               : error_set(error, WSYNC_ERR_INVALID,
                           "the update has already been committed; poll for the next one");
}

wsync_status consumer_machine_check_base(const consumer_machine *self, wsync_error *error) {
    wsync_state state = consumer_machine_held_state(self);
    if (!self->taken.partial || (state == WSYNC_READY && self->held_epoch == self->taken.epoch &&
                                 self->held_revision >= self->taken.base)) {
        return WSYNC_OK;
    }
    if (state != WSYNC_READY) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "the update is partial, but this consumer is %s; it needs a full update",
                         state == WSYNC_EMPTY ? "empty" : "dirty");
    }
    return error_set(
        error, WSYNC_ERR_MISMATCH,
        "the update is partial, but this consumer holds version %" PRId64
        ", and has missed a change that the update may leave out; it needs a full update",
        self->version);
}

static void start_updating(consumer_machine *self) {
    if (self->state != WSYNC_UPDATING) {
        self->state_before = self->state;
        self->state = WSYNC_UPDATING;
    }
}

void consumer_machine_touch(consumer_machine *self, int64_t now) {
    if (self->phase != CONSUMER_IDLE) {
        start_updating(self);
        self->touched = true;
        self->worked_at = now;
    }
}

void consumer_machine_attach(consumer_machine *self, transport_kind kind, uint64_t held_generation,
                             bool writable, span wants, span peer_info, int64_t now) {
    self->answer.awaited = true;
    trust shown = transport_ops_of(kind)->is_unencrypted ? self->trust : (trust){0};
    send_in_update(self,
                   (message){.type = MESSAGE_ATTACH,
                             .transport = span_of_text(transport_name(kind)),
                             .generation = held_generation,
                             .writable = writable,
                             .wants = wants,
                             .peer_info = peer_info,
                             .named = shown.names_transport,
                             .trusted = shown.trusts_network,
                             .network = shown.network},
                   now);
}

static void swap_blobs(blob *a, blob *b) {
    blob kept = *a;
    *a = *b;
    *b = kept;
}

void consumer_machine_take_ticket(consumer_machine *self, blob *into) {
    swap_blobs(&self->answer.ticket, into);
}

void consumer_machine_take_entries(consumer_machine *self, blob *into) {
    into->size = 0;
    swap_blobs(&self->entries, into);
}

void consumer_machine_report_loader(consumer_machine *self, uint64_t tensors, const char *why) {
    self->loader_tensors = tensors;
    error_write(&self->why_loader, WSYNC_OK, "%s", why);
}

void consumer_machine_name_unused(consumer_machine *self, span unused, int64_t now) {
    self->awaits_unused = self->values->world_size > 1;
    send_in_update(self, (message){.type = MESSAGE_CHECK, .unused = unused}, now);
}

void consumer_machine_accept(consumer_machine *self, const acceptance *terms, int64_t now) {
    if (self->phase == CONSUMER_TAKEN) {
        start_updating(self);
        self->phase = CONSUMER_READING;
        self->base = terms->base;
        self->transport = terms->kind;
        send_in_update(
            self,
            (message){.type = MESSAGE_ACCEPT,
                      .transport = span_of_text(transport_name(terms->kind)),
                      .generation = terms->generation,
                      .reason = span_of_text(terms->passed_over),
                      .untrusted = terms->lacks_trust,
                      .size = terms->bytes,
                      .base = terms->base,
                      .why_full = span_of_text(terms->why_full != NULL ? terms->why_full : ""),
                      .peer_info = terms->peer_info,
                      .sources = terms->sources},
            now);
    }
}

void consumer_machine_fall_back(consumer_machine *self, uint64_t first, int64_t now) {
    self->fallback = FALLBACK_ASKED;
    send_in_update(self,
                   (message){.type = MESSAGE_FALLBACK,
                             .index = first,
                             .reason = span_of_text(self->why_fallback.message)},
                   now);
}

void consumer_machine_ack(consumer_machine *self, int64_t now) {
    send_in_update(self, (message){.type = MESSAGE_ACK, .index = self->acked++}, now);
}

void consumer_machine_ask_for_echo(consumer_machine *self, int64_t now) {
    self->awaits_echo = true;
    send_in_update(self, (message){.type = MESSAGE_ECHO}, now);
}

void consumer_machine_prepare(consumer_machine *self, bool confirms_later, int64_t now) {
    if (self->phase == CONSUMER_READING) {
        self->confirms_later = confirms_later;
        self->phase = CONSUMER_PREPARED;
        send_in_update(self,
                       (message){.type = MESSAGE_PREPARED,
                                 .loader_tensors = self->loader_tensors,
                                 .why_loader = span_of_text(self->why_loader.message)},
                       now);
    }
}
