#include "tests/end_to_end/shards/draw.h"

#include <stdio.h>

#include "common/base/memory.h"

static const wsync_dtype floats[] = {WSYNC_FLOAT32, WSYNC_BFLOAT16, WSYNC_FLOAT16};
static uint64_t state;
static bool is_even;

void draw_seed(uint64_t seed) {
    state = seed * UINT64_C(0xd1342543de82ef95);
    is_even = seed % 4 == 2;
}

bool draw_is_even(void) {
    return is_even;
}

int64_t draw_below(int64_t end) {
    uint64_t bits = state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    bits = (bits ^ (bits >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    return (int64_t)((bits ^ (bits >> 32)) % (uint64_t)LARGER(end, 1));
}

bool draw_one_in(int64_t odds) {
    return draw_below(odds) == 0;
}

static bool is_packed(const item *self) {
    return wsync_dtype_bits(self->dtype) < 8;
}

static int even_axis(const item *tensor) {
    return (int)tensor->dtype % LARGER(tensor->ndim, 1);
}

/* A model with no bytes at all cannot be published. */
static void draw_tensor(item *self, bool may_be_empty) {
    static const int64_t longest[] = {0, 3000, 70, 18, 9};
    self->dtype =
        draw_one_in(2) ? floats[draw_below(3)] : (wsync_dtype)(1 + draw_below(WSYNC_FLOAT4_E2M1FN));
    self->castable = self->dtype >= WSYNC_FLOAT16 && self->dtype <= WSYNC_FLOAT32;
    self->ndim = is_packed(self) ? 2 : (int)draw_below(ITEM_MOST_DIMS + 1);
    for (int d = 0; d < self->ndim; d++) {
        self->shape[d] = draw_one_in(25) && may_be_empty ? 0 : 1 + draw_below(longest[self->ndim]);
    }
    self->shape[even_axis(self)] +=
        is_even && self->ndim > 0 ? self->shape[even_axis(self)] % 2 : 0;
    self->shape[1] *= is_packed(self) ? 4 : 1;
}

void draw_model(void) {
    catalog *model = fixture.items;
    model->count = 0;
    for (int64_t i = 0, count = 1 + draw_below(8); i < count; i++) {
        item *added = catalog_add(model, "", WSYNC_UINT8, "");
        const item *earlier = &model->items[draw_below(i)];
        if (i > 0 && !earlier->tied_to && draw_one_in(4)) {
            *added = *earlier;
            added->tied_to = earlier;
        } else if (i > 0 && !earlier->tied_to && is_even && draw_one_in(2)) {
            *added = *earlier;
        } else {
            draw_tensor(added, i > 0);
        }
        snprintf(added->name, sizeof added->name, "%c.%d", i == 0 || draw_one_in(2) ? 'a' : 'b',
                 (int)i);
    }
}

static layout draw_layout(const item *self) {
    return is_packed(self) || draw_one_in(2) ? ROW_MAJOR : (layout)draw_below(EXPANDED);
}

static catalog *holdings_of(int64_t rank) {
    return trainers.ranks[(size_t)rank % LARGER(trainers.count, 1)]->script.items;
}

static bool is_whole(const item *shard) {
    return memcmp(shard->shape, shard->whole->shape, sizeof shard->shape) == 0;
}

/* All of a tensor cannot be given twice. */
static void drop_repeat(catalog *from) {
    const item *last = &from->items[from->count - 1];
    const item *first = catalog_find(from, last->name);
    from->count -= first != last && is_whole(first) && is_whole(last);
}

static void give(const item *cell, int64_t first_rank, int64_t replicas) {
    for (int64_t rank = first_rank; rank < first_rank + replicas; rank++) {
        item *held = shard_add(holdings_of(rank), cell->whole);
        *held = *cell;
        held->source_layout = draw_layout(held);
        drop_repeat(holdings_of(rank));
    }
}

/* The next of `left` parts along an axis, which may be empty. */
static void draw_next_part(item *cell, int axis, int64_t left) {
    cell->offset[axis] += cell->shape[axis];
    int64_t rest = cell->whole->shape[axis] - cell->offset[axis];
    int64_t drawn = draw_below(2 * rest / left + 2);
    cell->shape[axis] = left == 1 ? rest : SMALLER(rest, drawn);
}

/* As FSDP does, or with four ranks HSDP. */
static void deal_evenly(item cell) {
    int axis = even_axis(&cell);
    int64_t parts = trainers.count == 4 ? 2 : (int64_t)trainers.count;
    int64_t length = cell.shape[axis];
    for (int64_t rank = 0; rank < (int64_t)trainers.count; rank++) {
        int64_t part = rank % parts;
        cell.offset[axis] = part * (length / parts);
        cell.shape[axis] = part + 1 < parts ? length / parts : length - cell.offset[axis];
        give(&cell, rank, 1);
    }
}

/* A grid, whose rows each have cuts of their own. Its cells go round the ranks. */
static void deal(const item *tensor, bool whole) {
    int64_t ranks = (int64_t)trainers.count;
    item cell = *tensor;
    cell.whole = tensor;
    int64_t rank = draw_below(ranks);
    int64_t replicas = draw_one_in(3) ? 1 + draw_below(ranks) : 1;
    if (whole || tensor->ndim == 0 || is_packed(tensor) || (!is_even && draw_one_in(4))) {
        give(&cell, is_even ? ranks - 1 : rank, is_even ? 1 : replicas);
        return;
    }
    if (is_even) {
        deal_evenly(cell);
        return;
    }
    int down = (int)draw_below(tensor->ndim);
    int across = draw_one_in(2) ? down : (int)draw_below(tensor->ndim);
    int64_t columns = across == down ? 0 : 1 + draw_below(3);
    cell.shape[down] = 0;
    for (int64_t rows = draw_one_in(2) ? ranks : 1 + draw_below(6); rows > 0; rows--) {
        draw_next_part(&cell, down, rows);
        if (columns == 0) {
            give(&cell, rank++, replicas);
            continue;
        }
        cell.offset[across] = cell.shape[across] = 0;
        for (int64_t left = columns; left > 0; left--) {
            draw_next_part(&cell, across, left);
            give(&cell, rank++, replicas);
        }
    }
}

/* Adds a shard of `tensor` for each that the catalog has of the tensor that it is tied to. */
static void add_ties(catalog *into, const item *tensor, bool in_target) {
    for (size_t i = 0, count = into->count; i < count; i++) {
        const item *original = &into->items[i];
        if (original->whole == tensor->tied_to) {
            item *added = &into->items[into->count++];
            *added = *original;
            memcpy(added->name, tensor->name, sizeof added->name);
            added->whole = tensor;
            added->tied_to = original;
            added->is_tied_in_target = in_target;
            added->is_fused = false;
        }
    }
}

void draw_holdings(bool whole) {
    for (size_t rank = 0; rank < trainers.count; rank++) {
        holdings_of((int64_t)rank)->count = 0;
    }
    for (size_t i = 0; i < fixture.items->count; i++) {
        const item *tensor = &fixture.items->items[i];
        for (size_t rank = 0; tensor->tied_to && rank < trainers.count; rank++) {
            add_ties(holdings_of((int64_t)rank), tensor, false);
        }
        if (!tensor->tied_to) {
            deal(tensor, whole);
        }
    }
}

static wsync_dtype sent_dtype(const item *self, draw_terms terms) {
    return self->castable && terms.narrowed ? terms.narrowed : self->dtype;
}

static bool can_fuse(const item *left, const item *right) {
    return left->ndim > 0 && right->ndim > 0 && !is_packed(right) && !left->tied_to &&
           left->target_layout == ROW_MAJOR &&
           wsync_dtype_bits(left->target_dtype) == wsync_dtype_bits(right->target_dtype);
}

static void add_destination(catalog *into, const item *tensor, draw_terms terms, bool whole) {
    item *added = shard_add(into, tensor);
    for (int d = 0; !whole && d < added->ndim; d++) {
        if (draw_one_in(2) && !(is_even && d == even_axis(tensor))) {
            added->offset[d] = draw_below(tensor->shape[d]);
            added->shape[d] -= added->offset[d];
            added->shape[d] -= draw_below(added->shape[d] + 1);
        }
    }
    added->target_dtype =
        terms.casts && tensor->castable ? floats[draw_below(3)] : sent_dtype(tensor, terms);
    added->target_dtype = catalog_find(into, added->name)->target_dtype;
    added->is_fused = into->count > 1 && can_fuse(added - 1, added);
    added->target_layout = added->is_fused ? ROW_MAJOR : draw_layout(added);
    drop_repeat(into);
}

static const item *holder_of(const item *shard) {
    return shard->whole->tied_to ? shard->whole->tied_to : shard->whole;
}

static bool has_the_same_bytes(const item *a, const item *b) {
    return holder_of(a) == holder_of(b) && memcmp(a->offset, b->offset, sizeof a->offset) == 0 &&
           memcmp(a->shape, b->shape, sizeof a->shape) == 0;
}

/* Marks what is not selected, and adds up the rest. */
static uint64_t count_wanted(catalog *wanted, draw_terms terms) {
    uint64_t bytes = 0;
    for (item *next = wanted->items; next < wanted->items + wanted->count; next++) {
        next->stale = terms.selects && next->name[0] != DRAW_SELECTION[0] ? POISON : 0;
        bool counts = !next->stale;
        for (const item *earlier = wanted->items; terms.keeps_ties && earlier < next; earlier++) {
            counts = counts && (earlier->stale || !has_the_same_bytes(earlier, next));
        }
        bytes += counts ? shard_bytes(next, sent_dtype(next, terms)) : 0;
    }
    return bytes;
}

uint64_t draw_destinations(catalog *into, draw_terms terms) {
    into->count = 0;
    bool all_whole = draw_one_in(6);
    for (size_t i = 0; i < fixture.items->count; i++) {
        const item *tensor = &fixture.items->items[i];
        bool whole = all_whole || is_packed(tensor) || draw_one_in(5);
        if (tensor->tied_to && !draw_one_in(3)) {
            add_ties(into, tensor, !terms.selects && draw_one_in(2));
            continue;
        }
        /* A selection that takes none of the destinations is refused, and all take the first. */
        bool is_left_out = draw_one_in(8) && !(terms.selects && i == 0);
        int64_t parts = is_left_out ? 0 : whole || tensor->ndim == 0 ? 1 : 1 + draw_below(2);
        for (int64_t part = 0; part < parts; part++) {
            add_destination(into, tensor, terms, whole);
        }
    }
    return count_wanted(into, terms);
}

uint64_t draw_load(catalog *into, draw_terms terms) {
    into->count = 0;
    /* test_shard_map.c has the order of several ranks' tensors. */
    into->is_unordered = trainers.count > 1;
    for (size_t rank = 0; rank < trainers.count; rank++) {
        const catalog *held = holdings_of((int64_t)rank);
        for (const item *next = held->items; next < held->items + held->count; next++) {
            if (!catalog_find(into, next->name)) {
                item *added = shard_add(into, next->whole);
                added->target_dtype = sent_dtype(added, terms);
                added->source_layout = next->source_layout; /* as it may be borrowed */
            }
        }
    }
    return count_wanted(into, terms);
}
