#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/child_process.h"
#include "tests/end_to_end/harness/place.h"

wsync_status trainer_open_handle(child_process *self, wsync_error *error) {
    wsync_settings *configured = NULL;
    wsync_status status = child_process_settings(self, WSYNC_ROLE_PRODUCER, &configured, error);
    if (status == WSYNC_OK) {
        status = wsync_producer_open(configured, &self->own.producer, error);
    }
    wsync_settings_destroy(configured);
    TRY(status);
    snprintf(self->seen.endpoint, sizeof self->seen.endpoint, "%s",
             wsync_producer_endpoint(self->own.producer));
    return WSYNC_OK;
}

wsync_status trainer_remake_tensors(child_process *self, wsync_error *error) {
    return child_process_make_tensors(self, true, error);
}

wsync_status trainer_open(child_process *self, wsync_error *error) {
    TRY(trainer_remake_tensors(self, error));
    return trainer_open_handle(self, error);
}

void trainer_note_report(child_process *self, const wsync_report *report) {
    child_process_seen *seen = &self->seen;
    seen->has_report = report != NULL;
    seen->report = report ? *report : (wsync_report){0};
    for (size_t i = 0; report && i < SMALLER(report->consumer_count, MOST_ENTRIES); i++) {
        const wsync_consumer_report *from = report->consumers[i];
        consumer_entry *to = &seen->entries[i];
        *to = (consumer_entry){
            .outcome = from->outcome, .status = from->status, .bytes = from->bytes};
        snprintf(to->name, sizeof to->name, "%s", from->name);
        snprintf(to->reason, sizeof to->reason, "%s", from->reason);
        snprintf(to->transport, sizeof to->transport, "%s", from->transport);
        snprintf(to->passed_over, sizeof to->passed_over, "%s", from->passed_over);
        snprintf(to->why_full, sizeof to->why_full, "%s", from->why_full);
    }
}

static void take_report(child_process *self, wsync_report *report) {
    trainer_note_report(self, report);
    wsync_report_destroy(report);
}

static wsync_publish_options options_of(const child_process *self) {
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = self->script.version;
    options.stream = self->own.stream;
    options.partial = self->script.partial;
    return options;
}

wsync_status trainer_register(child_process *self, wsync_error *error) {
    const oracle *tensors = &self->own.tensors;
    return wsync_producer_register(self->own.producer, tensors->views, tensors->count, error);
}

wsync_status trainer_unregister(child_process *self, wsync_error *error) {
    return wsync_producer_unregister(self->own.producer, error);
}

wsync_status trainer_begin(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    if (!own->scratch) {
        TRY(place_allocate(self->script.device, own->tensors.arena_bytes, &own->scratch, error));
    }
    TRY(oracle_stage(&own->tensors, self->script.version, error));
    TRY(child_process_delay(self, error));
    own->added = 0;
    wsync_publish_options options = options_of(self);
    if (!self->script.lists_ahead) {
        return wsync_producer_begin(own->producer, &options, error);
    }
    wsync_view *views = calloc(own->tensors.count + 1, sizeof(*views));
    for (size_t i = 0; i < own->tensors.count; i++) {
        views[i] = own->tensors.views[i];
        views[i].data = NULL;
    }
    wsync_status status =
        wsync_producer_begin_listed(own->producer, views, own->tensors.count, &options, error);
    free(views);
    return status;
}

wsync_status trainer_add_next(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    size_t index = own->added++;
    wsync_view view = own->tensors.views[index];
    extent bytes = extent_of(&view);
    if (bytes.size > 0) {
        TRY(place_queue_copy(view.device, own->scratch,
                             oracle_staged(&own->tensors, index) + bytes.lowest, bytes.size,
                             own->stream, error));
        view.data = own->scratch - bytes.lowest;
    }
    return wsync_producer_add(own->producer, &view, own->stream, error);
}

wsync_status trainer_finish(child_process *self, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    while (status == WSYNC_OK && self->own.added < self->own.tensors.count) {
        status = trainer_add_next(self, error);
    }
    wsync_report *report = NULL;
    wsync_status finished = wsync_producer_finish(self->own.producer, &report, error);
    take_report(self, report);
    if (status != WSYNC_OK && finished != status) {
        return error_set(error, WSYNC_ERR_INVALID, "add gave %s, but finish gave %s",
                         wsync_status_name(status), wsync_status_name(finished));
    }
    return finished;
}

static wsync_status publish_whole(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    if (self->script.in == IN_REGISTER) {
        TRY(trainer_register(self, error));
    }
    TRY(oracle_stage(&own->tensors, self->script.version, error));
    TRY(child_process_delay(self, error));
    TRY(oracle_queue_write(&own->tensors, own->stream, error));
    wsync_publish_options options = options_of(self);
    wsync_report *report = NULL;
    wsync_status status =
        self->script.in == IN_REGISTER
            ? wsync_producer_publish(own->producer, &options, &report, error)
            : wsync_producer_publish_views(own->producer, own->tensors.views, own->tensors.count,
                                           &options, &report, error);
    take_report(self, report);
    /* As the next training step would; on another stream, so that a read still queued shows. */
    TRY(oracle_write(&own->tensors, POISON, error));
    return status;
}

wsync_status trainer_publish(child_process *self, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    if (self->script.in == IN_ADD) {
        TRY(trainer_begin(self, error));
        status = trainer_finish(self, error);
    } else {
        status = publish_whole(self, error);
    }
    TRY(place_finish(self->script.device, self->own.stream, error));
    return status;
}
