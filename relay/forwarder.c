#include "relay/forwarder.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "producer/tensor_file.h"

/* How often an idle relay looks for consumers that lack its version. */
#define SERVING_INTERVAL (25 * MILLISECOND)

wsync_status forwarder_open(forwarder *self, const wsync_settings *upstream,
                            wsync_observer observer, wsync_error *error) {
    TRY(spare_writer_open(&self->writer, upstream, observer, self->context, error));
    self->whole.writer = self->changed.writer = &self->writer;
    uplink_start(&self->uplink, self->writer.input, self->downstream);
    return WSYNC_OK;
}

void forwarder_destroy(forwarder *self) {
    outgoing_destroy(&self->whole);
    outgoing_destroy(&self->changed);
    spare_writer_destroy(&self->writer);
    uplink_destroy(&self->uplink);
}

/* ---- Receiving ---- */

static outgoing *tensors_of_update(forwarder *self) {
    return self->writer.input->offer.partial ? &self->changed : &self->whole;
}

static wsync_status list_update(forwarder *self, wsync_error *error) {
    const input *from = self->writer.input;
    return outgoing_list(tensors_of_update(self), from->tensors, from->offer.disjoint, error);
}

/* Between the producer's grant and the confirmation. */
static wsync_status note_received(void *context, wsync_error *error) {
    forwarder *self = context;
    input *from = self->writer.input;
    self->is_servable = false;
    /* A list that came with an invitation is being offered already, and must stay as it is. */
    if (!self->writer.reader.owner_confirms || !input_has_manifest(from)) {
        TRY(list_update(self, error));
    }
    if (from->offer.partial) {
        TRY(outgoing_note_digests(&self->changed, error));
        TRY(outgoing_list(&self->whole, &self->writer.spare.listed,
                          self->whole.is_disjoint && from->offer.disjoint, error));
    }
    TRY(outgoing_note_digests(&self->whole, error));
    INPUT_LOCKED(
        from, consumer_machine_show_engine(from->machine, WSYNC_READY, from->offer.version, false));
    return WSYNC_OK;
}

static wsync_status receive(forwarder *self, wsync_error *error) {
    const input *from = self->writer.input;
    bool is_whole = false;
    TRY(spare_writer_fill(&self->writer, (reader_hook){note_received, self}, &is_whole, error));
    self->is_received = true;
    self->version = from->offer.version;
    log_write(WSYNC_LOG_INFO, "received version %" PRId64 " over %s", self->version,
              from->transport);
    return WSYNC_OK;
}

/* Ends the update upstream, unless it is over. */
static void note_not_received(forwarder *self, const wsync_error *failure) {
    input *from = self->writer.input;
    self->writer.reader.failure = *failure;
    (void)reader_conclude(&self->writer.reader, failure->status, NULL);
    INPUT_LOCKED(from, self->is_servable &= from->machine->state == WSYNC_READY);
    log_write(failure->status == WSYNC_ERR_CANCELLED ? WSYNC_LOG_DEBUG : WSYNC_LOG_WARNING,
              "version %" PRId64 " was not received: %s", from->offer.version, failure->message);
}

/* ---- Sending ---- */

static bool has_offer(void *context) {
    forwarder *self = context;
    return atomic_load(&self->uplink.has_offer);
}

/* After a digest has failed downstream. A relay that is dirty is sent the version again by a
 * producer that serves late joiners. */
static bool forget_if_damaged(forwarder *self, wsync_error *damage) {
    forwarded whole = outgoing_as_forwarded(&self->whole);
    if (producer_reread(self->downstream, &whole, damage) != WSYNC_ERR_CORRUPT) {
        return false;
    }
    log_write(WSYNC_LOG_ERROR, "version %" PRId64 " is no longer served: %s", self->version,
              damage->message);
    self->is_servable = false;
    spare_writer_mark_dirty(&self->writer);
    return true;
}

static void keep_report(forwarder *self, wsync_report *report) {
    bool is_of_interest = false;
    for (size_t i = 0; report != NULL && i < report->consumer_count; i++) {
        is_of_interest |= report->consumers[i]->outcome != WSYNC_BUSY;
    }
    if (is_of_interest) {
        self->keep_report(self->context, report);
    } else {
        wsync_report_destroy(report);
    }
}

/* The offer stands until the producer has another. */
static void serve(forwarder *self, outgoing *tensors, wsync_publish_options options,
                  bool catches_up) {
    forwarded update = outgoing_as_forwarded(tensors);
    update.policy = (offer_policy){catches_up, has_offer, self};
    update.accept_timeout = self->accept_timeout;
    options.version = self->version;
    wsync_report *report = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = producer_forward(self->downstream, &update, &options, &report, &error);
    /* With no report it was never offered, and consumers would pass for being up to date. */
    self->is_servable = report != NULL;
    bool is_expected = status == WSYNC_OK || status == WSYNC_ERR_SUPERSEDED ||
                       status == WSYNC_ERR_CANCELLED ||
                       (report != NULL && report->consumer_count == 0);
    if (!is_expected) {
        log_write(WSYNC_LOG_WARNING, "version %" PRId64 " was not delivered: %s", self->version,
                  error.message);
    }
    if (status == WSYNC_ERR_CORRUPT) {
        (void)forget_if_damaged(self, &error);
    }
    keep_report(self, report);
}

typedef struct chosen_consumers {
    wsync_producer *producer;
    blob ids;
} chosen_consumers;

static wsync_status invite_chosen(void *context, uint64_t listing, wsync_error *error) {
    (void)listing;
    const chosen_consumers *chosen = context;
    return wsync_producer_invite(chosen->producer, (const void *)chosen->ids.data,
                                 chosen->ids.size / sizeof(uint64_t), false, error);
}

/* A partial update goes only to the consumers that can take it. The others then catch up. */
static void forward_to_all(forwarder *self) {
    wsync_error error = WSYNC_ERROR_INIT;
    bool is_listed = input_has_manifest(self->writer.input);
    if ((is_listed && spare_writer_place(&self->writer, &error) != WSYNC_OK) ||
        receive(self, &error) != WSYNC_OK) {
        note_not_received(self, &error);
        return;
    }
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    chosen_consumers chosen = {.producer = self->downstream};
    if (self->writer.input->offer.partial &&
        producer_list_up_to_date(self->downstream, &chosen.ids, NULL) == WSYNC_OK &&
        chosen.ids.size > 0) {
        options.partial = true;
        options.before_offer = invite_chosen;
        options.context = &chosen;
    }
    serve(self, options.partial ? &self->changed : &self->whole, options, false);
    blob_destroy(&chosen.ids);
}

/* A driver has its engines check an offer before it lets any bytes go. So the update is offered
 * downstream as soon as its list is known, and received while consumers are being invited. */
static wsync_status receive_while_inviting(void *context, uint64_t listing, wsync_error *error) {
    (void)listing;
    forwarder *self = context;
    uplink_open(&self->uplink);
    return self->is_received ? WSYNC_OK : receive(self, error);
}

static wsync_status send_to_invited(forwarder *self, int64_t accept_timeout, wsync_report **report,
                                    wsync_error *error) {
    const input *from = self->writer.input;
    if (input_has_manifest(from)) {
        TRY(spare_writer_place(&self->writer, error));
        TRY(list_update(self, error));
    } else {
        TRY(receive(self, error));
    }
    forwarded update = outgoing_as_forwarded(tensors_of_update(self));
    update.policy = (offer_policy){false, has_offer, self};
    update.accept_timeout = accept_timeout;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = from->offer.version;
    options.partial = from->offer.partial;
    options.before_offer = receive_while_inviting;
    options.context = self;
    return producer_forward(self->downstream, &update, &options, report, error);
}

/* The producer's publish ends only once the invited consumers have their outcomes. */
static void forward_to_invited(forwarder *self, int64_t accept_timeout) {
    wsync_report *report = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    self->is_servable = false;
    self->writer.reader.owner_confirms = true;
    error.status = send_to_invited(self, accept_timeout, &report, &error);
    if (!self->is_received) {
        note_not_received(self, &error);
    }
    bool has_failed =
        report == NULL || error.status == WSYNC_ERR_CANCELLED ||
        (self->is_received && error.status == WSYNC_ERR_CORRUPT && forget_if_damaged(self, &error));
    uplink_end(&self->uplink, report, self->is_received, has_failed ? &error : NULL);
    keep_report(self, report);
}

wsync_status forwarder_step(forwarder *self, wsync_error *error) {
    bool is_offered = false;
    int64_t accept_timeout = 0;
    wsync_status status = reader_poll(&self->writer.reader, SERVING_INTERVAL, &is_offered, error);
    self->is_received = false;
    if (is_offered && uplink_begin(&self->uplink, &accept_timeout)) {
        forward_to_invited(self, accept_timeout);
    } else if (is_offered) {
        forward_to_all(self);
    } else if (self->is_servable && producer_has_consumer_behind(self->downstream)) {
        serve(self, &self->whole, (wsync_publish_options)WSYNC_PUBLISH_OPTIONS_INIT, true);
    }
    return status;
}
