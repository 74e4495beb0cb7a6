#include "common/copy/plan_runner.h"

#include "common/base/log.h"

void plan_runner_init(plan_runner *self, bool packs, const settings *values, waiter *cancel,
                      copy_pool *pool) {
    *self =
        (plan_runner){.packs = packs, .timeout = values->timeout, .cancel = cancel, .pool = pool};
}

static void destroy_fences(wsync_device gpu, device_fence **fences, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (fences[i] != NULL) {
            device_ops_of(gpu)->fence_destroy(gpu, fences[i]);
        }
    }
}

void plan_runner_release(plan_runner *self) {
    destroy_fences(self->gpu, &self->drained, 1);
    destroy_fences(self->gpu, self->bounce_fences, COUNT_OF(self->bounce_fences));
    block_free(&self->bounce);
    digests_destroy(&self->digests);
    plan_destroy(&self->once);
    *self = (plan_runner){
        .packs = self->packs, .timeout = self->timeout, .cancel = self->cancel, .pool = self->pool};
}

static wsync_status record(plan_runner *self, device_fence **fence, wsync_error *error) {
    const device_ops *ops = device_ops_of(self->gpu);
    if (*fence == NULL) {
        TRY(ops->fence_create(self->gpu, fence, error));
    }
    return ops->fence_record(self->gpu, *fence, self->stream, error);
}

wsync_status plan_runner_use(plan_runner *self, wsync_device gpu, wsync_stream stream,
                             wsync_error *error) {
    if (self->has_queued && stream != self->stream) {
        TRY(record(self, &self->drained, error));
        TRY(device_gpus()->stream_wait(self->gpu, stream, self->drained, error));
    }
    self->gpu = gpu != WSYNC_CPU ? gpu : self->gpu;
    self->stream = stream;
    return WSYNC_OK;
}

void plan_runner_follow_caller(plan_runner *self) {
    self->has_queued = self->gpu != WSYNC_CPU;
}

void plan_runner_assume_drained(plan_runner *self) {
    self->has_queued = false;
    digests_merge(&self->digests);
}

static wsync_status drain(plan_runner *self, waiter *cancel, wsync_error *error) {
    if (self->has_queued) {
        TRY(record(self, &self->drained, error));
        TRY(device_wait(self->gpu, self->drained, self->timeout, cancel, error));
    }
    plan_runner_assume_drained(self);
    return WSYNC_OK;
}

wsync_status plan_runner_drain(plan_runner *self, wsync_error *error) {
    return drain(self, self->cancel, error);
}

wsync_status plan_runner_await_caller(plan_runner *self, wsync_device gpu, wsync_stream stream,
                                      wsync_error *error) {
    TRY(plan_runner_use(self, gpu, stream, error));
    plan_runner_follow_caller(self);
    return plan_runner_drain(self, error);
}

void plan_runner_drain_after_failure(plan_runner *self) {
    wsync_error error = WSYNC_ERROR_INIT;
    if (drain(self, NULL, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_ERROR, "copies may still be queued on %s: %s",
                  device_name(self->gpu).text, error.message);
    }
}

wsync_status plan_runner_fetch_digests(plan_runner *self, wsync_error *error) {
    self->has_queued = self->has_queued || self->digests.gpu_count > 0;
    return self->digests.gpu_count > 0 ? digests_fetch(&self->digests, self->stream, error)
                                       : WSYNC_OK;
}

wsync_status plan_runner_record_fence(plan_runner *self, chunk_fences *fences, uint64_t chunk,
                                      wsync_error *error) {
    size_t at = chunk % SETTINGS_MAX_SLOTS;
    fences->is_set[at] = self->has_queued;
    if (!self->has_queued) {
        return WSYNC_OK;
    }
    fences->gpu = self->gpu;
    return record(self, &fences->fences[at], error);
}

wsync_status chunk_fences_passed(const chunk_fences *self, uint64_t chunk, bool *passed,
                                 wsync_error *error) {
    size_t at = chunk % SETTINGS_MAX_SLOTS;
    *passed = !self->is_set[at];
    return *passed
               ? WSYNC_OK
               : device_ops_of(self->gpu)->fence_query(self->gpu, self->fences[at], passed, error);
}

void chunk_fences_destroy(chunk_fences *self) {
    destroy_fences(self->gpu, self->fences, COUNT_OF(self->fences));
    *self = (chunk_fences){0};
}

static void release_upload(kept_plan *self) {
    if (self->uploaded != NULL) {
        device_ops_of(self->gpu)->release(self->gpu, self->uploaded);
        self->uploaded = NULL;
    }
}

void kept_plan_destroy(kept_plan *self) {
    release_upload(self);
    plan_destroy(&self->plan);
    *self = (kept_plan){0};
}

/* Freeing GPU memory waits for the whole device, so a plan's is kept for as long as it fits. */
static wsync_status upload(plan_runner *self, kept_plan *built, wsync_error *error) {
    const copy_table *table = &built->plan.gpu_table;
    if (table->size > 0) {
        const device_ops *ops = device_ops_of(self->gpu);
        /* A copy from unpinned memory waits for the stream, with no deadline of its own. */
        plan_runner_follow_caller(self);
        TRY(plan_runner_drain(self, error));
        if (built->uploaded == NULL || built->room < table->size) {
            release_upload(built);
            built->gpu = self->gpu;
            built->room = round_up(table->size, 1 << 20);
            TRY(ops->allocate(self->gpu, built->room, &built->uploaded, error));
        }
        self->has_queued = true;
        TRY(ops->copy(self->gpu, built->uploaded, table->bytes, table->size, self->stream, error));
    }
    return WSYNC_OK;
}

wsync_status plan_runner_keep(plan_runner *self, kept_plan *kept, const chunk_ring *over,
                              const manifest *tensors, plan_visitor add, void *context,
                              wsync_error *error) {
    kept->is_built = false;
    plan_reset(&kept->plan, over != NULL && over->device != WSYNC_CPU);
    size_t cursor = 0;
    for (uint64_t chunk = 0; chunk < ring_chunk_count(over, tensors->payload_bytes); chunk++) {
        byte_range range = ring_chunk_range(over, chunk, tensors->payload_bytes);
        TRY(plan_visit(tensors, &cursor, range, add, context, error));
        TRY(plan_cut(&kept->plan, error));
    }
    TRY(plan_finish(&kept->plan, error));
    TRY(upload(self, kept, error));
    kept->is_built = true;
    return WSYNC_OK;
}

/* A plan as one run sees it. */
typedef struct plan_run {
    const plan *plan;
    const void *uploaded;
    uint32_t offset; /* which of its copies' offsets */
} plan_run;

/* `base` is where the payload's offset 0 would be. */
static copy_launch launch_of(const plan_runner *self, const copy_table *table,
                             const plan_step *step, uint64_t base, uint32_t offset) {
    return (copy_launch){.table = table,
                         .batch = step->batch,
                         .source_base = self->packs ? 0 : base,
                         .target_base = self->packs ? base : 0,
                         .shift_start = table->shift_start + offset * sizeof(copy_shift)};
}

static wsync_status run_on_host(plan_runner *self, const plan_run *job, const plan_step *step,
                                uint64_t base, wsync_error *error) {
    copy_launch launch = launch_of(self, &job->plan->host_table, step, base, job->offset);
    launch.digests = self->digests.count > 0 ? self->digests.sums : NULL;
    return device_ops_of(WSYNC_CPU)->launch(WSYNC_CPU, &launch, self->pool, NULL, error);
}

static wsync_status run_on_gpu(plan_runner *self, const plan_run *job, const plan_step *step,
                               uint64_t base, wsync_error *error) {
    copy_launch launch = launch_of(self, &job->plan->gpu_table, step, base, job->offset);
    launch.uploaded = job->uploaded;
    if (digests_outgrow_gpu(&self->digests)) {
        TRY(plan_runner_fetch_digests(self, error));
        TRY(plan_runner_drain(self, error));
    }
    self->has_queued = true;
    if (self->digests.count > 0) {
        TRY(digests_on_gpu(&self->digests, self->gpu, self->stream, &launch.digests, error));
    }
    return device_ops_of(self->gpu)->launch(self->gpu, &launch, NULL, self->stream, error);
}

/* `in_ring` is the start of the step's range, on the GPU. */
static wsync_status run_bounced(plan_runner *self, const plan_run *job, const plan_step *step,
                                char *in_ring, wsync_error *error) {
    TRY(block_allocate_pinned(&self->bounce, self->gpu, 2 * PLAN_BOUNCE_BYTES, error));
    const device_ops *ops = device_ops_of(self->gpu);
    unsigned turn = self->bounce_turn++ % 2;
    char *half = self->bounce.data + turn * PLAN_BOUNCE_BYTES;
    device_fence **fence = &self->bounce_fences[turn];
    uint64_t base = (uintptr_t)half - step->range.begin;
    uint64_t size = step->range.end - step->range.begin;
    self->has_queued = true;
    if (self->packs) {
        if (*fence != NULL) {
            TRY(device_wait(self->gpu, *fence, self->timeout, self->cancel, error));
        }
        TRY(run_on_host(self, job, step, base, error));
        TRY(ops->copy(self->gpu, in_ring, half, size, self->stream, error));
        return record(self, fence, error);
    }
    TRY(ops->copy(self->gpu, half, in_ring, size, self->stream, error));
    TRY(record(self, fence, error));
    TRY(device_wait(self->gpu, *fence, self->timeout, self->cancel, error));
    return run_on_host(self, job, step, base, error);
}

/* Runs part number `part` of a plan. */
static wsync_status run(plan_runner *self, const plan_run *job, size_t part, chunk_ring *over,
                        uint64_t chunk, wsync_error *error) {
    const plan *steps = job->plan;
    uint64_t begin = over != NULL ? chunk * over->chunk_bytes : 0;
    char *slot = over != NULL ? ring_slot(over, chunk) : NULL;
    for (size_t i = part > 0 ? steps->chunk_ends[part - 1] : 0; i < steps->chunk_ends[part]; i++) {
        const plan_step *step = &steps->steps[i];
        if (step->on_gpu) {
            uint64_t address = 0;
            TRY(over != NULL ? ring_slot_on_gpu(over, chunk, self->gpu, &address, error)
                             : WSYNC_OK);
            TRY(run_on_gpu(self, job, step, address - begin, error));
        } else if (over != NULL && over->device != WSYNC_CPU) {
            TRY(run_bounced(self, job, step, slot + (step->range.begin - begin), error));
        } else {
            TRY(run_on_host(self, job, step, (uintptr_t)slot - begin, error));
        }
    }
    return WSYNC_OK;
}

wsync_status plan_runner_replay(plan_runner *self, const kept_plan *kept, chunk_ring *over,
                                uint64_t chunk, wsync_error *error) {
    return plan_runner_replay_at(self, kept, 0, over, chunk, error);
}

wsync_status plan_runner_replay_at(plan_runner *self, const kept_plan *kept, uint32_t offset,
                                   chunk_ring *over, uint64_t chunk, wsync_error *error) {
    return run(self, &(plan_run){&kept->plan, kept->uploaded, offset}, chunk, over, chunk, error);
}

plan *plan_runner_start_once(plan_runner *self, const chunk_ring *over) {
    plan_reset(&self->once, over != NULL && over->device != WSYNC_CPU);
    return &self->once;
}

wsync_status plan_runner_run_once(plan_runner *self, chunk_ring *over, uint64_t chunk,
                                  wsync_error *error) {
    TRY(plan_cut(&self->once, error));
    return run(self, &(plan_run){.plan = &self->once}, 0, over, chunk, error);
}
