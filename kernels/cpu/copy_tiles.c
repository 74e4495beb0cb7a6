/* Walks a batch's tiles on one thread. Every layout is reduced to lines: elements at equal steps,
 * which pass through small buffers if they must be gathered, cast or scattered. */
#include "kernels/copy_records.h"
#include "kernels/cpu/copy_loops.h"
#include "kernels/cpu/tiles.h"

enum {
    PIECE_BYTES = 1024,
    /* From this size on, a batch's stores bypass the cache. A smaller batch fits in the cache, and
     * is written sooner through it. Bypassing pays even for a ring, whose cache lines the reader's
     * core would first have to give up. */
    UNCACHED_FROM_TILES = (1 << 20) / COPY_TILE_BYTES,
    SHORTEST_UNCACHED_LINE = 128
};

/* One thread's work on one box. */
typedef struct box_run {
    const copy_loops *loops;
    const copy_record *box;
    copy_place origin;
    unsigned source_size;
    unsigned target_size;
    bool casts;
    bool bypass_cache;
    bool digests_source; /* without a cast, this serves both digests */
    bool digests_target;
    uint64_t source_sum;
    uint64_t target_sum;
} box_run;

static uint64_t digest_line(const box_run *run, const char *values, size_t count, unsigned size,
                            uint64_t position, uint64_t position_step) {
    return position_step == 1 ? run->loops->digest(values, count * size, position * size)
                              : copy_digest_elements(values, count, size, position, position_step);
}

/* Stores and digests adjacent values that have the target's type. `sum` is NULL for no digest. */
static void write_values(const box_run *run, const char *values, copy_place at, copy_place step,
                         size_t count, uint64_t *sum) {
    unsigned size = run->target_size;
    size_t bytes = count * size;
    char *target = pointer_to(at.target);
    bool store = run->box->head.store;
    bool bypass_cache = run->bypass_cache && bytes >= SHORTEST_UNCACHED_LINE;
    if (sum && store && step.target == size && step.position == 1) {
        *sum +=
            run->loops->move_and_digest(target, values, bytes, bypass_cache, at.position * size);
        return;
    }
    if (store && step.target == size) {
        run->loops->move(target, values, bytes, bypass_cache);
    } else if (store) {
        copy_elements(target, (ptrdiff_t)step.target, values, size, count, size);
    }
    if (sum) {
        *sum += digest_line(run, values, count, size, at.position, step.position);
    }
}

/* At most PIECE_BYTES of either type, unless the source is dense and there is no cast. */
static void run_piece(box_run *run, copy_place at, copy_place step, size_t count) {
    _Alignas(64) char gathered[PIECE_BYTES];
    _Alignas(64) char converted[PIECE_BYTES];
    const char *values = pointer_to(at.source);
    unsigned size = run->source_size;
    if (step.source != size) {
        copy_elements(gathered, size, values, (ptrdiff_t)step.source, count, size);
        values = gathered;
    }
    if (!run->casts) {
        write_values(run, values, at, step, count, run->digests_source ? &run->source_sum : NULL);
        return;
    }
    const copy_head *head = &run->box->head;
    run->loops->cast(converted, head->target_type, values, head->source_type, count);
    if (run->digests_source) {
        run->source_sum += digest_line(run, values, count, size, at.position, step.position);
    }
    write_values(run, converted, at, step, count, run->digests_target ? &run->target_sum : NULL);
}

static void run_line(box_run *run, copy_place at, copy_place step, size_t count) {
    if (!run->casts && step.source == run->source_size) {
        run_piece(run, at, step, count);
        return;
    }
    /* Pieces end on the target's cache lines, which stores that bypass the cache must fill
     * whole. */
    size_t full = PIECE_BYTES / (run->casts ? 4 : run->source_size);
    size_t piece = full - at.target % 64 / run->target_size;
    for (size_t done = 0; done < count; done += piece, piece = full) {
        run_piece(run, copy_advance(at, step, done), step, copy_min(piece, count - done));
    }
}

static void run_contiguous(box_run *run, uint64_t first, uint64_t end) {
    const copy_head *head = &run->box->head;
    uint64_t elements = copy_tile_elements(run->source_size, run->target_size);
    uint64_t start = (first - head->first_tile) * elements;
    uint64_t stop = copy_min((end - head->first_tile) * elements, head->columns);
    copy_place step = {run->source_size, run->target_size, 1};
    run_line(run, copy_advance(run->origin, step, start), step, stop - start);
}

static void run_transposed(box_run *run, copy_place corner, copy_tile tile) {
    _Alignas(64) char turned[COPY_TRANSPOSED_ROW_BYTES * COPY_TRANSPOSED_COLUMNS];
    copy_place across = run->box[1].grid.column_step;
    copy_place down = run->box[2].axis.step;
    unsigned size = run->source_size;
    ptrdiff_t pitch = (ptrdiff_t)COPY_TRANSPOSED_COLUMNS * size;
    run->loops->transpose(turned, pitch, pointer_to(corner.source), (ptrdiff_t)across.source,
                          tile.rows, tile.columns, size);

    /* If positions run in the source's order, digesting is far cheaper before transposing than
     * after. */
    bool digests_source = run->digests_source;
    if (digests_source && down.position == 1) {
        for (uint32_t column = 0; column < tile.columns; column++) {
            copy_place at = copy_advance(corner, across, column);
            run->source_sum +=
                digest_line(run, pointer_to(at.source), tile.rows, size, at.position, 1);
        }
        run->digests_source = false;
    }
    corner.source = (uintptr_t)turned;
    across.source = size;
    down.source = (uint64_t)pitch;
    for (uint32_t row = 0; row < tile.rows; row++) {
        run_line(run, copy_advance(corner, down, row), across, tile.columns);
    }
    run->digests_source = digests_source;
}

static void run_tile(box_run *run, uint64_t number) {
    copy_tile tile = copy_find_tile(run->box, number);
    copy_place across = run->box[1].grid.column_step;
    copy_place top = copy_advance(run->origin, across, tile.first_column);
    if (run->box->head.layout == COPY_TRANSPOSED) {
        run_transposed(run, copy_find_row(run->box, top, tile.first_row), tile);
        return;
    }
    for (uint32_t row = 0; row < tile.rows; row++) {
        run_line(run, copy_find_row(run->box, top, tile.first_row + row), across, tile.columns);
    }
}

static void add_to_digest(const copy_launch *launch, uint32_t digest, uint64_t sum) {
    if (launch->digests && digest != COPY_NO_DIGEST) {
        __atomic_fetch_add(&launch->digests[digest], sum, __ATOMIC_RELAXED);
    }
}

static void run_box(const copy_launch *launch, const copy_loops *loops, const copy_record *box,
                    uint64_t first, uint64_t end) {
    const copy_head *head = &box->head;
    bool wants_source = launch->digests && head->source_digest != COPY_NO_DIGEST;
    bool wants_target = launch->digests && head->target_digest != COPY_NO_DIGEST;
    bool casts = head->source_type != head->target_type;
    box_run run = {
        .loops = loops,
        .box = box,
        .origin = copy_origin(head, launch->source_base, launch->target_base,
                              copy_shifts_at(launch->table->bytes, launch->shift_start)),
        .source_size = copy_type_size(head->source_type),
        .target_size = copy_type_size(head->target_type),
        .casts = casts,
        .bypass_cache = launch->batch.tiles >= UNCACHED_FROM_TILES,
        .digests_source = wants_source || (wants_target && !casts),
        .digests_target = wants_target,
    };
    if (head->layout == COPY_CONTIGUOUS) {
        run_contiguous(&run, first, end);
    } else {
        for (uint64_t tile = first; tile < end; tile++) {
            run_tile(&run, tile);
        }
    }
    add_to_digest(launch, head->source_digest, run.source_sum);
    add_to_digest(launch, head->target_digest, casts ? run.target_sum : run.source_sum);
}

void copy_run_tiles(const copy_launch *launch, const copy_loops *loops, uint64_t first,
                    uint64_t end) {
    if (first >= end) {
        return;
    }
    for (const copy_record *box = find_box(launch, sizeof(copy_record), first); first < end;
         box += copy_box_records(&box->head)) {
        uint64_t stop = copy_min(end, box->head.tile_end);
        run_box(launch, loops, box, first, stop);
        first = stop;
    }
    loops->fence();
}
