#include "producer/snapshot/buffers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/copy/plan_runner.h"

#define ALIGNMENT 256
#define SMALLEST_GROWTH (UINT64_C(1) << 20)
/* How much is copied to the front between two looks at whether to stop: a few milliseconds' work on
 * the host, and a fraction of one on a GPU. */
#define HOST_STRIDE (UINT64_C(32) << 20)
#define GPU_STRIDE (UINT64_C(512) << 20)

uint64_t snapshot_buffers_room(uint64_t bytes) {
    return round_up(bytes, ALIGNMENT);
}

static void empty(buffer_segment *self) {
    for (buffer_side side = 0; side < BUFFER_SIDES; side++) {
        block_free(&self->sides[side]);
    }
}

static wsync_status fill(buffer_segment *self, wsync_device device, uint32_t copies,
                         wsync_error *error) {
    for (buffer_side side = 0; side < SMALLER(copies, BUFFER_SIDES); side++) {
        wsync_status status =
            device == self->writer
                ? block_allocate_for_readers(&self->sides[side], device, self->size, error)
                : block_allocate_pinned(&self->sides[side], self->writer, self->size, error);
        if (status != WSYNC_OK) {
            empty(self);
            error_add_context(error,
                              "%s has no room for %" PRIu32 " times %" PRIu64
                              " bytes of snapshot (see the settings snapshots and snapshot_device)",
                              device_name(device).text, copies, self->size);
            return status;
        }
    }
    return WSYNC_OK;
}

static wsync_status fill_where_set(buffer_segment *self, const settings *values,
                                   wsync_error *error) {
    if (self->writer == WSYNC_CPU || values->snapshot_device == PLACEMENT_CPU) {
        return fill(self, WSYNC_CPU, values->snapshots, error);
    }
    wsync_error cause = WSYNC_ERROR_INIT;
    wsync_status status = fill(self, self->writer, values->snapshots, &cause);
    if (status == WSYNC_ERR_OUT_OF_MEMORY && values->snapshot_device == PLACEMENT_AUTO) {
        log_write(WSYNC_LOG_WARNING, "taking host memory, which is slower: %s", cause.message);
        return fill(self, WSYNC_CPU, values->snapshots, error);
    }
    return status == WSYNC_OK ? WSYNC_OK : error_copy(error, &cause);
}

static wsync_status grow(const snapshot_buffers *self, buffer_segment **end, wsync_device writer,
                         uint64_t size, wsync_error *error) {
    buffer_segment *added = calloc(1, sizeof(*added));
    if (added == NULL) {
        return error_no_memory(error);
    }
    added->writer = writer;
    added->size = round_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    wsync_status status = fill_where_set(added, self->values, error);
    if (status != WSYNC_OK) {
        free(added);
        return status;
    }
    *end = added;
    return WSYNC_OK;
}

void snapshot_buffers_rewind(snapshot_buffers *self) {
    for (buffer_segment *next = self->first; next != NULL; next = next->next) {
        next->used = 0;
    }
    self->placed = 0;
}

wsync_status snapshot_buffers_find_place(snapshot_buffers *self, wsync_device writer,
                                         uint64_t bytes, uint64_t foreseen, buffer_place *place,
                                         wsync_error *error) {
    uint64_t room = snapshot_buffers_room(bytes);
    buffer_segment **at = &self->first;
    while (*at != NULL && ((*at)->writer != writer || (*at)->size - (*at)->used < room)) {
        at = &(*at)->next;
    }
    if (*at == NULL) {
        /* A sixteenth at a time keeps both the segments few and the room left over small. */
        uint64_t growth = LARGER(self->placed / 16, SMALLEST_GROWTH);
        TRY(grow(self, at, writer, foreseen != 0 ? foreseen : LARGER(growth / room, 1) * room,
                 error));
    }
    *place = (buffer_place){*at, (*at)->used};
    (*at)->used += room;
    self->placed += room;
    return WSYNC_OK;
}

void snapshot_buffers_take_unused(snapshot_buffers *self, buffer_segment **unused) {
    for (buffer_segment **at = &self->first; *at != NULL;) {
        buffer_segment *next = *at;
        if (next->used > 0) {
            at = &next->next;
        } else {
            *at = next->next;
            next->next = *unused;
            *unused = next;
        }
    }
}

void buffer_segments_free(buffer_segment **list) {
    while (*list != NULL) {
        buffer_segment *freed = *list;
        *list = freed->next;
        empty(freed);
        free(freed);
    }
}

/* Copies one stride, and waits for it. */
static wsync_status copy_stride(const buffer_segment *self, uint64_t at, uint64_t size,
                                plan_runner *waiting, wsync_stream stream, wsync_error *error) {
    wsync_device device = self->sides->device;
    TRY(device_ops_of(device)->copy(device, self->sides[BUFFER_FRONT].data + at,
                                    self->sides[BUFFER_BACK].data + at, size,
                                    device != WSYNC_CPU ? stream : NULL, error));
    return device != WSYNC_CPU ? plan_runner_await_caller(waiting, device, stream, error)
                               : WSYNC_OK;
}

wsync_status snapshot_buffers_copy_to_front(const snapshot_buffers *self, wsync_stream stream,
                                            const atomic_bool *stops, waiter *cancel,
                                            wsync_error *error) {
    plan_runner waiting;
    plan_runner_init(&waiting, true, self->values, NULL, NULL);
    wsync_status status = WSYNC_OK;
    for (const buffer_segment *next = self->first; next != NULL; next = next->next) {
        uint64_t stride = next->sides->device == WSYNC_CPU ? HOST_STRIDE : GPU_STRIDE;
        for (uint64_t at = 0; status == WSYNC_OK && at < next->used && !atomic_load(stops);
             at += stride) {
            status = waiter_check(cancel, clock_now(), error);
            if (status == WSYNC_OK) {
                status = copy_stride(next, at, SMALLER(stride, next->used - at), &waiting, stream,
                                     error);
            }
        }
    }
    plan_runner_release(&waiting);
    return status;
}
