/* Handing the spare over as batches of whole tensors. */
#include "consumer/atomic/atomic_parts.h"
#include "consumer/output/load.h"
#include "consumer/transfer/reading.h"

static spare *spare_of(const wsync_update *update) {
    return &update->consumer->atomic->receive_thread.spare;
}

/* The tensor as the spare has it. */
static wsync_status find_held(const wsync_update *update, size_t tensor, wsync_view *held,
                              wsync_error *error) {
    *held = manifest_view(update->tensors, tensor);
    if (update->tensors->entries[tensor].bytes > 0) {
        uint32_t entry = NO_TENSOR;
        TRY(spare_find(spare_of(update), held, held->dtype, &entry, error));
        held->data = spare_of(update)->layout.homes[entry].data;
        held->device = spare_of(update)->layout.homes[entry].device;
    }
    return WSYNC_OK;
}

/* Fails before anything is handed over. */
static wsync_status start(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    loading *load = &self->load;
    TRY(reading_begin(update, load->options.stream, error));
    copy_pool_set_alone(self->resources.pool, true);
    TRY(plan_runner_use(&self->plan_runner, self->resources.gpu, load->options.stream, error));
    if (!array_reserve(&load->views, &load->view_capacity, update->tensors->count,
                       sizeof(wsync_view))) {
        return error_no_memory(error);
    }
    for (size_t tensor = 0; tensor < update->tensors->count; tensor++) {
        wsync_view held;
        TRY(reading_selects(update, tensor) ? find_held(update, tensor, &held, error) : WSYNC_OK);
    }
    return load->device != WSYNC_CPU ? arena_pin(&spare_of(update)->on_host, load->device, error)
                                     : WSYNC_OK;
}

static uint64_t room_for(const wsync_update *update, size_t tensor) {
    return round_up(update->tensors->entries[tensor].bytes, ARENA_ALIGNMENT);
}

/* Lists the next batch, which ends before tensor *end, in the load's views. A borrowed tensor that
 * is on the right device stays where it is; *lacking is the room that the others need. */
static wsync_status list_batch(wsync_update *update, size_t *end, uint64_t *lacking,
                               wsync_error *error) {
    loading *load = &update->consumer->load;
    uint64_t most = loading_batch_bytes(update);
    size_t count = 0;
    uint64_t bytes = 0;
    for (*end = load->handed; *end < update->tensors->count; ++*end) {
        if (!reading_selects(update, *end)) {
            continue;
        }
        if (bytes > 0 && bytes + room_for(update, *end) > most) {
            break;
        }
        bytes += room_for(update, *end);
        wsync_view *view = &load->views[count++];
        TRY(find_held(update, *end, view, error));
        if (load->options.allocate != NULL || view->device != load->device) {
            *lacking += room_for(update, *end);
            view->data = NULL;
            view->device = load->device;
        }
    }
    load->batch = (wsync_batch){sizeof(wsync_batch), load->views, count};
    return WSYNC_OK;
}

static wsync_status queue_copy(wsync_update *update, size_t tensor, const wsync_view *held,
                               char *target, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    const manifest_entry *entry = &update->tensors->entries[tensor];
    if (held->device != self->load.device) {
        wsync_device gpu = self->resources.gpu;
        plan_runner_follow_caller(&self->plan_runner);
        return device_ops_of(gpu)->copy(gpu, target, held->data, entry->bytes,
                                        self->plan_runner.stream, error);
    }
    plan_copy copy = {.tensors = update->tensors,
                      .tensor = (uint32_t)tensor,
                      .device = held->device,
                      .source = plan_side_of_view(held),
                      .target = {.address = (uintptr_t)target, .dtype = entry->dtype},
                      .store = true,
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = COPY_NO_DIGEST};
    return plan_add(&self->plan_runner.once, &copy, payload_range_of(entry), error);
}

static wsync_status fill_batch(wsync_update *update, size_t end, uint64_t lacking,
                               wsync_error *error) {
    wsync_consumer *self = update->consumer;
    loading *load = &self->load;
    char *room = NULL;
    if (load->options.allocate != NULL) {
        TRY(loading_allocate(update, load->batch.count, error));
    } else if (lacking > 0) {
        TRY(scratch_take(&load->scratch, lacking, load->handed, end, &room, error));
    }
    (void)plan_runner_start_once(&self->plan_runner, NULL);
    wsync_view *view = load->views;
    for (; load->handed < end; load->handed++) {
        wsync_view held;
        if (!reading_selects(update, load->handed)) {
            continue;
        }
        TRY(find_held(update, load->handed, &held, error));
        /* Of a view that the allocate callback has had, only the address is trusted. */
        char *data = view->data;
        if (data == NULL && held.data != NULL) {
            data = room;
            room += room_for(update, load->handed);
        }
        if (held.data != NULL && data != held.data) {
            TRY(queue_copy(update, load->handed, &held, data, error));
        }
        *view = held;
        view->data = data;
        view++->device = load->device;
    }
    TRY(plan_runner_run_once(&self->plan_runner, NULL, 0, error));
    return plan_runner_drain(&self->plan_runner, error);
}

wsync_status atomic_next_batch(wsync_update *update, const wsync_batch **batch,
                               wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(update->stage == UPDATE_UNREAD ? start(update, error) : WSYNC_OK);
    size_t end = 0;
    uint64_t lacking = 0;
    TRY(list_batch(update, &end, &lacking, error));
    if (self->load.batch.count > 0) {
        TRY(reading_tend(update, error));
        TRY(fill_batch(update, end, lacking, error));
        atomic_touch(update);
        *batch = &self->load.batch;
        return WSYNC_OK;
    }
    /* The version counts, and the spare is free, only once the caller's own copies have run. */
    plan_runner_follow_caller(&self->plan_runner);
    TRY(plan_runner_drain(&self->plan_runner, error));
    binding_forget_digests(&self->binding);
    return reading_finish(update, error);
}
