/* A load from the producer's whole stream.
 *
 * Each tensor is given a home when its first bytes arrive, is filled there chunk by chunk, and is
 * handed over when it is complete and its turn has come. A tied name gets its home together with
 * its holder, however much later its own turn is. */
#include "consumer/output/load.h"
#include "consumer/transfer/reading.h"

/* cuda-direct has one chunk. It is walked in steps, so that batches stay small enough to
 * allocate. */
#define DIRECT_STEP_BYTES (UINT64_C(512) << 20)

typedef struct home {
    char *data;
    bool is_wanted;
    bool is_stored; /* a copy fills it; otherwise it is where the bytes arrive, or another's home */
    bool is_read;   /* a copy or a digest passes over its bytes */
} home;

static wsync_status list_homes(wsync_update *update, wsync_error *error) {
    loading *load = &update->consumer->load;
    const manifest *tensors = update->tensors;
    if (!array_reserve(&load->homes, &load->home_capacity, tensors->count, sizeof(home)) ||
        !array_reserve(&load->views, &load->view_capacity, tensors->count, sizeof(wsync_view))) {
        return error_no_memory(error);
    }
    for (; load->home_count < tensors->count; load->home_count++) {
        if (update->offer.manifest == 0 &&
            tensors->entries[load->home_count].holder != load->home_count) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "the producer tied a tensor that it added");
        }
        load->homes[load->home_count] =
            (home){.is_wanted = reading_selects(update, load->home_count)};
    }
    return WSYNC_OK;
}

static bool is_complete(const manifest_entry *entry, uint64_t reached) {
    return entry->offset + entry->bytes <= reached;
}

/* The first tensor that has not begun to arrive. */
static size_t find_unreached(const manifest *tensors, size_t from, uint64_t reached) {
    while (from < tensors->count && (tensors->entries[from].offset < reached ||
                                     is_complete(&tensors->entries[from], reached))) {
        from++;
    }
    return from;
}

static wsync_view view_of(const wsync_update *update, uint32_t tensor) {
    const loading *load = &update->consumer->load;
    wsync_view view = manifest_view(update->tensors, tensor);
    view.device = load->device;
    view.data = load->homes[tensor].data;
    if (load->options.allocate == NULL && update->lead->at.route->mapping != NULL) {
        view.strides = update->lead->at.route->transport->mapping
                           ->locate(update->lead->at.route->mapping, update->tensors, tensor)
                           .strides;
    }
    return view;
}

/* Walks the wanted names of the holders in [load->placed, end): starts with NO_TENSOR, and gives
 * NO_TENSOR after the last. */
static uint32_t next_unplaced(const wsync_update *update, uint32_t name, size_t end) {
    const loading *load = &update->consumer->load;
    const manifest_entry *entries = update->tensors->entries;
    do {
        size_t holder = name == NO_TENSOR ? load->placed : entries[name].holder + 1;
        name = name == NO_TENSOR ? NO_TENSOR : entries[name].next_tied;
        while (name == NO_TENSOR && holder < end) {
            name = entries[holder].holder == holder ? (uint32_t)holder : NO_TENSOR;
            holder++;
        }
    } while (name != NO_TENSOR && !load->homes[name].is_wanted);
    return name;
}

static wsync_status place_owned(wsync_update *update, size_t end, wsync_error *error) {
    loading *load = &update->consumer->load;
    size_t count = 0;
    for (uint32_t name = NO_TENSOR; (name = next_unplaced(update, name, end)) != NO_TENSOR;) {
        load->views[count++] = view_of(update, name);
    }
    TRY(loading_allocate(update, count, error));
    const wsync_view *given = load->views;
    for (uint32_t name = NO_TENSOR; (name = next_unplaced(update, name, end)) != NO_TENSOR;) {
        load->homes[name] = (home){given++->data, true, true, true};
    }
    return WSYNC_OK;
}

/* Where the tensors that lie whole in this chunk are read: the slot, or else a copy of it on the
 * other device. */
static wsync_status find_window(wsync_update *update, byte_range range, size_t whole_end,
                                char **window, wsync_error *error) {
    loading *load = &update->consumer->load;
    if (update->lead->at.route->ring->device != load->device) {
        return scratch_take(&load->scratch, range.end - range.begin, load->handed, whole_end,
                            window, error);
    }
    *window = ring_slot(update->lead->at.route->ring, update->lead->at.started - 1);
    return WSYNC_OK;
}

/* After how many tensors the last wanted name of this one's bytes has been handed over. */
static size_t find_last_use(const wsync_update *update, uint32_t tensor) {
    const manifest_entry *entries = update->tensors->entries;
    size_t last = 0;
    for (uint32_t name = entries[tensor].holder; name != NO_TENSOR;
         name = entries[name].next_tied) {
        last = update->consumer->load.homes[name].is_wanted ? LARGER(last, name + 1) : last;
    }
    return last;
}

static wsync_status place_borrowed(wsync_update *update, byte_range range, size_t end,
                                   wsync_error *error) {
    loading *load = &update->consumer->load;
    const manifest_entry *entries = update->tensors->entries;
    /* The next batch ends at the tensor that is split, even if tied names after it are complete. */
    size_t whole_end = load->handed;
    while (whole_end < end && is_complete(&entries[whole_end], range.end)) {
        whole_end++;
    }
    char *window = NULL;
    uint32_t previous = NO_TENSOR;
    for (uint32_t name = NO_TENSOR; (name = next_unplaced(update, name, end)) != NO_TENSOR;) {
        const manifest_entry *entry = &entries[name];
        home *placed = &load->homes[name];
        if (update->lead->at.route->mapping != NULL) {
            placed->data = (char *)update->lead->at.route->transport->mapping
                               ->locate(update->lead->at.route->mapping, update->tensors, name)
                               .address;
        } else if (previous != NO_TENSOR && entries[previous].holder == entry->holder) {
            placed->data = load->homes[previous].data;
        } else if (entry->bytes > 0) {
            size_t last_use = find_last_use(update, name);
            bool fits = last_use <= whole_end && is_complete(entry, range.end);
            if (!fits) {
                TRY(scratch_take(&load->scratch, entry->bytes, load->handed, last_use,
                                 &placed->data, error));
            } else if (window == NULL) {
                TRY(find_window(update, range, whole_end, &window, error));
            }
            placed->data = fits ? window + (entry->offset - range.begin) : placed->data;
            placed->is_stored = !fits || update->lead->at.route->ring->device != load->device;
            placed->is_read = placed->is_stored || update->has_digests;
        }
        previous = name;
    }
    return WSYNC_OK;
}

static wsync_status plan_tensor(void *context, uint32_t tensor, byte_range range,
                                wsync_error *error) {
    const wsync_update *update = context;
    wsync_consumer *self = update->consumer;
    const home *filled = &self->load.homes[tensor];
    if (!filled->is_read) {
        return WSYNC_OK;
    }
    plan_copy copy = reading_copy_of(update, tensor, self->load.device);
    copy.target = (plan_side){
        (uintptr_t)filled->data, update->tensors->entries[tensor].dtype, NULL, {0}, {0}};
    copy.store = filled->is_stored;
    return plan_add(&self->plan_runner.once, &copy, range, error);
}

/* Gives homes to the tensors that begin in `range`, and brings its bytes there. */
static wsync_status fill(wsync_update *update, byte_range range, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    loading *load = &self->load;
    TRY(list_homes(update, error));
    size_t end = find_unreached(update->tensors, load->placed, range.end);
    TRY(load->options.allocate != NULL ? place_owned(update, end, error)
                                       : place_borrowed(update, range, end, error));
    load->placed = end;
    load->reached = range.end;
    if (range.begin == range.end) {
        return WSYNC_OK;
    }
    (void)plan_runner_start_once(&self->plan_runner, update->lead->at.route->ring);
    TRY(plan_visit(update->tensors, &load->cursor, range, plan_tensor, update, error));
    return plan_runner_run_once(&self->plan_runner, update->lead->at.route->ring,
                                update->lead->at.started - 1, error);
}

static void collect_batch(wsync_update *update) {
    loading *load = &update->consumer->load;
    size_t count = 0;
    for (; load->handed < load->placed &&
           is_complete(&update->tensors->entries[load->handed], load->reached);
         load->handed++) {
        if (load->homes[load->handed].is_wanted) {
            load->views[count++] = view_of(update, (uint32_t)load->handed);
        }
    }
    load->batch = (wsync_batch){sizeof(wsync_batch), load->views, count};
}

/* The next part of the stream; empty at its end. */
static wsync_status next_range(wsync_update *update, byte_range *range, wsync_error *error) {
    loading *load = &update->consumer->load;
    if (load->holds_chunk && load->reached == update->lead->at.position) {
        /* The caller's reads of what it borrowed are on the stream. */
        plan_runner_follow_caller(&update->consumer->plan_runner);
        TRY(reading_mark(update, update->lead, error));
        load->holds_chunk = false;
    }
    *range = (byte_range){load->reached, update->lead->at.position};
    if (!load->holds_chunk) {
        TRY(reading_next(update, &update->lead, range, error));
        load->holds_chunk = range->begin < range->end;
    }
    if (update->lead->at.route->mapping != NULL) {
        range->end = SMALLER(range->end, range->begin + DIRECT_STEP_BYTES);
    }
    return WSYNC_OK;
}

wsync_status loading_stream_batch(wsync_update *update, wsync_error *error) {
    loading *load = &update->consumer->load;
    for (;;) {
        byte_range range;
        TRY(next_range(update, &range, error));
        TRY(fill(update, range, error));
        collect_batch(update);
        bool borrows_slot = load->options.allocate == NULL && load->batch.count > 0;
        if (load->holds_chunk && load->reached == update->lead->at.position && !borrows_slot) {
            TRY(reading_mark(update, update->lead, error));
            load->holds_chunk = false;
        }
        if (load->batch.count > 0 || range.begin == range.end) {
            return WSYNC_OK;
        }
    }
}

bool loading_was_read(const wsync_update *update, uint32_t tensor) {
    return update->consumer->load.homes[tensor].is_read;
}
