#include "cli/trial/trial.h"

#include <stdio.h>

#include "cli/interrupt.h"
#include "cli/trial/local_job.h"
#include "common/base/memory.h"
#include "common/device/device.h"

/* Consumers get this long to reach their poll before a warm update is published. */
#define HEAD_START (5 * MILLISECOND)

wsync_status trial_configure(trial *self, const options *given, wsync_error *error) {
    self->producers = 1;
    TRY(options_settings(given, WSYNC_ROLE_PRODUCER, &self->producer_settings, error));
    TRY(options_settings(given, WSYNC_ROLE_CONSUMER, &self->consumer_settings, error));
    wsync_settings_set_observer(self->producer_settings, interrupt_observer, NULL);
    wsync_settings_set_observer(self->consumer_settings, interrupt_observer, NULL);
    if (options_has(given, "endpoint")) {
        return WSYNC_OK;
    }
    return wsync_settings_set(self->producer_settings, "endpoint", local_job_endpoint().name,
                              error);
}

static void order_consumers(trial *self, peer_task task) {
    self->order.task = task;
    team_order(&self->peers, self->producers, self->peers.count, &self->order);
}

static wsync_status ask_ranks(trial *self, size_t first, size_t end, peer_task task,
                              wsync_error *error) {
    self->order.task = task;
    team_order(&self->peers, first, end, &self->order);
    return team_wait(&self->peers, error);
}

static wsync_status ask_producer(trial *self, peer_task task, wsync_error *error) {
    return ask_ranks(self, 0, self->producers, task, error);
}

static wsync_status ask_everyone(trial *self, peer_task task, wsync_error *error) {
    order_consumers(self, task);
    return ask_producer(self, task, error);
}

static const peer_answer *producer_answer(const trial *self) {
    return &self->peers.members[0].answer;
}

static const peer_answer *consumer_answer(const trial *self) {
    return &self->peers.members[self->producers].answer;
}

static void take_device(trial_end *end, const peer_answer *answer) {
    end->device = answer->device;
    snprintf(end->device_model, sizeof end->device_model, "%s", answer->device_model);
}

wsync_status trial_start(trial *self, wsync_error *error) {
    self->consumers = settings_values(self->producer_settings)->consumers;
    if (self->consumers < 1 || self->consumers > TEAM_MOST_CONSUMERS) {
        return error_usage(error, "this command starts from 1 to %d consumers, not %zu",
                           TEAM_MOST_CONSUMERS, self->consumers);
    }
    team_plan plan = {self->producers, self->consumers, self->is_tensor_parallel};
    TRY(team_start(&self->peers, self->producer_settings, self->consumer_settings, plan, error));
    TRY(ask_everyone(self, PEER_FIND_DEVICE, error));
    take_device(&self->producer, producer_answer(self));
    take_device(&self->consumer, consumer_answer(self));
    return WSYNC_OK;
}

static wsync_status measure_model(trial *self, const model_shape *shape,
                                  const model_storage *storage, wsync_error *error) {
    model listed = {0};
    wsync_status status = model_describe(&listed, shape, storage, error);
    self->tensors = listed.count;
    self->bytes = listed.elements * wsync_dtype_bits(storage->dtype) / 8;
    model_destroy(&listed);
    return status;
}

wsync_status trial_floor(trial *self, const model_shape *shape, wsync_device target,
                         double *seconds, wsync_error *error) {
    TRY(measure_model(self, shape, &(model_storage){.dtype = WSYNC_BFLOAT16}, error));
    self->order.bytes = self->bytes;
    self->order.consumer_device = target;
    TRY(ask_ranks(self, 0, 1, PEER_MEASURE_FLOOR, error));
    *seconds = producer_answer(self)->floor_seconds;
    return WSYNC_OK;
}

wsync_status trial_load(trial *self, const model_shape *shape, const model_storage *source,
                        double *floor_seconds, wsync_error *error) {
    model_storage target = {.dtype = WSYNC_BFLOAT16, .fp8_source = source->dtype};
    TRY(measure_model(self, shape, &target, error));
    memcpy(target.fp8, settings_values(self->producer_settings)->fp8, sizeof target.fp8);
    if (floor_seconds) {
        TRY(trial_floor(self, shape, self->consumer.device, floor_seconds, error));
    }
    self->order.shape = *shape;
    self->order.storage = target;
    self->order.storage.cut = self->is_tensor_parallel ? MODEL_TENSOR_PARALLEL : MODEL_WHOLE;
    self->order.storage.parts = (int64_t)self->consumers;
    order_consumers(self, PEER_ALLOCATE);
    self->order.storage = *source;
    self->order.storage.cut = self->producers > 1 ? MODEL_BY_ROWS : MODEL_WHOLE;
    self->order.storage.parts = (int64_t)self->producers;
    TRY(ask_producer(self, PEER_ALLOCATE, error));

    TRY(ask_everyone(self, PEER_MEASURE_MEMORY, error));
    self->producer.gpu_memory_before = producer_answer(self)->gpu_memory_in_use;
    self->consumer.gpu_memory_before = consumer_answer(self)->gpu_memory_in_use;

    TRY(ask_ranks(self, 0, 1, PEER_OPEN, error));
    snprintf(self->order.endpoint, sizeof self->order.endpoint, "%s",
             producer_answer(self)->endpoint);
    return ask_ranks(self, 1, self->producers, PEER_OPEN, error);
}

/* One consumer at a time, since they share a device; but the ranks of a replica wait for each
 * other. */
static wsync_status apply_staged(trial *self, update_times *times, wsync_error *error) {
    size_t together = self->is_tensor_parallel ? self->consumers : 1;
    for (size_t i = self->producers; i < self->peers.count; i += together) {
        TRY(ask_ranks(self, i, i + together, PEER_APPLY, error));
    }
    for (size_t i = self->producers; i < self->peers.count; i++) {
        times->pause_seconds =
            LARGER(times->pause_seconds, self->peers.members[i].answer.times.pause_seconds);
    }
    return WSYNC_OK;
}

wsync_status trial_update(trial *self, int64_t version, peer_answer *result, wsync_error *error) {
    bool warm = self->order.version != 0;
    self->order.version = version;
    TRY(ask_producer(self, PEER_FILL, error));
    order_consumers(self, PEER_TRANSFER);
    if (warm) {
        clock_sleep(HEAD_START);
    }
    TRY(ask_producer(self, PEER_TRANSFER, error));
    *result = *producer_answer(self);
    for (size_t rank = 1; rank < self->producers; rank++) {
        result->times.seconds =
            LARGER(result->times.seconds, self->peers.members[rank].answer.times.seconds);
    }
    if (settings_values(self->consumer_settings)->atomic) {
        TRY(apply_staged(self, &result->times, error));
    }
    order_consumers(self, PEER_CHECK);
    return team_wait(&self->peers, error);
}

wsync_status trial_extra_gpu_memory(trial *self, int64_t *bytes, wsync_error *error) {
    TRY(ask_everyone(self, PEER_MEASURE_MEMORY, error));
    *bytes = (int64_t)(producer_answer(self)->gpu_memory_in_use - self->producer.gpu_memory_before);
    if (self->consumer.device != self->producer.device) {
        *bytes +=
            (int64_t)(consumer_answer(self)->gpu_memory_in_use - self->consumer.gpu_memory_before);
    }
    return WSYNC_OK;
}

void trial_close(trial *self) {
    team_stop(&self->peers);
    wsync_settings_destroy(self->consumer_settings);
    wsync_settings_destroy(self->producer_settings);
}

trial_label trial_describe_end(const trial_end *end) {
    trial_label label;
    snprintf(label.text, sizeof label.text, end->device == WSYNC_CPU ? "%s" : "%s (%s)",
             device_name(end->device).text, end->device_model);
    return label;
}
