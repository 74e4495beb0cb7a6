#include "consumer/output/delta_writer.h"

#include <stdlib.h>

#include "common/tensor/view.h"

/* The bytes of one piece within the chunk. */
typedef struct piece_run {
    const manifest *pieces;
    uint32_t piece;
    region part;
    byte_range chunk;
    const delta_run *run;
} piece_run;

wsync_status delta_writer_start(delta_writer *self, size_t source_count, wsync_error *error) {
    if (!array_reserve(&self->cursors, &self->cursor_capacity, source_count, sizeof(size_t))) {
        return error_no_memory(error);
    }
    memset(self->cursors, 0, source_count * sizeof(size_t));
    return WSYNC_OK;
}

static delta_target target_of(const piece_run *changed, const wsync_view *view) {
    const delta_run *run = changed->run;
    region part = changed->part;
    region held = region_of_view(view);
    uint64_t skipped =
        changed->chunk.begin + run->offset - changed->pieces->entries[changed->piece].offset;
    delta_target found = {*run, (uintptr_t)view->data, skipped / run->width, 0, {0}, {0}};
    int64_t row_major = 1;
    for (int axis = part.ndim - 1; axis >= 0; axis--) {
        found.shape[axis] = part.shape[axis];
        found.strides[axis] = view->strides != NULL ? view->strides[axis] : row_major;
        found.address += (uint64_t)(part.offset[axis] - held.offset[axis]) *
                         (uint64_t)found.strides[axis] * run->width;
        row_major *= held.shape[axis];
    }
    found.ndim = strides_are_row_major(part.ndim, part.shape, found.strides) ? 0 : part.ndim;
    return found;
}

static wsync_status add_target(delta_writer *self, const piece_run *changed, const wsync_view *view,
                               bool stores, wsync_error *error) {
    /* An iterator's tensors are matched only as they come, after the delta was asked for. */
    if (view->dtype != changed->pieces->entries[changed->piece].dtype ||
        (uintptr_t)view->data % changed->run->width != 0 ||
        !region_contains(region_of_view(view), changed->part)) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "the producer sent a delta for %.300s, which cannot take one", view->name);
    }
    delta_targets *list = view->device == WSYNC_CPU ? &self->on_host : &self->on_gpu;
    if (!array_reserve(&list->targets, &list->capacity, list->count + 1, sizeof(delta_target))) {
        return error_no_memory(error);
    }
    list->targets[list->count] = target_of(changed, view);
    list->count += stores;
    return WSYNC_OK;
}

/* A want's first use gives the digest that is compared with the producer's. The other uses are
 * compared with the first when the update ends. */
static wsync_status add_uses(delta_writer *self, const read_state *state, const binding *bound,
                             const piece_run *changed, uint32_t wanted, plan *rereading,
                             wsync_error *error) {
    FOR_USES(i, &state->wants, wanted) {
        uint32_t destination = state->wants.uses[i].destination;
        const wsync_view *view = &bound->list.views[destination];
        TRY(add_target(self, changed, view, bound->assignments[destination].stores, error));
        bool is_first = i == state->wants.links[wanted].first_use;
        plan_copy reread = {.tensors = changed->pieces,
                            .tensor = changed->piece,
                            .device = view->device,
                            .source = plan_side_of_view(view),
                            .target = plan_side_of_view(view),
                            .source_digest = is_first ? digest_of_want(state, wanted) : destination,
                            .target_digest = COPY_NO_DIGEST,
                            .offsets = {changed->part.offset, 1, 0}};
        TRY(plan_add(rereading, &reread, changed->chunk, error));
    }
    return WSYNC_OK;
}

static wsync_status decode(delta_writer *self, const read_state *state, wsync_device gpu,
                           size_t source, wsync_error *error) {
    const input_chunk *chunk = &state->positions[source].chunk;
    TRY(delta_layout_build(&self->layout, state->input->sources[source].pieces,
                           &self->cursors[source], chunk->range, error));
    /* The GPU may still be reading the last chunk's changes. */
    TRY(plan_runner_drain(state->runner, error));
    TRY(delta_buffer_reserve(&self->changes, gpu, self->layout.tiles,
                             chunk->range.end - chunk->range.begin, error));
    return delta_decode(&self->codec, &self->layout, chunk->delta, state->runner->pool,
                        self->changes.on_host, error);
}

wsync_status delta_writer_apply(delta_writer *self, const read_state *state, const binding *bound,
                                size_t source, wsync_error *error) {
    const input_source *from = &state->input->sources[source];
    plan_runner *runner = state->runner;
    TRY(decode(self, state, bound->list.gpu, source, error));
    self->on_host.count = self->on_gpu.count = 0;
    plan *rereading = plan_runner_start_once(runner, NULL);
    for (size_t i = 0; i < self->layout.count; i++) {
        piece_run changed = {from->pieces, self->layout.entries[i],
                             source_region(from, self->layout.entries[i]),
                             state->positions[source].chunk.range, &self->layout.runs[i]};
        TRY(add_uses(self, state, bound, &changed, source_want(from, changed.piece), rereading,
                     error));
    }
    if (self->on_gpu.count > 0) {
        delta_application on_gpu = {self->on_gpu.targets, self->on_gpu.count, self->changes.on_gpu};
        plan_runner_follow_caller(runner);
        TRY(device_gpus()->apply_changes(runner->gpu, &on_gpu, runner->stream, error));
    }
    delta_apply_on_cpu(
        &(delta_application){self->on_host.targets, self->on_host.count, self->changes.on_host},
        runner->pool);
    return plan_runner_run_once(runner, NULL, 0, error);
}

void delta_writer_free_memory(delta_writer *self) {
    delta_layout_destroy(&self->layout);
    delta_codec_destroy(&self->codec);
    delta_buffer_destroy(&self->changes);
    free(self->cursors);
    free(self->on_host.targets);
    free(self->on_gpu.targets);
    *self = (delta_writer){0};
}
