#include "cli/trial/trial_peer.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>

#include <weightsync/weightsync.h>

#include "cli/interrupt.h"
#include "cli/trial/floor.h"
#include "cli/trial/model_values.h"
#include "common/device/device.h"

typedef struct peer {
    wsync_settings *configured;
    wsync_device device;
    model weights;
    wsync_producer *producer;
    wsync_consumer *consumer;
    bool attached; /* the weights are registered or bound */
} peer;

static wsync_status find_device(peer *self, peer_answer *answer, wsync_error *error) {
    int32_t wanted = settings_values(self->configured)->device;
    if (wanted == DEVICE_AUTO && device_check(WSYNC_CUDA(0), NULL) != WSYNC_OK) {
        wanted = WSYNC_CPU;
    }
    self->device = wanted == DEVICE_AUTO || wanted == DEVICE_ANY_GPU ? WSYNC_CUDA(0) : wanted;
    answer->device = self->device;
    if (self->device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    TRY(device_check(self->device, error));
    gpu_uuid uuid;
    TRY(device_gpus()->describe(self->device, &uuid, answer->device_model,
                                sizeof answer->device_model, error));
    /* Makes the context now: a trainer or an engine has one long before its first update. */
    (void)model_gpu_memory_in_use(WSYNC_CUDA_ORDINAL(self->device));
    return WSYNC_OK;
}

static wsync_status allocate(peer *self, const peer_order *order, wsync_error *error) {
    model_storage storage = order->storage;
    storage.device = self->device;
    storage.part = settings_values(self->configured)->rank;
    TRY(model_describe(&self->weights, &order->shape, &storage, error));
    TRY(model_allocate(&self->weights, error));
    /* No update has this version, and the pages are touched before anything is timed. */
    return model_fill(&self->weights, 0, error);
}

static wsync_status open_producer(peer *self, const char *endpoint, peer_answer *answer,
                                  wsync_error *error) {
    /* Rank 0 opens first, and may have chosen the port. */
    TRY(endpoint[0] ? wsync_settings_set(self->configured, "endpoint", endpoint, error) : WSYNC_OK);
    TRY(wsync_producer_open(self->configured, &self->producer, error));
    snprintf(answer->endpoint, sizeof answer->endpoint, "%s",
             wsync_producer_endpoint(self->producer));
    return WSYNC_OK;
}

static wsync_status take_report(const wsync_report *report, peer_answer *answer,
                                wsync_error *error) {
    answer->times.waiting_seconds = report->waiting_seconds;
    answer->times.planning_seconds = report->planning_seconds;
    answer->times.copying_seconds = report->copying_seconds;
    answer->bytes = report->bytes;
    answer->wire_bytes = report->wire_bytes;
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *consumer = report->consumers[i];
        if (consumer->outcome != WSYNC_COMMITTED && consumer->outcome != WSYNC_STAGED) {
            return error_set(error, WSYNC_ERR_PEER, "%s did not commit: %s", consumer->name,
                             consumer->reason);
        }
        answer->most_received = LARGER(answer->most_received, consumer->bytes);
        snprintf(answer->transport, sizeof answer->transport, "%s", consumer->transport);
        snprintf(answer->passed_over, sizeof answer->passed_over, "%s", consumer->passed_over);
    }
    return WSYNC_OK;
}

static wsync_status publish_snapshot(peer *self, const wsync_publish_options *options,
                                     int64_t start, peer_answer *answer, wsync_error *error) {
    wsync_delivery *delivery = NULL;
    TRY(wsync_producer_snapshot(self->producer, options, &delivery, error));
    answer->times.stall_seconds = clock_seconds(clock_now() - start);
    const wsync_report *report = NULL;
    wsync_status status = WSYNC_ERR_PENDING;
    while (status == WSYNC_ERR_PENDING && !interrupt_requested()) {
        status = wsync_delivery_wait(delivery, clock_seconds(WAITER_INTERVAL), &report, error);
    }
    answer->times.seconds = clock_seconds(clock_now() - start);
    if (status == WSYNC_OK) {
        status = take_report(report, answer, error);
    }
    wsync_delivery_destroy(delivery);
    return status;
}

static wsync_status publish(peer *self, const peer_order *order, peer_answer *answer,
                            wsync_error *error) {
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = order->version;
    wsync_report *report = NULL;
    int64_t start = clock_now();
    if (!self->attached) {
        TRY(wsync_producer_register(self->producer, self->weights.views, self->weights.count,
                                    error));
        self->attached = true;
    }
    if (order->snapshots) {
        return publish_snapshot(self, &options, start, answer, error);
    }
    wsync_status status = wsync_producer_publish(self->producer, &options, &report, error);
    answer->times.seconds = clock_seconds(clock_now() - start);
    if (status == WSYNC_OK) {
        status = take_report(report, answer, error);
    }
    wsync_report_destroy(report);
    return status;
}

static wsync_status apply(peer *self, double timeout, peer_answer *answer, wsync_error *error) {
    wsync_update *update = NULL;
    int64_t start = clock_now();
    TRY(wsync_consumer_poll(self->consumer, timeout, &update, error));
    if (!update) {
        return error_set(error, WSYNC_ERR_PEER, "the version that was published is not staged");
    }
    TRY(wsync_update_apply(update, NULL, error));
    answer->times.pause_seconds = clock_seconds(clock_now() - start);
    return WSYNC_OK;
}

static wsync_status receive(peer *self, const char *endpoint, peer_answer *answer,
                            wsync_error *error) {
    if (!self->attached) {
        TRY(wsync_settings_set(self->configured, "endpoint", endpoint, error));
        TRY(wsync_consumer_open(self->configured, &self->consumer, error));
        TRY(wsync_consumer_bind(self->consumer, self->weights.views, self->weights.count, 0,
                                error));
        self->attached = true;
    }
    return settings_values(self->configured)->atomic
               ? WSYNC_OK
               : apply(self, WSYNC_ACCEPT_TIMEOUT, answer, error);
}

static wsync_status run_task(peer *self, const peer_order *order, peer_answer *answer) {
    wsync_error *error = &answer->error;
    switch (order->task) {
    case PEER_FIND_DEVICE:
        return find_device(self, answer, error);
    case PEER_MEASURE_FLOOR:
        return floor_measure(self->device, order->consumer_device, order->bytes,
                             &answer->floor_seconds, error);
    case PEER_ALLOCATE:
        return allocate(self, order, error);
    case PEER_MEASURE_MEMORY:
        if (self->device != WSYNC_CPU) {
            answer->gpu_memory_in_use = model_gpu_memory_in_use(WSYNC_CUDA_ORDINAL(self->device));
        }
        return WSYNC_OK;
    case PEER_OPEN:
        return open_producer(self, order->endpoint, answer, error);
    case PEER_FILL:
        return model_fill(&self->weights, order->version, error);
    case PEER_TRANSFER:
        return self->producer ? publish(self, order, answer, error)
                              : receive(self, order->endpoint, answer, error);
    case PEER_APPLY:
        return apply(self, 0, answer, error);
    case PEER_CHECK:
        return model_check(&self->weights, order->version, error);
    }
    return error_set(error, WSYNC_ERR_INVALID, "unknown task %d", order->task);
}

void peer_serve(int socket, wsync_settings *configured) {
    peer self = {.configured = configured};
    for (;;) {
        peer_order order;
        ssize_t size = recv(socket, &order, sizeof order, 0);
        if (size < 0 && errno == EINTR) {
            continue;
        }
        if (size != (ssize_t)sizeof order) {
            break;
        }
        peer_answer answer = {.error = WSYNC_ERROR_INIT};
        answer.error.status = run_task(&self, &order, &answer);
        if (send(socket, &answer, sizeof answer, MSG_NOSIGNAL) < 0) {
            break;
        }
    }
    wsync_consumer_close(self.consumer);
    wsync_producer_close(self.producer);
    model_destroy(&self.weights);
}
