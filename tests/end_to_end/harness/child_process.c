#include "tests/end_to_end/harness/child_process.h"

#include <stdio.h>
#include <string.h>

#include "common/device/device.h"
#include "tests/end_to_end/harness/place.h"

static void note_state(child_process *self) {
    wsync_consumer *consumer = self->own.consumer;
    if (consumer) {
        self->seen.state = wsync_consumer_state(consumer, &self->seen.held);
        snprintf(self->seen.transport, sizeof self->seen.transport, "%s",
                 wsync_consumer_transport(consumer));
    }
}

void *child_process_serve(void *argument) {
    child_process *self = argument;
    for (;;) {
        while (sem_wait(&self->begun) != 0) {
        }
        if (!self->posted) {
            return NULL;
        }
        wsync_error error = WSYNC_ERROR_INIT;
        wsync_status status = self->posted(self, &error);
        self->seen.error = error;
        self->seen.error.status = status;
        note_state(self);
        sem_post(&self->ended);
    }
}

static bool observe(void *context, const wsync_progress *progress) {
    child_process *self = context;
    child_process_step *step = self->script.when_observed;
    self->seen.progress = *progress;
    bool going_on = !step || step(self, NULL) == WSYNC_OK;
    self->seen.observations++;
    return going_on;
}

wsync_status child_process_settings(child_process *self, wsync_role role, wsync_settings **made,
                                    wsync_error *error) {
    TRY(wsync_settings_create(role, made, error));
    wsync_settings_set_observer(*made, observe, self);
    TRY(wsync_settings_set(*made, "device", device_name(self->script.device).text, error));
    char text[sizeof self->script.settings];
    snprintf(text, sizeof text, "%s", self->script.settings);
    char *rest = NULL;
    for (char *key = strtok_r(text, " ", &rest); key; key = strtok_r(NULL, " ", &rest)) {
        char *equals = strchr(key, '=');
        *equals = '\0';
        TRY(wsync_settings_set(*made, key, equals + 1, error));
    }
    return WSYNC_OK;
}

wsync_status child_process_make_tensors(child_process *self, bool is_source, wsync_error *error) {
    child_process_own *own = &self->own;
    if (!own->stream) {
        TRY(place_stream_create(self->script.device, &own->stream, error));
    }
    place_release(self->script.device, own->scratch);
    own->scratch = NULL;
    oracle_destroy(&own->tensors);
    return oracle_create(&own->tensors, self->script.items, is_source, self->script.device, error);
}

wsync_status child_process_delay(child_process *self, wsync_error *error) {
    if (self->script.delay == 0) {
        return WSYNC_OK;
    }
    return place_queue_delay(self->script.device, self->own.stream, self->script.delay, error);
}

wsync_status child_process_close_handle(child_process *self, wsync_error *error) {
    (void)error;
    if (self->own.producer) {
        wsync_producer_close(self->own.producer);
    }
    if (self->own.consumer) {
        wsync_consumer_close(self->own.consumer);
    }
    self->own.producer = NULL;
    self->own.consumer = NULL;
    return WSYNC_OK;
}

wsync_status child_process_close(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    wsync_device device = self->script.device;
    TRY(child_process_close_handle(self, error));
    if (own->stream) {
        TRY(place_finish(device, own->stream, error));
        place_stream_destroy(device, own->stream);
    }
    loader_destroy(&own->loaded);
    oracle_destroy(&own->tensors);
    place_release(device, own->scratch);
    *own = (child_process_own){0};
    return WSYNC_OK;
}

wsync_status child_process_cancel(child_process *self, wsync_error *error) {
    (void)error;
    if (self->own.producer) {
        wsync_producer_cancel(self->own.producer);
    } else {
        wsync_consumer_cancel(self->own.consumer);
    }
    return WSYNC_OK;
}

wsync_status child_process_release(child_process *self, wsync_error *error) {
    return self->own.producer ? wsync_producer_release(self->own.producer, error)
                              : wsync_consumer_release(self->own.consumer, error);
}

wsync_status child_process_finish_stream(child_process *self, wsync_error *error) {
    return place_finish(self->script.device, self->own.stream, error);
}

wsync_status child_process_measure(child_process *self, wsync_error *error) {
    (void)error;
    self->seen.used = usage_now();
    return WSYNC_OK;
}
