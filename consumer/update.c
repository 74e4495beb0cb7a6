/* What a caller asks of an update, apart from reading it. */
#include <math.h>

#include "consumer/atomic/atomic.h"
#include "consumer/output/pieces.h"
#include "consumer/transfer/reading.h"

int64_t wsync_update_version(const wsync_update *update) {
    return update->offer.version;
}

bool wsync_update_is_partial(const wsync_update *update) {
    return update->offer.partial;
}

bool wsync_update_has_manifest(const wsync_update *update) {
    return update->offer.manifest != 0;
}

/* Lists that came with an offer get even numbers, and those that came with the chunks odd ones. */
uint64_t wsync_update_listing(wsync_update *update) {
    wsync_consumer *self = update->consumer;
    if (update->offer.manifest != 0) {
        return 2 * self->listings + 2;
    }
    if (update->listing == 0 && update->stage == UPDATE_READ) {
        self->arrivals += !manifests_equal(&self->streamed, &self->arrived);
        update->listing = 2 * self->arrivals + 1;
    }
    return update->listing;
}

size_t wsync_update_tensor_count(const wsync_update *update) {
    return update->tensors->count;
}

wsync_status wsync_update_tensor(const wsync_update *update, size_t index, wsync_view *view,
                                 wsync_error *error) {
    if (view == NULL || view->struct_size < sizeof(*view)) {
        return error_set(error, WSYNC_ERR_INVALID, "a view must start from WSYNC_VIEW_INIT");
    }
    if (index >= update->tensors->count) {
        return error_set(error, WSYNC_ERR_INVALID, "there is no tensor %zu in an update of %zu",
                         index, update->tensors->count);
    }
    size_t struct_size = view->struct_size;
    *view = manifest_view(update->tensors, index);
    view->struct_size = struct_size;
    return WSYNC_OK;
}

static wsync_status begin(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    bool is_under_way = update->is_held && update->stage != UPDATE_UNREAD;
    TRY(is_under_way ? reading_check(update, error) : reading_check_unread(update, error));
    update->is_begun = true;
    event_loop_lock(&self->resources.event_loop);
    consumer_machine_touch(self->machine, clock_now());
    event_loop_unlock(&self->resources.event_loop);
    atomic_show_state(self);
    return WSYNC_OK;
}

wsync_status wsync_update_begin(wsync_update *update, wsync_error *error) {
    return reading_conclude(update, begin(update, &update->failure), error);
}

static wsync_status hold(wsync_update *update, double seconds, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(update->stage == UPDATE_UNREAD ? reading_check_unread(update, error)
                                       : reading_check(update, error));
    TRY(reading_check_in_place(update, "hold", error));
    if (isnan(seconds) || seconds < 0) {
        return error_set(error, WSYNC_ERR_INVALID, "cannot hold an update for %g seconds", seconds);
    }
    update->is_held = true;
    event_loop_lock(&self->resources.event_loop);
    self->connections.held_until =
        clock_now() + (int64_t)(fmin(seconds, clock_seconds(LONGEST_DURATION)) * SECOND);
    event_loop_unlock(&self->resources.event_loop);
    return WSYNC_OK;
}

wsync_status wsync_update_hold(wsync_update *update, double seconds, wsync_error *error) {
    return reading_conclude(update, hold(update, seconds, &update->failure), error);
}

wsync_status wsync_update_report_loader(wsync_update *update, uint64_t count, const char *why,
                                        wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(reading_conclude(update, reading_check(update, &update->failure), error));
    event_loop_lock(&self->resources.event_loop);
    self->machine->loader_tensors = count;
    error_write(&self->machine->why_loader, WSYNC_OK, "%s", why != NULL ? why : "");
    event_loop_unlock(&self->resources.event_loop);
    return WSYNC_OK;
}

wsync_status update_commit_through(wsync_update *update,
                                   wsync_status (*install)(void *context, wsync_error *error),
                                   void *context, wsync_error *error) {
    wsync_error *failure = &update->failure;
    wsync_status status = reading_check(update, failure);
    if (status == WSYNC_OK) {
        status = update->stage == UPDATE_READ
                     ? reading_commit(update, install, context, failure)
                     : error_set(failure, WSYNC_ERR_INVALID,
                                 "the update was committed before it had been read to its end");
    }
    return reading_conclude(update, status, error);
}

wsync_status wsync_update_commit(wsync_update *update, wsync_error *error) {
    return update_commit_through(update, NULL, NULL, error);
}

void wsync_update_abort(wsync_update *update, const char *reason) {
    if (update->stage != UPDATE_OVER) {
        (void)reading_conclude(update,
                               error_set(&update->failure, WSYNC_ERR_ABORTED, "%s",
                                         reason != NULL ? reason : "no reason given"),
                               NULL);
    }
}

void update_note_progress(wsync_update *update) {
    wsync_consumer *self = update->consumer;
    event_loop_lock(&self->resources.event_loop);
    self->machine->worked_at = clock_now();
    event_loop_unlock(&self->resources.event_loop);
}

bool update_is_withdrawn(const wsync_update *update) {
    wsync_consumer *self = update->consumer;
    event_loop_lock(&self->resources.event_loop);
    bool is_connected = self->machine->epoch == update->offer.epoch;
    event_loop_unlock(&self->resources.event_loop);
    return update->stage == UPDATE_OVER && !update->is_touched && is_connected;
}
