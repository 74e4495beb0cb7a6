#include "tests/end_to_end/harness/oracle.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/place.h"

enum {
    GUARD_BYTES = 24
};

size_t oracle_element_bytes(wsync_dtype dtype) {
    return LARGER(wsync_dtype_bits(dtype) / 8, 1);
}

static uint64_t element_count(const wsync_view *view) {
    uint64_t count = 1;
    for (int d = 0; d < view->ndim; d++) {
        count *= (uint64_t)view->shape[d];
    }
    return count;
}

extent extent_of(const wsync_view *view) {
    uint64_t count = element_count(view);
    if (count == 0 || !view->strides || wsync_dtype_bits(view->dtype) < 8) {
        return (extent){0, count * wsync_dtype_bits(view->dtype) / 8};
    }
    int64_t width = (int64_t)oracle_element_bytes(view->dtype);
    extent found = {0, (uint64_t)width};
    for (int d = 0; d < view->ndim; d++) {
        int64_t reach = (view->shape[d] - 1) * view->strides[d] * width;
        found.lowest += SMALLER(reach, 0);
        found.size += (uint64_t)llabs(reach);
    }
    return found;
}

void oracle_draw(const item *described, int64_t version, const wsync_view *view, char *first) {
    uint64_t seed = item_seed(described, version);
    if (wsync_dtype_bits(view->dtype) < 8) {
        for (uint64_t i = 0, size = extent_of(view).size; i < size; i++) {
            first[i] = (char)item_value(described, seed, i, view->dtype);
        }
        return;
    }
    size_t width = oracle_element_bytes(view->dtype);
    for (int64_t i = 0, count = (int64_t)element_count(view); i < count; i++) {
        int64_t rest = i;
        int64_t stored = view->strides ? 0 : i;
        int64_t position = 0;
        int64_t step = 1;
        for (int d = view->ndim - 1; d >= 0; d--) {
            int64_t index = rest % view->shape[d];
            rest /= view->shape[d];
            stored += view->strides ? index * view->strides[d] : 0;
            if (d > 0 || described->source_layout != EXPANDED) {
                position += (described->offset[d] + index) * step;
            }
            step *= (described->whole ? described->whole : described)->shape[d];
        }
        uint64_t bits = item_value(described, seed, (uint64_t)position, view->dtype);
        memcpy(first + stored * (int64_t)width, &bits, width);
    }
}

static void choose_strides(layout chosen, int ndim, const int64_t *shape, int64_t *strides) {
    int64_t step = 1;
    for (int turn = 0; turn < ndim; turn++) {
        int d = chosen == TRANSPOSED ? turn
                : chosen == PERMUTED ? (ndim - turn) % ndim
                                     : ndim - 1 - turn;
        strides[d] = chosen == STEPPED ? 2 * step : chosen == REVERSED ? -step : step;
        step = llabs(strides[d]) * LARGER(shape[d], 1);
    }
    if (chosen == EXPANDED) {
        strides[0] = 0;
    }
}

static void describe(oracle *self, size_t index) {
    const item *described = &self->items->items[index];
    wsync_view *view = &self->views[index];
    *view = (wsync_view)WSYNC_VIEW_INIT;
    view->name = described->name;
    view->dtype = described->dtype;
    view->device = self->device;
    view->ndim = described->ndim;
    view->shape = described->shape;
    if (described->whole) {
        view->global_shape = described->whole->shape;
        view->offset = described->offset;
    }
    if (!self->is_source && described->target_dtype) {
        view->dtype = described->target_dtype;
    }
    layout chosen = self->is_source ? described->source_layout : described->target_layout;
    if (chosen != ROW_MAJOR) {
        choose_strides(chosen, view->ndim, view->shape, self->strides[index]);
        view->strides = self->strides[index];
    }
}

/* The index of the item whose memory this one uses. */
static size_t owner_of(const oracle *self, size_t index) {
    const item *described = &self->items->items[index];
    return described->tied_to && (self->is_source || described->is_tied_in_target)
               ? (size_t)(described->tied_to - self->items->items)
               : index;
}

static size_t arena_of(const oracle *self, size_t index) {
    for (index = owner_of(self, index); self->items->items[index].is_fused; index--) {
    }
    return index % ORACLE_ARENAS;
}

static uint64_t image_offset(const oracle *self, size_t index) {
    return arena_of(self, index) * self->arena_bytes + self->offsets[owner_of(self, index)];
}

/* Places the items in [first, end) side by side from `start`, and gives their size together. */
static uint64_t fuse(oracle *self, size_t first, size_t end, uint64_t start) {
    int64_t pitch = 0;
    for (size_t i = first; i < end; i++) {
        describe(self, i);
        const wsync_view *view = &self->views[i];
        self->offsets[i] = start + (uint64_t)pitch * oracle_element_bytes(view->dtype);
        pitch += view->shape[view->ndim - 1];
    }
    uint64_t size = 0;
    for (size_t i = first; i < end; i++) {
        wsync_view *view = &self->views[i];
        int64_t step = 1;
        for (int d = view->ndim - 1; d >= 0; d--) {
            self->strides[i][d] = step;
            step *= LARGER(d == view->ndim - 1 ? pitch : view->shape[d], 1);
        }
        view->strides = self->strides[i];
        size = LARGER(size, (uint64_t)step * oracle_element_bytes(view->dtype));
    }
    return size;
}

static void lay_out(oracle *self) {
    uint64_t used[ORACLE_ARENAS] = {0};
    for (size_t i = 0, end = 1; i < self->count; i = end++) {
        while (end < self->count && self->items->items[end].is_fused) {
            end++;
        }
        describe(self, i);
        extent bytes = extent_of(&self->views[i]);
        /* Every other tensor is as well aligned as a framework's, and the rest barely at all. */
        uint64_t alignment = i % 2 ? oracle_element_bytes(self->views[i].dtype) : 64;
        uint64_t start = round_up(used[i % ORACLE_ARENAS] + GUARD_BYTES, alignment);
        self->offsets[i] = start + (uint64_t)-bytes.lowest;
        bytes.size = end > i + 1 ? fuse(self, i, end, start) : bytes.size;
        used[i % ORACLE_ARENAS] = start + bytes.size;
        self->arena_bytes = LARGER(self->arena_bytes, start + bytes.size);
    }
    self->arena_bytes += GUARD_BYTES;
}

wsync_status oracle_reallocate(oracle *self, wsync_error *error) {
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        place_release(self->device, self->arenas[i]);
        self->arenas[i] = NULL;
    }
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        TRY(place_allocate(self->device, self->arena_bytes, &self->arenas[i], error));
    }
    for (size_t i = 0; i < self->count; i++) {
        char *first = self->arenas[arena_of(self, i)] + self->offsets[owner_of(self, i)];
        self->views[i].strides = self->views[owner_of(self, i)].strides;
        self->views[i].data = element_count(&self->views[i]) ? first : NULL;
    }
    return oracle_write(self, POISON, error);
}

wsync_status oracle_create(oracle *self, const catalog *items, bool is_source, wsync_device device,
                           wsync_error *error) {
    *self = (oracle){device, is_source, items, .count = items->count};
    self->views = calloc(self->count + 1, sizeof *self->views);
    self->strides = calloc(self->count + 1, sizeof *self->strides);
    self->offsets = calloc(self->count + 1, sizeof *self->offsets);
    if (!self->views || !self->strides || !self->offsets) {
        return error_no_memory(error);
    }
    lay_out(self);
    TRY(place_allocate(WSYNC_CPU, ORACLE_ARENAS * self->arena_bytes, &self->image, error));
    TRY(place_allocate(device, ORACLE_ARENAS * self->arena_bytes, &self->staged, error));
    return oracle_reallocate(self, error);
}

void oracle_destroy(oracle *self) {
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        place_release(self->device, self->arenas[i]);
    }
    place_release(self->device, self->staged);
    place_release(WSYNC_CPU, self->image);
    free(self->offsets);
    free(self->strides);
    free(self->views);
    *self = (oracle){0};
}

static void draw_image(oracle *self, int64_t version) {
    memset(self->image, POISON_BYTE, ORACLE_ARENAS * self->arena_bytes);
    for (size_t i = 0; i < self->count; i++) {
        const item *described = &self->items->items[i];
        int64_t held = !self->is_source && described->stale ? described->stale : version;
        if (held != POISON && version != POISON) {
            oracle_draw(described, held, &self->views[i], self->image + image_offset(self, i));
        }
    }
}

wsync_status oracle_stage(oracle *self, int64_t version, wsync_error *error) {
    draw_image(self, version);
    return place_copy_now(self->device, self->staged, self->image,
                          ORACLE_ARENAS * self->arena_bytes, error);
}

wsync_status oracle_queue_write(oracle *self, wsync_stream stream, wsync_error *error) {
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        TRY(place_queue_copy(self->device, self->arenas[i], self->staged + i * self->arena_bytes,
                             self->arena_bytes, stream, error));
    }
    return WSYNC_OK;
}

wsync_status oracle_write(oracle *self, int64_t version, wsync_error *error) {
    draw_image(self, version);
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        TRY(place_copy_now(self->device, self->arenas[i], self->image + i * self->arena_bytes,
                           self->arena_bytes, error));
    }
    return WSYNC_OK;
}

char *oracle_staged(const oracle *self, size_t index) {
    return self->staged + image_offset(self, index);
}

static wsync_status explain(const oracle *self, const char *found, int64_t version,
                            wsync_error *error) {
    uint64_t at = 0;
    while (found[at] == self->image[at]) {
        at++;
    }
    const char *name = "a guard";
    uint64_t within = at;
    for (size_t i = 0; i < self->count; i++) {
        extent bytes = extent_of(&self->views[i]);
        uint64_t start = image_offset(self, i) + (uint64_t)bytes.lowest;
        if (at >= start && at < start + bytes.size) {
            name = self->views[i].name;
            within = at - start;
        }
    }
    return error_set(error, WSYNC_ERR_CORRUPT,
                     "oracle: byte %" PRIu64 " of %s is %02x, not %02x, in version %" PRId64,
                     within, name, (uint8_t)found[at], (uint8_t)self->image[at], version);
}

wsync_status oracle_check(oracle *self, int64_t version, wsync_error *error) {
    uint64_t size = ORACLE_ARENAS * self->arena_bytes;
    char *found = NULL;
    TRY(place_allocate(WSYNC_CPU, size, &found, error));
    wsync_status status = WSYNC_OK;
    for (size_t i = 0; i < ORACLE_ARENAS && status == WSYNC_OK; i++) {
        status = place_copy_now(self->device, found + i * self->arena_bytes, self->arenas[i],
                                self->arena_bytes, error);
    }
    draw_image(self, version);
    if (status == WSYNC_OK && memcmp(found, self->image, size) != 0) {
        status = explain(self, found, version, error);
    }
    place_release(WSYNC_CPU, found);
    return status;
}
