#include "producer/snapshot/snapshot_store.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

#define ALIGNMENT 256
#define SMALLEST_GROWTH (UINT64_C(1) << 20)
/* A few milliseconds' work on the host, and a fraction of one on a GPU. */
#define HOST_STRIDE (UINT64_C(32) << 20)
#define GPU_STRIDE (UINT64_C(512) << 20)

uint64_t snapshot_store_room(uint64_t bytes) {
    return round_up(bytes, ALIGNMENT);
}

static void empty(snapshot_store_segment *self) {
    for (snapshot_store_side side = 0; side < SNAPSHOT_STORE_SIDES; side++) {
        if (self->reached[side] != NULL && self->device != self->writer) {
            device_ops_of(self->writer)->unpin(self->writer, self->memory[side]);
        }
        if (self->memory[side] != NULL) {
            device_ops_of(self->device)->release(self->device, self->memory[side]);
        }
        self->memory[side] = self->reached[side] = NULL;
    }
}

static wsync_status fill_side(snapshot_store_segment *self, snapshot_store_side side,
                              wsync_error *error) {
    void *memory = NULL;
    TRY(device_ops_of(self->device)->allocate(self->device, self->size, &memory, error));
    self->memory[side] = memory;
    void *reached = memory;
    if (self->device != self->writer) {
        TRY(device_ops_of(self->writer)->pin(self->writer, memory, self->size, &reached, error));
    }
    self->reached[side] = reached;
    return WSYNC_OK;
}

static wsync_status fill(snapshot_store_segment *self, wsync_device device, uint32_t copies,
                         wsync_error *error) {
    self->device = device;
    for (snapshot_store_side side = 0; side < SMALLER(copies, SNAPSHOT_STORE_SIDES); side++) {
        wsync_status status = fill_side(self, side, error);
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

static wsync_status fill_where_set(snapshot_store_segment *self, const settings *values,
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

static wsync_status grow(const snapshot_store *self, snapshot_store_segment **end,
                         wsync_device writer, uint64_t size, wsync_error *error) {
    snapshot_store_segment *added = calloc(1, sizeof(*added));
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

void snapshot_store_rewind(snapshot_store *self) {
    for (snapshot_store_segment *next = self->first; next != NULL; next = next->next) {
        next->used = 0;
    }
    self->placed = 0;
}

wsync_status snapshot_store_find_place(snapshot_store *self, wsync_device writer, uint64_t bytes,
                                       uint64_t foreseen, snapshot_store_place *place,
                                       wsync_error *error) {
    uint64_t room = snapshot_store_room(bytes);
    snapshot_store_segment **at = &self->first;
    while (*at != NULL && ((*at)->writer != writer || (*at)->size - (*at)->used < room)) {
        at = &(*at)->next;
    }
    if (*at == NULL) {
        /* A sixteenth at a time keeps both the segments few and the room left over small. */
        uint64_t growth = LARGER(self->placed / 16, SMALLEST_GROWTH);
        TRY(grow(self, at, writer, foreseen != 0 ? foreseen : LARGER(growth / room, 1) * room,
                 error));
    }
    *place = (snapshot_store_place){*at, (*at)->used};
    (*at)->used += room;
    self->placed += room;
    return WSYNC_OK;
}

void snapshot_store_retire(snapshot_store *self, snapshot_store_segment **retired) {
    for (snapshot_store_segment **at = &self->first; *at != NULL;) {
        snapshot_store_segment *next = *at;
        if (next->used > 0) {
            at = &next->next;
        } else {
            *at = next->next;
            next->next = *retired;
            *retired = next;
        }
    }
}

void snapshot_store_free(snapshot_store_segment **list) {
    while (*list != NULL) {
        snapshot_store_segment *freed = *list;
        *list = freed->next;
        empty(freed);
        free(freed);
    }
}

typedef struct forwarding {
    wsync_stream stream;
    const atomic_bool *is_dropped;
    waiter *cancel;
    int64_t timeout;
    device_fence *fence;
} forwarding;

static wsync_status forward_segment(const snapshot_store_segment *self, const forwarding *job,
                                    wsync_error *error) {
    const device_ops *ops = device_ops_of(self->device);
    bool on_host = self->device == WSYNC_CPU;
    uint64_t stride = on_host ? HOST_STRIDE : GPU_STRIDE;
    for (uint64_t at = 0; at < self->used && !atomic_load(job->is_dropped); at += stride) {
        TRY(waiter_check(job->cancel, clock_now(), error));
        TRY(ops->copy(self->device, self->memory[SNAPSHOT_STORE_FRONT] + at,
                      self->memory[SNAPSHOT_STORE_BACK] + at, SMALLER(stride, self->used - at),
                      on_host ? NULL : job->stream, error));
        if (!on_host) {
            TRY(ops->fence_record(self->device, job->fence, job->stream, error));
            TRY(device_wait(self->device, job->fence, job->timeout, NULL, error));
        }
    }
    return WSYNC_OK;
}

wsync_status snapshot_store_copy_to_front(const snapshot_store *self, wsync_stream stream,
                                          const atomic_bool *is_dropped, waiter *cancel,
                                          wsync_error *error) {
    forwarding job = {stream, is_dropped, cancel, self->values->timeout, NULL};
    wsync_device gpu = WSYNC_CPU;
    wsync_status status = WSYNC_OK;
    for (const snapshot_store_segment *next = self->first; status == WSYNC_OK && next != NULL;
         next = next->next) {
        if (next->device != WSYNC_CPU && gpu == WSYNC_CPU) {
            gpu = next->device;
            status = device_ops_of(gpu)->fence_create(gpu, &job.fence, error);
        }
        status = status == WSYNC_OK ? forward_segment(next, &job, error) : status;
    }
    if (job.fence != NULL) {
        device_ops_of(gpu)->fence_destroy(gpu, job.fence);
    }
    return status;
}
