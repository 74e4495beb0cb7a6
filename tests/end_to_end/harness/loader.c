#include "tests/end_to_end/harness/loader.h"

#include <inttypes.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/oracle.h"
#include "tests/end_to_end/harness/place.h"

enum {
    ALIGNMENT = 16,
    MOST_GROWTH = 2 /* a 16-bit float may arrive as float32 */
};

static wsync_status reserve(loader *self, uint64_t size, uint64_t *start, wsync_error *error) {
    *start = round_up(self->used, ALIGNMENT);
    self->used = *start + size;
    if (self->used > self->capacity) {
        return error_set(error, WSYNC_ERR_CORRUPT, "loader: was handed too many bytes");
    }
    return WSYNC_OK;
}

static wsync_status allocate(void *context, wsync_view *views, size_t count, wsync_error *error) {
    loader *self = context;
    for (size_t i = 0; i < count; i++) {
        uint64_t start = 0;
        TRY(reserve(self, extent_of(&views[i]).size, &start, error));
        views[i].data = self->kept + start;
    }
    return WSYNC_OK;
}

static uint64_t room_for(const catalog *items) {
    uint64_t room = ALIGNMENT;
    for (const item *each = items->items; each < items->items + items->count; each++) {
        uint64_t size = oracle_element_bytes(each->dtype) * MOST_GROWTH;
        for (int d = 0; d < each->ndim; d++) {
            size *= (uint64_t)each->shape[d] * (each->source_layout == STEPPED ? 2 : 1);
        }
        room += size + ALIGNMENT;
    }
    return room;
}

wsync_status loader_start(loader *self, const catalog *items, int64_t version, wsync_device device,
                          wsync_stream stream, bool owning, wsync_error *error) {
    loader_destroy(self);
    *self = (loader){WSYNC_LOAD_OPTIONS_INIT, items, device, version, .capacity = room_for(items)};
    self->options.stream = stream;
    self->options.allocate = owning ? allocate : NULL;
    self->options.context = self;
    TRY(place_allocate(device, self->capacity, &self->kept, error));
    TRY(place_allocate(WSYNC_CPU, self->capacity, &self->expected, error));
    TRY(place_allocate(WSYNC_CPU, self->capacity, &self->compared, error));
    memset(self->expected, POISON_BYTE, self->capacity);
    memset(self->compared, ~POISON_BYTE, self->capacity);
    return place_copy_now(device, self->kept, self->expected, self->capacity, error);
}

void loader_destroy(loader *self) {
    place_release(self->device, self->kept);
    place_release(WSYNC_CPU, self->expected);
    place_release(WSYNC_CPU, self->compared);
    *self = (loader){0};
}

/* The first that has not come yet; if the order is open, the first with that name. */
static const item *next_wanted(loader *self, const char *name) {
    for (size_t i = self->next_item; i < self->items->count; i++) {
        const item *next = &self->items->items[i];
        self->next_item += i == self->next_item && (next->stale || self->has_come[i]);
        if (!next->stale && !self->has_come[i] &&
            (!name || !self->items->is_unordered || strcmp(next->name, name) == 0)) {
            self->has_come[i] = true;
            return next;
        }
    }
    return NULL;
}

static wsync_status check_description(const loader *self, const item *wanted,
                                      const wsync_view *view, wsync_error *error) {
    if (!wanted || strcmp(wanted->name, view->name) != 0) {
        return error_set(error, WSYNC_ERR_CORRUPT, "loader: got %s in place of %s", view->name,
                         wanted ? wanted->name : "the end");
    }
    bool same = view->ndim == wanted->ndim && view->device == self->device &&
                view->dtype == (wanted->target_dtype ? wanted->target_dtype : wanted->dtype);
    for (int d = 0; same && d < view->ndim; d++) {
        same = view->shape[d] == wanted->shape[d];
    }
    if (!same) {
        return error_set(error, WSYNC_ERR_CORRUPT, "loader: %s has another shape, dtype or device",
                         view->name);
    }
    if ((uintptr_t)view->data % oracle_element_bytes(view->dtype) != 0) {
        return error_set(error, WSYNC_ERR_CORRUPT, "loader: %s is misaligned", view->name);
    }
    return WSYNC_OK;
}

static wsync_status keep(loader *self, const item *wanted, const wsync_view *view,
                         wsync_error *error) {
    extent bytes = extent_of(view);
    if (bytes.size == 0) {
        return WSYNC_OK;
    }
    uint64_t first = (uintptr_t)view->data - (uintptr_t)self->kept;
    if (!self->options.allocate) {
        uint64_t start = 0;
        TRY(reserve(self, bytes.size, &start, error));
        TRY(place_queue_copy(self->device, self->kept + start, (char *)view->data + bytes.lowest,
                             bytes.size, self->options.stream, error));
        first = start + (uint64_t)-bytes.lowest;
    } else if (first >= self->used) {
        return error_set(error, WSYNC_ERR_CORRUPT, "loader: %s is not ours", view->name);
    }
    oracle_draw(wanted, self->version, view, self->expected + first);
    oracle_draw(wanted, self->version, view, self->compared + first);
    return WSYNC_OK;
}

wsync_status loader_take(loader *self, const wsync_batch *batch, wsync_error *error) {
    for (size_t i = 0; i < batch->count; i++) {
        const item *wanted = next_wanted(self, batch->views[i].name);
        TRY(check_description(self, wanted, &batch->views[i], error));
        TRY(keep(self, wanted, &batch->views[i], error));
    }
    return WSYNC_OK;
}

wsync_status loader_check(loader *self, wsync_error *error) {
    const item *missing = next_wanted(self, NULL);
    if (missing) {
        return error_set(error, WSYNC_ERR_CORRUPT, "loader: %s never came", missing->name);
    }
    char *found = NULL;
    TRY(place_allocate(WSYNC_CPU, self->capacity, &found, error));
    wsync_status status = place_copy_now(self->device, found, self->kept, self->capacity, error);
    for (uint64_t i = 0; i < self->capacity && status == WSYNC_OK; i++) {
        /* The gaps of a borrowed, strided tensor hold anything. */
        bool matters = self->options.allocate || self->expected[i] == self->compared[i];
        if (matters && found[i] != self->expected[i]) {
            status =
                error_set(error, WSYNC_ERR_CORRUPT,
                          "loader: kept byte %" PRIu64 " is %02x, not %02x, in version %" PRId64, i,
                          (uint8_t)found[i], (uint8_t)self->expected[i], self->version);
        }
    }
    place_release(WSYNC_CPU, found);
    return status;
}
