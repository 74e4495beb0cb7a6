/* The public calls that make an update. They alone choose between sending it and a snapshot. */
#include "common/base/log.h"
#include "producer/producer.h"
#include "producer/tensor_file.h"

/* The options as the first release had them. */
#define FIRST_OPTIONS_BYTES offsetof(wsync_publish_options, before_offer)

static wsync_status read_options(const wsync_producer *self, const wsync_publish_options *given,
                                 wsync_publish_options *options, wsync_error *error) {
    *options = (wsync_publish_options)WSYNC_PUBLISH_OPTIONS_INIT;
    TRY(producer_check_idle(self, error));
    if (given == NULL) {
        return WSYNC_OK;
    }
    if (given->struct_size < FIRST_OPTIONS_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the options must start from WSYNC_PUBLISH_OPTIONS_INIT");
    }
    memcpy(options, given, SMALLER(given->struct_size, sizeof(*options)));
    if (options->consumers > SETTINGS_MAX_CONSUMERS) {
        return error_set(error, WSYNC_ERR_INVALID, "consumers must be at most %d, not %u",
                         SETTINGS_MAX_CONSUMERS, options->consumers);
    }
    return WSYNC_OK;
}

/* Unless it is a catch-up, the publish is a new revision even if this fails. */
static wsync_status complete_terms(wsync_producer *self, const wsync_publish_options *given,
                                   send_terms *terms, wsync_error *error) {
    TRY(producer_check_process(self, error));
    wsync_status status = read_options(self, given, &terms->options, error);
    event_loop_lock(&self->resources.event_loop);
    terms->revision = terms->policy.catches_up
                          ? self->changes.revision
                          : changes_begin(&self->changes, terms->options.partial);
    event_loop_unlock(&self->resources.event_loop);
    terms->read_check = self->read_check;
    return status;
}

static wsync_status check_registered(const wsync_producer *self, wsync_error *error) {
    return self->registered.id != 0
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID, "no tensors are registered");
}

static const char *reason_or_default(const char *reason) {
    return reason != NULL ? reason : "no reason given";
}

/* ---- Publishing a list ---- */

wsync_status producer_begin_send(wsync_producer *self, const wsync_publish_options *given,
                                 send_terms *terms, wsync_report **report, wsync_error *error) {
    if (report != NULL) {
        *report = NULL;
    }
    TRY(complete_terms(self, given, terms, error));
    TRY(snapshots_stop(&self->snapshots,
                       terms->options.partial ? STOP_FOR_PARTIAL : STOP_FOR_PUBLISH, error));
    send_begin(self->send, terms);
    return WSYNC_OK;
}

void wsync_producer_alert(wsync_producer *producer) {
    /* A copy on the host is too slow for a wake-up to matter. */
    if (!producer->snapshots.are_active && producer->resources.gpu != WSYNC_CPU &&
        !resources_is_inherited(&producer->resources)) {
        event_loop_offer_soon(&producer->resources.event_loop);
    }
}

static wsync_status map_registered(wsync_producer *self, wsync_error *error) {
    TRY(check_registered(self, error));
    TRY(route_table_map(send_routes(self->send), &self->registered, true, error));
    return route_table_check_mapping(send_routes(self->send), error);
}

wsync_status wsync_producer_publish(wsync_producer *producer, const wsync_publish_options *options,
                                    wsync_report **report, wsync_error *error) {
    TRY(producer_begin_send(producer, options, &(send_terms){0}, report, error));
    wsync_producer_alert(producer);
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = map_registered(producer, &failure);
    return send_whole_list(producer->send, &producer->registered, &failure, report, error);
}

wsync_status wsync_producer_publish_views(wsync_producer *producer, const wsync_view *views,
                                          size_t count, const wsync_publish_options *options,
                                          wsync_report **report, wsync_error *error) {
    TRY(producer_begin_send(producer, options, &(send_terms){0}, report, error));
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = producer_set_list(producer, &producer->passed, views, count, true, &failure);
    return send_whole_list(producer->send, &producer->passed, &failure, report, error);
}

void wsync_producer_decline(wsync_producer *producer, const char *reason) {
    if (producer_begin_send(producer, NULL, &(send_terms){0}, NULL, NULL) == WSYNC_OK) {
        wsync_error failure = WSYNC_ERROR_INIT;
        error_write(&failure, WSYNC_ERR_ABORTED, "%s", reason_or_default(reason));
        (void)send_whole_list(producer->send, &producer->passed, &failure, NULL, NULL);
    }
}

/* ---- Publishing tensors that come later ---- */

static wsync_status list_ahead(wsync_producer *self, const wsync_view *views, size_t count,
                               wsync_error *error) {
    TRY(producer_set_list(self, &self->passed, views, count, false, error));
    return !self->passed.given.has_ties
               ? WSYNC_OK
               : error_set(
                     error, WSYNC_ERR_UNSUPPORTED,
                     "tensors that come one at a time cannot be listed with data that they share");
}

wsync_status producer_publish_file(wsync_producer *producer, const wsync_view *views, size_t count,
                                   const tensor_file *file, const wsync_publish_options *options,
                                   offer_policy policy, wsync_report **report, wsync_error *error) {
    resources *own = &producer->resources;
    if (own->values.world_size > 1) {
        *report = NULL;
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "a producer of several ranks plans from a list of all its tensors, so it "
                         "cannot publish a checkpoint");
    }
    TRY(producer_begin_send(producer, options, &(send_terms){.policy = policy, .file = file},
                            report, error));
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = list_ahead(producer, views, count, &failure);
    transport_kind forced = own->values.transport;
    if (own->values.device == DEVICE_AUTO &&
        (forced == TRANSPORT_AUTO || transport_ops_of(forced)->needs_gpus) &&
        resources_claim_current_gpu(own, NULL) != WSYNC_OK) {
        log_write(WSYNC_LOG_DEBUG, "there is no GPU for the ring");
    }
    return send_whole_list(producer->send, &producer->passed, &failure, report, error);
}

bool producer_has_consumer_behind(wsync_producer *producer) {
    return send_has_consumer_behind(producer->send);
}

/* A failure after the offer is left for finish, which also has the report. */
static wsync_status begin_adding(wsync_producer *self, tensor_list *list,
                                 const wsync_error *failure, wsync_error *error) {
    bool has_failed = send_list(self->send, list, failure, NULL) != WSYNC_OK;
    return has_failed && !send_was_offered(self->send) ? send_close(self->send, NULL, error)
                                                       : WSYNC_OK;
}

wsync_status wsync_producer_begin(wsync_producer *producer, const wsync_publish_options *options,
                                  wsync_error *error) {
    if (producer->resources.values.world_size > 1) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "a producer of several ranks plans from a list of all its tensors; start "
                         "the update with wsync_producer_begin_listed");
    }
    TRY(producer_begin_send(producer, options, &(send_terms){0}, NULL, error));
    return begin_adding(producer, NULL, &(wsync_error)WSYNC_ERROR_INIT, error);
}

wsync_status wsync_producer_begin_listed(wsync_producer *producer, const wsync_view *views,
                                         size_t count, const wsync_publish_options *options,
                                         wsync_error *error) {
    TRY(producer_begin_send(producer, options, &(send_terms){0}, NULL, error));
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = list_ahead(producer, views, count, &failure);
    return begin_adding(producer, &producer->passed, &failure, error);
}

static bool is_adding_to_snapshot(const wsync_producer *self) {
    return self->snapshots.is_adding && !resources_is_inherited(&self->resources);
}

static wsync_status check_adding(const wsync_producer *self, wsync_error *error) {
    return !self->snapshots.are_active && send_is_adding(self->send)
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID, "no update has been begun");
}

wsync_status wsync_producer_add(wsync_producer *producer, const wsync_view *view,
                                wsync_stream stream, wsync_error *error) {
    if (is_adding_to_snapshot(producer)) {
        return snapshots_add(&producer->snapshots, view, stream, error);
    }
    TRY(check_adding(producer, error));
    return send_views(producer->send, view, stream, error);
}

wsync_status wsync_producer_finish(wsync_producer *producer, wsync_report **report,
                                   wsync_error *error) {
    if (report != NULL) {
        *report = NULL;
    }
    TRY(check_adding(producer, error));
    send_finish(producer->send);
    return send_close(producer->send, report, error);
}

void wsync_producer_abort(wsync_producer *producer, const char *reason) {
    if (is_adding_to_snapshot(producer)) {
        snapshots_abort(&producer->snapshots, reason_or_default(reason));
    } else if (check_adding(producer, NULL) == WSYNC_OK) {
        send_abort(producer->send, reason_or_default(reason));
        (void)send_close(producer->send, NULL, NULL);
    }
}

/* ---- Snapshots ---- */

static wsync_status begin_snapshot(wsync_producer *self, const wsync_publish_options *given,
                                   send_terms *terms, wsync_delivery **delivery,
                                   wsync_error *error) {
    if (delivery != NULL) {
        *delivery = NULL;
    }
    TRY(complete_terms(self, given, terms, error));
    if (terms->options.before_offer != NULL) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "before_offer needs a publish that waits: a snapshot is offered in the "
                         "background, and to every consumer");
    }
    if (terms->options.partial) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "a partial update cannot be published without waiting: a snapshot may be "
                         "skipped, and serves consumers that join late, so it must be whole");
    }
    return snapshots_begin(&self->snapshots, terms, error);
}

wsync_status wsync_producer_snapshot(wsync_producer *producer, const wsync_publish_options *options,
                                     wsync_delivery **delivery, wsync_error *error) {
    send_terms terms = {0};
    TRY(begin_snapshot(producer, options, &terms, delivery, error));
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = check_registered(producer, &failure);
    return snapshots_copy(&producer->snapshots, &producer->registered, &terms, &failure, delivery,
                          error);
}

wsync_status wsync_producer_snapshot_views(wsync_producer *producer, const wsync_view *views,
                                           size_t count, const wsync_publish_options *options,
                                           wsync_delivery **delivery, wsync_error *error) {
    send_terms terms = {0};
    TRY(begin_snapshot(producer, options, &terms, delivery, error));
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = producer_set_list(producer, &producer->passed, views, count, true, &failure);
    return snapshots_copy(&producer->snapshots, &producer->passed, &terms, &failure, delivery,
                          error);
}

wsync_status wsync_producer_begin_snapshot(wsync_producer *producer,
                                           const wsync_publish_options *options,
                                           wsync_error *error) {
    TRY(begin_snapshot(producer, options, &(send_terms){0}, NULL, error));
    return snapshots_start_adding(&producer->snapshots, error);
}

wsync_status wsync_producer_finish_snapshot(wsync_producer *producer, wsync_delivery **delivery,
                                            wsync_error *error) {
    if (delivery != NULL) {
        *delivery = NULL;
    }
    return is_adding_to_snapshot(producer)
               ? snapshots_finish(&producer->snapshots, delivery, error)
               : error_set(error, WSYNC_ERR_INVALID, "no snapshot has been begun");
}
