#include "consumer/atomic/spare_writer.h"

#include <stdlib.h>

#include "common/transport/transport.h"
#include "consumer/input/producer_input.h"

wsync_status engine_target_copy(engine_target *self, const target *from, wsync_error *error) {
    const manifest *patterns = &from->selection.patterns;
    const view_list *bound = &from->binding.list;
    self->flags = from->binding.flags;
    for (size_t i = 0; i < patterns->count; i++) {
        TRY(name_filter_add(&self->selection, manifest_name_span(patterns, i), error));
    }
    return view_list_create(&self->destinations, bound->views, bound->described.count, true, error);
}

void engine_target_destroy(engine_target *self) {
    view_list_destroy(&self->destinations);
    name_filter_destroy(&self->selection);
    *self = (engine_target){0};
}

wsync_status spare_writer_open(spare_writer *self, const wsync_settings *chosen,
                               wsync_observer observer, void *context, wsync_error *error) {
    TRY(resources_init(&self->resources, chosen, error));
    self->resources.values.observer = observer;
    self->resources.values.observer_context = context;
    TRY(producer_input_open(&self->input, &self->resources, error));
    reader_init(&self->reader, self->input, true);
    return WSYNC_OK;
}

void spare_writer_destroy(spare_writer *self) {
    reader_abort(&self->reader, "the consumer was closed");
    producer_input_close(self->input);
    reader_destroy(&self->reader);
    resources_destroy(&self->resources);
    if (self->stream != NULL) {
        device_gpus()->stream_destroy(self->resources.gpu, self->stream);
    }
    spare_release(&self->spare);
    engine_target_destroy(&self->wanted);
}

void spare_writer_set_target(spare_writer *self, engine_target *wanted, wsync_device gpu) {
    self->is_laid_out &= wanted == NULL && self->gpu == gpu;
    self->gpu = gpu;
    if (wanted != NULL) {
        engine_target_destroy(&self->wanted);
        self->wanted = *wanted;
        *wanted = (engine_target){0};
    }
}

void spare_writer_mark_dirty(spare_writer *self) {
    spare_forget(&self->spare);
    input_mark_dirty(self->input);
}

void spare_writer_free_memory(spare_writer *self, bool frees_spare) {
    reader_free_memory(&self->reader);
    producer_input_free_memory(self->input);
    if (frees_spare) {
        /* Later partial updates would build on tensors that the engine declined, and now loses. */
        if (spare_has_uncommitted(&self->spare)) {
            spare_writer_mark_dirty(self);
        }
        target_note_new_memory(&self->reader.target);
        spare_release(&self->spare);
        self->is_laid_out = false;
    }
}

/* ---- Before an update ---- */

static bool wants_mirror(const spare_writer *self) {
    return self->wanted.destinations.described.count > 0;
}

/* Whether the engine will read the spare with its GPU, if it has one. */
static bool is_for_gpu(const spare_writer *self, bool is_mirror) {
    return is_mirror ? self->wanted.destinations.gpu != WSYNC_CPU
                     : self->resources.values.device != WSYNC_CPU;
}

/* A spare on the host is filled without the engine's GPU, unless the transport needs one. Work on
 * any GPU goes on a stream of its own, since the default stream would hold up the engine. */
static wsync_status claim_gpu(spare_writer *self, wsync_error *error) {
    resources *own = &self->resources;
    const offer *taken = &self->input->offer;
    transport_kind forced =
        own->values.transport != TRANSPORT_AUTO ? own->values.transport : taken->transport;
    bool must_have_one = forced != TRANSPORT_AUTO && transport_ops_of(forced)->needs_gpus &&
                         taken->has_gpu && own->values.device != WSYNC_CPU;
    TRY(resources_claim_gpu(own, must_have_one ? self->gpu : spare_device(&self->spare), NULL,
                            error));
    if (must_have_one && (transport_ops_of(forced)->needs_own_gpu ||
                          !resources_claim_gpu_by_uuid(own, &taken->gpu))) {
        /* If this fails, choosing the route says why. */
        (void)!resources_claim_current_gpu(own, NULL);
    }
    return own->gpu != WSYNC_CPU && self->stream == NULL
               ? device_gpus()->stream_create(own->gpu, &self->stream, error)
               : WSYNC_OK;
}

/* Here, so that the engine does not pause for it. */
static wsync_status pin(spare_writer *self, wsync_error *error) {
    return is_for_gpu(self, self->spare.is_mirror) && self->gpu != WSYNC_CPU &&
                   spare_device(&self->spare) == WSYNC_CPU
               ? spare_pin(&self->spare, self->gpu, error)
               : WSYNC_OK;
}

static wsync_status select_as_engine(spare_writer *self, wsync_error *error) {
    const manifest *patterns = &self->wanted.selection.patterns;
    const char **texts = (const char **)calloc(patterns->count + 1, sizeof(*texts));
    if (texts == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < patterns->count; i++) {
        texts[i] = manifest_name(patterns, i);
    }
    wsync_status status = target_select(&self->reader.target, texts, patterns->count, error);
    free((void *)texts);
    return status;
}

static wsync_status bind_spare(spare_writer *self, wsync_error *error) {
    size_t count = self->spare.layout.described.count;
    wsync_view *views = calloc(count + 1, sizeof(*views));
    if (views == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        views[i] = spare_view(&self->spare, i);
    }
    uint32_t flags = self->spare.is_mirror ? self->wanted.flags : 0;
    wsync_status status = target_bind(&self->reader.target, views, count, flags, error);
    free(views);
    return status;
}

/* With no `tensors`, they are placed as they arrive. */
static wsync_status lay_out(spare_writer *self, const manifest *tensors, wsync_error *error) {
    spare *copy = &self->spare;
    bool holds_any = copy->listed.count > 0;
    bool is_on_gpu = self->resources.values.spare_device != PLACEMENT_CPU &&
                     is_for_gpu(self, wants_mirror(self));
    self->is_laid_out = false;
    spare_start(copy, is_on_gpu ? self->gpu : WSYNC_CPU, wants_mirror(self));
    wsync_status status = select_as_engine(self, error);
    if (status == WSYNC_OK && tensors != NULL) {
        status = spare_lay_out(copy, tensors, self->wanted.destinations.views,
                               &self->wanted.selection, error);
    }
    if (tensors == NULL || status != WSYNC_OK || spare_finish(copy)) {
        /* New memory often has the old addresses, and must not pass for the base of a delta. */
        target_note_new_memory(&self->reader.target);
        if (holds_any) {
            spare_writer_mark_dirty(self);
        }
    }
    TRY(status);
    TRY(tensors != NULL ? bind_spare(self, error) : WSYNC_OK);
    self->is_laid_out = tensors != NULL;
    self->manifest_generation = self->input->manifest_generation;
    return WSYNC_OK;
}

static bool is_listed_in_full(const input *from) {
    return input_has_manifest(from) && !from->offer.partial;
}

/* A partial update goes on top of what the spare holds, so only a full one changes its layout. */
static wsync_status prepare(spare_writer *self, wsync_error *error) {
    const input *from = self->input;
    bool is_mirror = wants_mirror(self);
    bool is_current = self->is_laid_out &&
                      (is_mirror || (input_has_manifest(from) &&
                                     self->manifest_generation == from->manifest_generation));
    if (from->offer.partial ? self->spare.listed.count == 0 : !is_current) {
        const manifest *whole = is_listed_in_full(from) ? from->tensors : NULL;
        TRY(lay_out(self, is_mirror ? &self->wanted.destinations.described : whole, error));
    }
    TRY(pin(self, error));
    return claim_gpu(self, error);
}

/* ---- The update ---- */

/* Allocating and pinning a large spare outlasts a producer's accept_grace. A failure ends the
 * update. */
static wsync_status run_busy(spare_writer *self,
                             wsync_status (*step)(spare_writer *self, wsync_error *error),
                             wsync_error *error) {
    input_set_busy(self->input, true);
    wsync_status status = step(self, &self->reader.failure);
    input_set_busy(self->input, false);
    return reader_conclude(&self->reader, status, error);
}

/* A name that leaves its tie takes its bytes along, since the update may yet be withdrawn. */
static wsync_status place_partial(spare_writer *self, wsync_error *error) {
    const manifest *tensors = self->input->tensors;
    const spare_layout *layout = &self->spare.layout;
    self->is_laid_out = false;
    for (size_t i = 0; i < tensors->count; i++) {
        uint32_t entry = manifest_find(&layout->described, manifest_name_span(tensors, i));
        const char *before = entry != NO_TENSOR ? layout->memory[entry].data : NULL;
        wsync_view view = manifest_view(tensors, i);
        TRY(spare_place(&self->spare, &view, error));
        if (before != NULL && before != view.data) {
            memcpy(view.data, before, tensors->entries[i].bytes);
        }
    }
    return WSYNC_OK;
}

wsync_status spare_writer_place(spare_writer *self, wsync_error *error) {
    reader *own = &self->reader;
    TRY(reader_conclude(own, reader_check(own, &own->failure), error));
    TRY(run_busy(self, prepare, error));
    return self->input->offer.partial ? run_busy(self, place_partial, error) : WSYNC_OK;
}

static wsync_status allocate(void *context, wsync_view *views, size_t count, wsync_error *error) {
    for (size_t i = 0; i < count; i++) {
        TRY(spare_place(context, &views[i], error));
    }
    return WSYNC_OK;
}

static wsync_status load(spare_writer *self, wsync_error *error) {
    wsync_load_options options = WSYNC_LOAD_OPTIONS_INIT;
    options.stream = self->stream;
    options.cpu_only = spare_device(&self->spare) == WSYNC_CPU;
    options.allocate = allocate;
    options.context = &self->spare;
    bool is_new_layout = self->spare.layout.described.count == 0;
    self->is_laid_out = false;
    const wsync_batch *batch = NULL;
    wsync_status status = WSYNC_OK;
    do {
        status = reader_next_batch(&self->reader, &options, &batch, error);
    } while (batch != NULL);
    if (is_new_layout) {
        (void)spare_finish(&self->spare);
    }
    return status == WSYNC_OK ? run_busy(self, pin, error) : status;
}

typedef struct installing {
    spare_writer *writer;
    reader_hook staged;
} installing;

static wsync_status install(void *context, wsync_error *error) {
    const installing *job = context;
    const input *from = job->writer->input;
    TRY(spare_record(&job->writer->spare, &from->offer, from->transport, from->tensors, error));
    return job->staged.run(job->staged.context, error);
}

static wsync_status fill(spare_writer *self, reader_hook staged, wsync_error *error) {
    reader *own = &self->reader;
    TRY(reader_conclude(own, reader_check(own, &own->failure), error));
    TRY(run_busy(self, prepare, error));
    reader_defer_commit(own);
    TRY(self->spare.is_mirror || is_listed_in_full(self->input)
            ? reader_apply(own, self->stream, (reader_hook){0}, error)
            : load(self, error));
    return reader_commit(own, (reader_hook){install, &(installing){self, staged}}, error);
}

wsync_status spare_writer_fill(spare_writer *self, reader_hook staged, bool *is_whole,
                               wsync_error *error) {
    wsync_status status = fill(self, staged, error);
    if (status == WSYNC_OK) {
        /* The engine may own the spare by now. */
        return WSYNC_OK;
    }
    INPUT_LOCKED(self->input, *is_whole = self->input->machine->state == WSYNC_READY);
    if (!*is_whole) {
        spare_forget(&self->spare);
    }
    return status;
}
