#include "common/shard/overlaps.h"

#include <stdlib.h>

#include "common/shard/partition.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

enum {
    STEPS_FOR_A_LIST = 1 << 21,
    STEPS_FOR_EACH_VIEW = 256
};

/* The bytes of a view: a run of them, repeated along each axis. */
typedef struct footprint {
    uint64_t begin;
    uint64_t end;
    int ndim;
    uint64_t steps[WSYNC_MAX_DIMS]; /* rising, and all longer than the run */
    uint64_t counts[WSYNC_MAX_DIMS];
} footprint;

typedef struct extent {
    wsync_device device;
    uint32_t view;
    uint64_t begin;
    uint64_t end;
} extent;

typedef enum sharing {
    SHARES_NOTHING,
    MAY_SHARE,
    SHARES
} sharing;

static footprint footprint_of(const wsync_view *view, const extent *reached) {
    footprint made = {.begin = reached->begin, .end = reached->end};
    uint64_t run = dtype_word_bytes(view->dtype);
    bool is_taken[WSYNC_MAX_DIMS] = {0};
    for (int taken = 0; view->strides != NULL && taken < view->ndim; taken++) {
        int least = -1;
        for (int axis = 0; axis < view->ndim; axis++) {
            if (!is_taken[axis] &&
                (least < 0 || llabs(view->strides[axis]) < llabs(view->strides[least]))) {
                least = axis;
            }
        }
        is_taken[least] = true;
        uint64_t step = (uint64_t)llabs(view->strides[least]) * dtype_word_bytes(view->dtype);
        uint64_t count = (uint64_t)view->shape[least];
        if (made.ndim == 0 && step <= run) {
            run += step * (count - 1);
        } else if (count > 1) {
            made.steps[made.ndim] = step;
            made.counts[made.ndim++] = count;
        }
    }
    return made;
}

/* If memory is cut into periods from the footprint's first byte, the footprint touches at most this
 * many bytes at the start of each. */
static uint64_t reach_within(const footprint *self, uint64_t period) {
    uint64_t reach = self->end - self->begin;
    for (int axis = 0; axis < self->ndim; axis++) {
        reach -= self->steps[axis] % period == 0 ? self->steps[axis] * (self->counts[axis] - 1) : 0;
    }
    return reach;
}

/* Whether the two never meet because, within one of `strided`'s steps, they always use different
 * bytes, as two column ranges of a matrix do. */
static bool are_interleaved(const footprint *strided, const footprint *other) {
    const footprint *first = strided->begin < other->begin ? strided : other;
    const footprint *second = first == strided ? other : strided;
    for (int axis = 0; axis < strided->ndim; axis++) {
        uint64_t period = strided->steps[axis];
        uint64_t lag = (second->begin - first->begin) % period;
        if (reach_within(first, period) <= lag && reach_within(second, period) <= period - lag) {
            return true;
        }
    }
    return false;
}

/* The part of a footprint that is `count` repeats along its last axis, from number `first`. */
static footprint cut_of(const footprint *self, uint64_t first, uint64_t count) {
    footprint cut = *self;
    int axis = self->ndim - 1;
    cut.begin += first * self->steps[axis];
    cut.end -= (self->counts[axis] - first - count) * self->steps[axis];
    cut.counts[axis] = count;
    cut.ndim -= count == 1;
    return cut;
}

static uint64_t longest_step(const footprint *self) {
    return self->ndim > 0 ? self->steps[self->ndim - 1] : 0;
}

/* Halves the footprint with the longer step and compares each half, until the answer is certain or
 * the budget is spent. */
/* NOLINTNEXTLINE(misc-no-recursion): each level halves a count, so there are few. */
static sharing compare(const footprint *a, const footprint *b, int64_t *budget) {
    if (a->end <= b->begin || b->end <= a->begin) {
        return SHARES_NOTHING;
    }
    if (--*budget < 0) {
        return MAY_SHARE;
    }
    if (a->ndim == 0 && b->ndim == 0) {
        return SHARES;
    }
    if (are_interleaved(a, b) || are_interleaved(b, a)) {
        return SHARES_NOTHING;
    }
    const footprint *halved = longest_step(a) > longest_step(b) ? a : b;
    const footprint *whole = halved == a ? b : a;
    uint64_t count = halved->counts[halved->ndim - 1];
    footprint half = cut_of(halved, 0, count / 2);
    sharing found = compare(&half, whole, budget);
    half = cut_of(halved, count / 2, count - count / 2);
    return found != SHARES_NOTHING ? found : compare(&half, whole, budget);
}

static int by_address(const void *left, const void *right) {
    const extent *a = left;
    const extent *b = right;
    if (a->device != b->device) {
        return a->device < b->device ? -1 : 1;
    }
    return (a->begin > b->begin) - (a->begin < b->begin);
}

static wsync_status note(overlaps *self, const view_list *list, overlap pair, sharing found,
                         wsync_error *error) {
    if (self->is_shared == NULL) {
        self->is_shared = calloc(list->described.count, sizeof(bool));
    }
    if (self->is_shared == NULL ||
        !array_reserve(&self->pairs, &self->capacity, self->count + 1, sizeof(overlap))) {
        return error_no_memory(error);
    }
    self->is_shared[pair.first] = self->is_shared[pair.second] = true;
    if (found == SHARES) {
        self->pairs[self->count++] = pair;
    }
    return WSYNC_OK;
}

static bool reaches(const extent *first, const extent *later) {
    return first->device == later->device && later->begin < first->end;
}

static wsync_status sweep(overlaps *self, const view_list *list, const extent *sorted, size_t count,
                          wsync_error *error) {
    int64_t budget = STEPS_FOR_A_LIST + STEPS_FOR_EACH_VIEW * (int64_t)count;
    const extent *end = sorted + count;
    /* Once the budget is spent, every pair counts as sharing. Views before this one are then marked
     * already, and skipping them keeps the time linear. */
    const extent *first_unmarked = sorted;
    for (const extent *a = sorted; a + 1 < end; a++) {
        if (!reaches(a, a + 1)) {
            continue;
        }
        footprint first = footprint_of(&list->views[a->view], a);
        for (const extent *b = LARGER(a + 1, first_unmarked); b < end && reaches(a, b); b++) {
            footprint second = footprint_of(&list->views[b->view], b);
            sharing found = compare(&first, &second, &budget);
            if (found != SHARES_NOTHING) {
                TRY(note(self, list, (overlap){a->view, b->view}, found, error));
            }
            first_unmarked = budget < 0 ? b + 1 : first_unmarked;
        }
    }
    return WSYNC_OK;
}

wsync_status overlaps_find(overlaps *self, const view_list *list, wsync_error *error) {
    const manifest *described = &list->described;
    extent *extents = calloc(described->count + 1, sizeof(*extents));
    if (extents == NULL) {
        return error_no_memory(error);
    }
    size_t count = 0;
    for (uint32_t i = 0; i < described->count; i++) {
        const wsync_view *view = &list->views[i];
        int64_t low = 0;
        int64_t high = 0;
        if (described->entries[i].original == i && described->entries[i].bytes > 0 &&
            view_extent(view, &low, &high)) {
            uintptr_t data = (uintptr_t)view->data;
            extents[count++] =
                (extent){view->device, i, data + (uint64_t)low, data + (uint64_t)high};
        }
    }
    qsort(extents, count, sizeof(*extents), by_address);
    wsync_status status = sweep(self, list, extents, count, error);
    free(extents);
    return status;
}

void overlaps_destroy(overlaps *self) {
    free(self->is_shared);
    free(self->pairs);
    *self = (overlaps){0};
}

/* `position` is in the whole tensor. */
static uint64_t address_of(const wsync_view *view, const int64_t *position) {
    region part = region_of_view(view);
    int64_t elements = 0;
    int64_t row_major = 1;
    for (int axis = view->ndim - 1; axis >= 0; row_major *= view->shape[axis--]) {
        int64_t stride = view->strides != NULL ? view->strides[axis] : row_major;
        elements += (position[axis] - part.offset[axis]) * stride;
    }
    return (uintptr_t)view->data + (uint64_t)elements * dtype_word_bytes(view->dtype);
}

bool views_place_alike(const wsync_view *a, const wsync_view *b) {
    box both = {0};
    bool alike = a->dtype == b->dtype &&
                 box_intersect(&both, region_of_view(a), region_of_view(b)) > 0 &&
                 address_of(a, both.offset) == address_of(b, both.offset);
    for (int axis = 0; alike && axis < a->ndim; axis++) {
        both.offset[axis] += both.shape[axis] - 1;
        alike = address_of(a, both.offset) == address_of(b, both.offset);
    }
    return alike;
}
