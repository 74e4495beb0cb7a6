/* Decoding a chunk's patch, applying it to the destinations, and rereading them. */
#include <stdlib.h>

#include "common/tensor/view.h"
#include "consumer/output/apply.h"

/* One run of the chunk, on its way to one destination. */
typedef struct delivery {
    const manifest *stream;
    byte_range chunk;
    const delta_run *run;
    uint32_t entry;
    uint32_t destination;
    uint32_t digest;
} delivery;

static delta_target target_of(const delivery *job, const wsync_view *view) {
    region part = manifest_region(job->stream, job->entry);
    region held = region_of_view(view);
    uint64_t skipped =
        job->chunk.begin + job->run->offset - job->stream->entries[job->entry].offset;
    delta_target target = {*job->run, (uintptr_t)view->data, skipped / job->run->width, 0, {0},
                           {0}};
    int64_t row_major = 1;
    for (int axis = part.ndim - 1; axis >= 0; axis--) {
        target.shape[axis] = part.shape[axis];
        target.strides[axis] = view->strides != NULL ? view->strides[axis] : row_major;
        target.address += (uint64_t)(part.offset[axis] - held.offset[axis]) *
                          (uint64_t)target.strides[axis] * job->run->width;
        row_major *= held.shape[axis];
    }
    target.ndim = strides_are_row_major(part.ndim, part.shape, target.strides) ? 0 : part.ndim;
    return target;
}

static wsync_status deliver(wsync_consumer *consumer, const delivery *job, wsync_error *error) {
    const wsync_view *view = &consumer->binding.list.views[job->destination];
    /* Added tensors are matched only as they come, so the claim could not speak for them. */
    if (view->dtype != job->stream->entries[job->entry].dtype ||
        (uintptr_t)view->data % job->run->width != 0 ||
        !region_contains(region_of_view(view), manifest_region(job->stream, job->entry))) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "the producer sent a delta for %.300s, which cannot be patched",
                         view->name);
    }
    if (consumer->binding.assignments[job->destination].stores) {
        patching *self = &consumer->patching;
        target_list *list = view->device == WSYNC_CPU ? &self->on_host : &self->on_gpu;
        if (!array_reserve(&list->targets, &list->capacity, list->count + 1,
                           sizeof(delta_target))) {
            return error_no_memory(error);
        }
        list->targets[list->count++] = target_of(job, view);
    }
    plan_copy reread = {.tensors = job->stream,
                        .tensor = job->entry,
                        .device = view->device,
                        .source = plan_side_of_view(view),
                        .target = plan_side_of_view(view),
                        .source_digest = job->digest,
                        .target_digest = COPY_NO_DIGEST};
    return plan_add(&consumer->plan_runner.once, &reread, job->chunk, error);
}

/* As in unpacking, only a want's first use counts as received; patching_record compares the
 * rest. */
static wsync_status deliver_piece(wsync_update *update, uint32_t served, delivery job,
                                  wsync_error *error) {
    const assembly *wanted = &update->consumer->assembly;
    uint32_t first = wanted->first_uses[served];
    for (uint32_t i = first; i != NO_TENSOR; i = wanted->uses[i].next) {
        job.destination = wanted->uses[i].destination;
        job.digest =
            i == first ? digest_as_received(update, served) : digest_as_held(job.destination);
        TRY(deliver(update->consumer, &job, error));
    }
    return WSYNC_OK;
}

static wsync_status deliver_tensor(wsync_update *update, delivery job, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    for (; job.entry != NO_TENSOR; job.entry = job.stream->entries[job.entry].next_tied) {
        job.digest = digest_as_received(update, job.entry);
        job.destination = binding_next(&consumer->binding, job.entry, NO_TENSOR);
        TRY(job.destination != NO_TENSOR ? deliver(consumer, &job, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

static wsync_status decode(wsync_consumer *consumer, connection *from, byte_range range,
                           wsync_error *error) {
    patching *self = &consumer->patching;
    connection_progress *at = &from->at;
    TRY(delta_layout_build(&self->layout, at->stream, &at->delta_cursor, range, error));
    /* The GPU may still be reading the last chunk's changes. */
    TRY(plan_runner_drain(&consumer->plan_runner, error));
    TRY(delta_buffer_reserve(&self->room, consumer->binding.list.gpu, self->layout.tiles,
                             range.end - range.begin, error));
    return delta_decode(
        &self->codec, &self->layout,
        (span){ring_slot(at->route->ring, at->started - 1), connection_patch_bytes(from)},
        consumer->resources.pool, self->room.on_host, error);
}

wsync_status patching_apply(wsync_update *update, connection *from, byte_range range,
                            wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    patching *self = &consumer->patching;
    plan_runner *reader = &consumer->plan_runner;
    TRY(decode(consumer, from, range, error));
    self->on_host.count = self->on_gpu.count = 0;
    (void)plan_runner_start_once(reader, NULL);
    for (size_t i = 0; i < self->layout.count; i++) {
        delivery job = {from->at.stream,         range, &self->layout.runs[i],
                        self->layout.entries[i], 0,     0};
        TRY(update->is_assembled ? deliver_piece(update, from->pieces->wants[job.entry], job, error)
                                 : deliver_tensor(update, job, error));
    }
    if (self->on_gpu.count > 0) {
        delta_patch patch = {self->on_gpu.targets, self->on_gpu.count, self->room.on_gpu};
        plan_runner_follow_caller(reader);
        TRY(device_gpus()->apply_changes(reader->gpu, &patch, reader->stream, error));
    }
    delta_apply_on_cpu(
        &(delta_patch){self->on_host.targets, self->on_host.count, self->room.on_host},
        consumer->resources.pool);
    return plan_runner_run_once(reader, NULL, 0, error);
}

void patching_release(patching *self) {
    delta_layout_destroy(&self->layout);
    delta_codec_destroy(&self->codec);
    delta_buffer_destroy(&self->room);
    free(self->on_host.targets);
    free(self->on_gpu.targets);
    self->on_host = self->on_gpu = (target_list){0};
}
