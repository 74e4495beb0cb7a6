#include "producer/send/quantizer.h"

#include <stdlib.h>

#include "common/memory/pinned.h"
#include "producer/producer.h"

/* Tables grow by this much, so that tensors which come one at a time seldom outgrow them. */
#define TABLE_STEP (UINT64_C(1) << 20)

static void release_table(quantizer *self, bool on_gpu) {
    char **table = &self->tables.memory[on_gpu];
    if (!on_gpu) {
        free(*table);
    } else if (*table != NULL) {
        device_ops_of(self->plan_runner.gpu)->release(self->plan_runner.gpu, *table);
        pinned_release(self->plan_runner.gpu, self->mirror);
        self->mirror = NULL;
    }
    *table = NULL;
    self->room[on_gpu] = 0;
}

void quantizer_release(quantizer *self) {
    release_table(self, false);
    release_table(self, true);
    kept_plan_destroy(&self->plan);
    plan_runner_release(&self->plan_runner);
    manifest_destroy(&self->cut);
    blob_destroy(&self->merged);
    *self = (quantizer){.plan_runner = self->plan_runner};
}

static wsync_status grow_table(wsync_producer *self, bool on_gpu, uint64_t bytes,
                               wsync_error *error) {
    quantizer *own = &self->quantizer;
    /* Lanes may still be reading the old table, and kept plans have its address. */
    TRY(plan_runner_drain(&own->plan_runner, error));
    own->plan.is_built = false;
    for (size_t i = 0; i < self->lane_count; i++) {
        self->lanes[i]->plan.is_built = false;
    }
    release_table(own, on_gpu);
    bytes = round_up(bytes, TABLE_STEP);
    void *memory = NULL;
    if (on_gpu) {
        TRY(device_ops_of(own->plan_runner.gpu)
                ->allocate(own->plan_runner.gpu, bytes, &memory, error));
    } else if ((memory = malloc(bytes)) == NULL) {
        return error_no_memory(error);
    }
    own->tables.memory[on_gpu] = memory;
    own->room[on_gpu] = bytes;
    return WSYNC_OK;
}

static wsync_status clear_table(wsync_producer *self, bool on_gpu, uint64_t bytes,
                                wsync_error *error) {
    quantizer *own = &self->quantizer;
    if (bytes == 0) {
        return WSYNC_OK;
    }
    TRY(bytes > own->room[on_gpu] ? grow_table(self, on_gpu, bytes, error) : WSYNC_OK);
    wsync_device device = on_gpu ? own->plan_runner.gpu : WSYNC_CPU;
    if (on_gpu) {
        plan_runner_follow_caller(&own->plan_runner);
    }
    return device_ops_of(device)->zero(device, own->tables.memory[on_gpu], bytes,
                                       own->plan_runner.stream, error);
}

static plan_copy measuring(const manifest *tensors, uint32_t tensor, wsync_device device,
                           plan_side floats) {
    floats.fp8.pass = FP8_MEASURE;
    return (plan_copy){.tensors = tensors,
                       .tensor = tensor,
                       .device = device,
                       .source = floats,
                       .target = plan_side_of_payload(&tensors->entries[tensor]),
                       .source_digest = COPY_NO_DIGEST,
                       .target_digest = COPY_NO_DIGEST};
}

static wsync_status plan_entry(void *context, uint32_t entry, byte_range range,
                               wsync_error *error) {
    wsync_producer *self = context;
    const source *listed = self->update.listed;
    if (listed->sent.entries[entry].holder != entry || !source_quantizes(listed, entry)) {
        return WSYNC_OK;
    }
    blocks touched;
    plan_copy copy = measuring(&listed->sent, entry, listed->views[entry].device,
                               source_side(listed, entry, &touched));
    return plan_add(&self->quantizer.plan.plan, &copy, range, error);
}

wsync_status quantizer_measure_listed(wsync_producer *self, wsync_error *error) {
    quantizer *own = &self->quantizer;
    const source *listed = self->update.listed;
    if (own->is_measured || listed->table_bytes[0] + listed->table_bytes[1] == 0) {
        return WSYNC_OK;
    }
    TRY(plan_runner_use(&own->plan_runner, self->resources.gpu, self->update.options.stream,
                        error));
    TRY(clear_table(self, false, listed->table_bytes[0], error));
    TRY(clear_table(self, true, listed->table_bytes[1], error));
    if (!own->plan.is_built || own->planned_source != listed->id) {
        own->planned_source = listed->id;
        TRY(plan_runner_keep(&own->plan_runner, &own->plan, NULL, &listed->sent, plan_entry, self,
                             error));
    }
    own->is_measured = true;
    device_trace_begin("weightsync measure");
    wsync_status status = plan_runner_replay(&own->plan_runner, &own->plan, NULL, 0, error);
    device_trace_end();
    return status;
}

wsync_status quantizer_start_one(wsync_producer *self, const wsync_view *view, wsync_stream stream,
                                 wsync_error *error) {
    /* A change of stream is ordered after all work on the last one, the lanes' packing too. */
    TRY(plan_runner_use(&self->quantizer.plan_runner, self->resources.gpu, stream, error));
    blocks all = blocks_of_shape(view->ndim, view->shape);
    return clear_table(self, view->device != WSYNC_CPU, blocks_count(&all) * sizeof(float), error);
}

wsync_status quantizer_measure_part(wsync_producer *self, uint32_t tensor, const wsync_view *view,
                                    byte_range part, wsync_error *error) {
    quantizer *own = &self->quantizer;
    plan_copy copy = measuring(self->update.tensors, tensor, view->device, plan_side_of_view(view));
    copy.source.fp8.scales = scale_tables_address(&own->tables, view->device);
    TRY(plan_add(plan_runner_start_once(&own->plan_runner, NULL), &copy, part, error));
    return plan_runner_run_once(&own->plan_runner, NULL, 0, error);
}
