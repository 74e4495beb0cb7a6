/* A load whose tensors are put together from pieces. Every rank sends its pieces in the order of
 * the tensors, so a batch takes the next stretch of each rank's stream. A tied name is filled
 * together with the first name of its bytes, however much later its own turn is. */
#include "consumer/output/load.h"
#include "consumer/transfer/assembly.h"

#define ALIGNMENT 256

static uint64_t room_for(const wsync_update *update, size_t index) {
    uint32_t tensor = update->consumer->assembly.uses[index].tensor;
    return round_up(update->tensors->entries[tensor].bytes, ALIGNMENT);
}

static wsync_view view_of(const wsync_update *update, size_t index, char *data) {
    wsync_view view = manifest_view(update->tensors, update->consumer->assembly.uses[index].tensor);
    view.device = update->consumer->load.device;
    view.data = data;
    return view;
}

/* Walks the uses of the wants in [load->placed, end): starts with NO_TENSOR, and gives NO_TENSOR
 * after the last. */
static uint32_t next_unplaced(const wsync_consumer *self, uint32_t index, size_t end) {
    const assembly *wanted = &self->assembly;
    if (index != NO_TENSOR && wanted->uses[index].next != NO_TENSOR) {
        return wanted->uses[index].next;
    }
    size_t next = index == NO_TENSOR ? self->load.placed : wanted->uses[index].want + 1;
    return next < end ? wanted->first_uses[next] : NO_TENSOR;
}

static wsync_status place_owned(wsync_update *update, size_t end, wsync_error *error) {
    const wsync_consumer *self = update->consumer;
    const loading *load = &self->load;
    size_t count = 0;
    for (uint32_t i = NO_TENSOR; (i = next_unplaced(self, i, end)) != NO_TENSOR;) {
        load->views[count++] = view_of(update, i, NULL);
    }
    TRY(loading_allocate(update, count, error));
    /* Of a view that the allocate callback has had, only the address is trusted. */
    const wsync_view *given = load->views;
    for (uint32_t i = NO_TENSOR; (i = next_unplaced(self, i, end)) != NO_TENSOR;) {
        load->places[i] = given++->data;
    }
    return WSYNC_OK;
}

/* After how many tensors the last name of the want has been handed over. */
static size_t find_last_use(const assembly *wanted, size_t index) {
    const use *first = &wanted->uses[wanted->first_uses[index]];
    return (size_t)(first->next != NO_TENSOR ? first->next : wanted->first_uses[index]) + 1;
}

/* The batch's tensors share one block, except those that a later batch needs again. */
static wsync_status place_borrowed(wsync_update *update, size_t end, size_t handed_end,
                                   wsync_error *error) {
    loading *load = &update->consumer->load;
    const assembly *wanted = &update->consumer->assembly;
    uint64_t bytes = 0;
    for (size_t i = load->placed; i < end; i++) {
        bytes +=
            find_last_use(wanted, i) <= handed_end ? room_for(update, wanted->first_uses[i]) : 0;
    }
    char *next = NULL;
    TRY(bytes > 0 ? scratch_take(&load->scratch, bytes, load->handed, handed_end, &next, error)
                  : WSYNC_OK);
    for (size_t i = load->placed; i < end; i++) {
        uint64_t size = room_for(update, wanted->first_uses[i]);
        size_t last_use = find_last_use(wanted, i);
        char *data = NULL;
        if (size > 0 && last_use > handed_end) {
            TRY(scratch_take(&load->scratch, size, load->handed, last_use, &data, error));
        } else if (size > 0) {
            data = next;
            next += size;
        }
        for (uint32_t name = wanted->first_uses[i]; name != NO_TENSOR;
             name = wanted->uses[name].next) {
            load->places[name] = data;
        }
    }
    return WSYNC_OK;
}

/* It ignores the selection. Consumers that share rings must all turn from rank to rank at the same
 * tensors, or each could wait for a slot that the other has yet to read. */
static size_t find_batch_end(const wsync_update *update, size_t first) {
    const manifest *tensors = update->tensors;
    uint64_t most = loading_batch_bytes(update);
    size_t end = first;
    for (uint64_t bytes = 0; end < tensors->count; end++) {
        uint64_t size = tensors->entries[end].bytes;
        if (bytes > 0 && bytes + size > most) {
            break;
        }
        bytes += size;
    }
    return end;
}

/* Gives memory to the next batch's wants, and says how many names the batch has. */
static wsync_status place(wsync_update *update, size_t *count, wsync_error *error) {
    loading *load = &update->consumer->load;
    const assembly *wanted = &update->consumer->assembly;
    if (!array_reserve(&load->views, &load->view_capacity, wanted->use_count, sizeof(wsync_view)) ||
        !array_reserve((void *)&load->places, &load->place_capacity, wanted->use_count,
                       sizeof(char *))) {
        return error_no_memory(error);
    }
    size_t end = load->placed;
    while (end == load->placed && end < wanted->count) {
        load->cursor = find_batch_end(update, load->cursor);
        while (end < wanted->count && wanted->wants[end].tensor < load->cursor) {
            end++;
        }
    }
    size_t handed_end = end < wanted->count ? wanted->first_uses[end] : wanted->use_count;
    *count = handed_end - load->handed;
    TRY(load->options.allocate != NULL ? place_owned(update, end, error)
                                       : place_borrowed(update, end, handed_end, error));
    load->placed = end;
    return WSYNC_OK;
}

typedef struct filling {
    wsync_update *update;
    const connection *from;
} filling;

static wsync_status plan_piece(void *context, uint32_t piece, byte_range range,
                               wsync_error *error) {
    const filling *job = context;
    wsync_consumer *self = job->update->consumer;
    const want *served = &self->assembly.wants[job->from->pieces->wants[piece]];
    plan_copy copy = assembly_copy_of(job->update, job->from, piece, self->load.device);
    copy.store = true;
    uint32_t i = self->assembly.first_uses[job->from->pieces->wants[piece]];
    do {
        copy.target = (plan_side){.address = (uintptr_t)self->load.places[i],
                                  .dtype = job->update->tensors->entries[served->tensor].dtype,
                                  .covers = served->part};
        TRY(plan_add(&self->plan_runner.once, &copy, range, error));
        copy.target_digest = COPY_NO_DIGEST;
        i = self->assembly.uses[i].next;
    } while (i != NO_TENSOR && self->load.options.allocate != NULL);
    return WSYNC_OK;
}

/* Brings the connection's pieces of the wants before `end`. */
static wsync_status fill_from(wsync_update *update, connection *from, size_t end,
                              wsync_error *error) {
    plan_runner *unpacker = &update->consumer->plan_runner;
    const manifest *pieces = &from->pieces->pieces;
    connection_progress *at = &from->at;
    while (at->next_piece < pieces->count && from->pieces->wants[at->next_piece] < end) {
        at->next_piece++;
    }
    uint64_t limit =
        at->next_piece > 0 ? payload_range_of(&pieces->entries[at->next_piece - 1]).end : 0;
    while (at->reached < limit) {
        byte_range range;
        if (at->marked == at->started) {
            TRY(reading_next(update, &from, &range, error));
        }
        /* The one chunk of cuda-direct has every piece. */
        uint64_t chunk_end = at->route->mapping != NULL ? pieces->payload_bytes : at->position;
        range = (byte_range){at->reached, SMALLER(limit, chunk_end)};
        (void)plan_runner_start_once(unpacker, at->route->ring);
        TRY(plan_visit(pieces, &at->cursor, range, plan_piece, &(filling){update, from}, error));
        TRY(plan_runner_run_once(unpacker, at->route->ring, at->started - 1, error));
        at->reached = range.end;
        TRY(range.end == chunk_end ? reading_mark(update, from, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

static wsync_status read_to_end(wsync_update *update, connection *from, wsync_error *error) {
    while (!from->at.is_ended) {
        byte_range range;
        TRY(reading_next(update, &from, &range, error));
        TRY(range.begin < range.end ? reading_mark(update, from, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

wsync_status loading_assemble_batch(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    loading *load = &self->load;
    size_t count = 0;
    TRY(place(update, &count, error));
    for (size_t i = 0; i < self->connections.count; i++) {
        connection *from = self->connections.connections[i];
        TRY(count > 0 ? fill_from(update, from, load->placed, error)
                      : read_to_end(update, from, error));
    }
    for (size_t i = 0; i < count; i++) {
        load->views[i] = view_of(update, load->handed + i, load->places[load->handed + i]);
    }
    load->handed += count;
    load->batch = (wsync_batch){sizeof(wsync_batch), load->views, count};
    return WSYNC_OK;
}
