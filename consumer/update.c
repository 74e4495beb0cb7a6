/* The public calls on an update. */
#include <math.h>

#include "consumer/handle.h"
#include "consumer/input/producer_input.h"
#include "consumer/input/unused_tensors.h"

static input *input_of(const wsync_update *update) {
    return update->consumer->input;
}

static reader *reader_of(const wsync_update *update) {
    return &update->consumer->reader;
}

int64_t wsync_update_version(const wsync_update *update) {
    return input_of(update)->offer.version;
}

bool wsync_update_is_partial(const wsync_update *update) {
    return input_of(update)->offer.partial;
}

bool wsync_update_has_manifest(const wsync_update *update) {
    return input_has_manifest(input_of(update));
}

/* Lists that came with an offer get even numbers, and those that came with the chunks odd ones. */
uint64_t wsync_update_listing(wsync_update *update) {
    input *from = input_of(update);
    if (input_has_manifest(from)) {
        return 2 * from->manifest_generation;
    }
    uint64_t number = producer_input_number_arrived(from, reader_of(update)->stage == UPDATE_READ);
    return number != 0 ? 2 * number - 1 : 0;
}

size_t wsync_update_tensor_count(const wsync_update *update) {
    return input_of(update)->tensors->count;
}

wsync_status wsync_update_tensor(const wsync_update *update, size_t index, wsync_view *view,
                                 wsync_error *error) {
    const manifest *tensors = input_of(update)->tensors;
    if (view == NULL || view->struct_size < sizeof(*view)) {
        return error_set(error, WSYNC_ERR_INVALID, "a view must start from WSYNC_VIEW_INIT");
    }
    if (index >= tensors->count) {
        return error_set(error, WSYNC_ERR_INVALID, "there is no tensor %zu in an update of %zu",
                         index, tensors->count);
    }
    size_t struct_size = view->struct_size;
    *view = manifest_view(tensors, index);
    view->struct_size = struct_size;
    return WSYNC_OK;
}

wsync_status wsync_update_begin(wsync_update *update, wsync_error *error) {
    return reader_begin(reader_of(update), error);
}

static wsync_status hold(reader *self, double seconds, wsync_error *error) {
    TRY(reader_check(self, error));
    if (isnan(seconds) || seconds < 0) {
        return error_set(error, WSYNC_ERR_INVALID, "cannot hold an update for %g seconds", seconds);
    }
    reader_hold(self, (int64_t)(fmin(seconds, clock_seconds(LONGEST_DURATION)) * SECOND));
    return WSYNC_OK;
}

wsync_status wsync_update_hold(wsync_update *update, double seconds, wsync_error *error) {
    reader *self = reader_of(update);
    return reader_conclude(self, hold(self, seconds, &self->failure), error);
}

static wsync_status find_unused(reader *self, size_t *indices, size_t *count, wsync_error *error) {
    TRY(reader_check(self, error));
    const settings *values = &self->input->resources->values;
    if (values->atomic && values->world_size > 1) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "the ranks of a replica find unused tensors through the producer, which "
                         "has finished with a version that is in the spare copy; use apply = "
                         "in-place");
    }
    if (self->stage == UPDATE_READING) {
        return error_set(
            error, WSYNC_ERR_INVALID,
            "unused tensors are found before an update is read, or after its last batch");
    }
    if (count == NULL || (*count > 0 && indices == NULL)) {
        return error_set(error, WSYNC_ERR_INVALID, "the indices or their count are NULL");
    }
    return unused_tensors_find(self->input, indices, count, error);
}

wsync_status wsync_update_find_unused(wsync_update *update, size_t *indices, size_t *count,
                                      wsync_error *error) {
    reader *self = reader_of(update);
    return reader_conclude(self, find_unused(self, indices, count, &self->failure), error);
}

wsync_status wsync_update_report_loader(wsync_update *update, uint64_t count, const char *why,
                                        wsync_error *error) {
    reader *self = reader_of(update);
    TRY(reader_conclude(self, reader_check_open(self, &self->failure), error));
    INPUT_LOCKED(self->input, consumer_machine_report_loader(self->input->machine, count,
                                                             why != NULL ? why : ""));
    return WSYNC_OK;
}

wsync_status wsync_update_apply(wsync_update *update, wsync_stream stream, wsync_error *error) {
    return reader_apply(reader_of(update), stream, (reader_hook){0}, error);
}

wsync_status wsync_update_next_batch(wsync_update *update, const wsync_load_options *options,
                                     const wsync_batch **batch, wsync_error *error) {
    static const wsync_load_options defaults = WSYNC_LOAD_OPTIONS_INIT;
    reader *self = reader_of(update);
    if (options != NULL && options->struct_size < sizeof(*options)) {
        *batch = NULL;
        return reader_conclude(self,
                               error_set(&self->failure, WSYNC_ERR_INVALID,
                                         "the options must start from WSYNC_LOAD_OPTIONS_INIT"),
                               error);
    }
    return reader_next_batch(self, options != NULL ? options : &defaults, batch, error);
}

wsync_status wsync_update_load(wsync_update *update, const wsync_load_options *options,
                               wsync_load_callback callback, void *context, wsync_error *error) {
    if (callback == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "the callback is NULL");
    }
    for (;;) {
        const wsync_batch *batch = NULL;
        TRY(wsync_update_next_batch(update, options, &batch, error));
        if (batch == NULL) {
            return WSYNC_OK;
        }
        wsync_error told = {sizeof(told), WSYNC_OK, "the load callback failed"};
        wsync_status status = callback(context, batch, &told);
        if (status != WSYNC_OK) {
            /* It is the caller's text, so it is made printable. */
            error_write(&reader_of(update)->failure, status, "%.*s", (int)sizeof(told.message),
                        told.message);
            return reader_conclude(reader_of(update), status, error);
        }
    }
}

wsync_status wsync_update_commit(wsync_update *update, wsync_error *error) {
    return reader_commit(reader_of(update), (reader_hook){0}, error);
}

void wsync_update_abort(wsync_update *update, const char *reason) {
    reader_abort(reader_of(update), reason != NULL ? reason : "no reason given");
}
