/* Walks a batch's FP8 tiles on one thread. Neighbouring blocks are taken together as a band, row by
 * row, since a block's own rows are too short for the prefetcher and for stores that bypass the
 * cache. */
#include <fenv.h>

#include "kernels/cpu/copy_loops.h"
#include "kernels/cpu/tiles.h"
#include "kernels/fp8_records.h"

enum {
    BAND_BLOCKS = 32,
    ROWS_MEASURED_TOGETHER = 8,
    UNCACHED_FROM_TILES = (1 << 20) / (FP8_BLOCK * FP8_BLOCK),
    SHORTEST_UNCACHED_LINE = 256,
    FLUSH_SUBNORMALS = 0x8040 /* in MXCSR: results and operands */
};

typedef struct band {
    const copy_launch *launch;
    const copy_loops *loops;
    const fp8_record *box;
    fp8_tile tile; /* the first block's, with columns that run on to the last */
    int blocks;
    unsigned size;   /* of a source element */
    uint64_t source; /* of the corner, in dense rows */
    uint64_t pitch;
} band;

static const char *source_at(const band *self, int row, int column) {
    return pointer_to(self->source + (uint64_t)row * self->pitch + (uint64_t)column * self->size);
}

static size_t length_of(fp8_span span) {
    return (size_t)(span.end - span.first);
}

static fp8_span part_in_block(fp8_span columns, int block) {
    int first = block * FP8_BLOCK;
    return (fp8_span){columns.first > first ? columns.first : first,
                      columns.end < first + FP8_BLOCK ? columns.end : first + FP8_BLOCK};
}

/* Other threads may have other parts of the block. Positive floats are ordered as their bits. */
static void raise_scale(uint64_t address, float scale) {
    uint32_t *kept = (uint32_t *)pointer_to(address);
    uint32_t old = __atomic_load_n(kept, __ATOMIC_RELAXED);
    while (old < fp8_bits_of(scale) &&
           !__atomic_compare_exchange_n(kept, &old, fp8_bits_of(scale), true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
    }
}

static void measure(const band *self) {
    float largest[BAND_BLOCKS] = {0};
    fp8_span rows = self->tile.read_rows;
    for (int row = rows.first; row < rows.end; row += ROWS_MEASURED_TOGETHER) {
        size_t height = copy_min(ROWS_MEASURED_TOGETHER, (uint64_t)(rows.end - row));
        for (int block = 0; block < self->blocks; block++) {
            fp8_span part = part_in_block(self->tile.read_columns, block);
            float found =
                self->loops->fp8_largest(source_at(self, row, part.first), self->box->source_type,
                                         (ptrdiff_t)self->pitch, height, length_of(part));
            largest[block] = found > largest[block] ? found : largest[block];
        }
    }
    for (int block = 0; block < self->blocks; block++) {
        uint64_t address = self->tile.scale + (uint64_t)block * sizeof(float);
        float scale = fp8_scale_of(largest[block]);
        if (self->box->pass == FP8_MEASURE) {
            raise_scale(address, scale);
        } else {
            __atomic_store_n((uint32_t *)pointer_to(address), fp8_bits_of(scale), __ATOMIC_RELAXED);
        }
    }
}

/* Gives the line's digest, if the launch has digests. */
static uint64_t write_line(const band *self, const char *line, copy_place at, size_t count) {
    const fp8_record *box = self->box;
    copy_place step = box->columns.step;
    bool digests = self->launch->digests && box->digest != COPY_NO_DIGEST;
    bool bypass_cache =
        self->launch->batch.tiles >= UNCACHED_FROM_TILES && count >= SHORTEST_UNCACHED_LINE;
    char *target = pointer_to(at.target);
    if (step.target == 1 && digests && step.position == 1) {
        return self->loops->move_and_digest(target, line, count, bypass_cache, at.position);
    }
    if (step.target == 1) {
        self->loops->move(target, line, count, bypass_cache);
    } else if (box->store) {
        copy_elements(target, (ptrdiff_t)step.target, line, 1, count, 1);
    }
    if (!digests) {
        return 0;
    }
    return step.position == 1 ? self->loops->digest(line, count, at.position)
                              : copy_digest_elements(line, count, 1, at.position, step.position);
}

static void encode(const band *self) {
    const fp8_record *box = self->box;
    _Alignas(64) char line[BAND_BLOCKS * FP8_BLOCK];
    float factors[BAND_BLOCKS];
    const uint32_t *scales = (const uint32_t *)pointer_to(self->tile.scale);
    for (int block = 0; block < self->blocks; block++) {
        factors[block] = 1 / fp8_float_of(__atomic_load_n(&scales[block], __ATOMIC_RELAXED));
    }
    fp8_span columns = self->tile.columns;
    copy_place top = copy_advance(self->tile.corner, box->columns.step, (uint64_t)columns.first);
    uint64_t sum = 0;
    for (int row = self->tile.rows.first; row < self->tile.rows.end; row++) {
        for (int block = 0; block < self->blocks; block++) {
            fp8_span part = part_in_block(columns, block);
            self->loops->fp8_encode(line + part.first, source_at(self, row, part.first),
                                    box->source_type, length_of(part), factors[block]);
        }
        sum += write_line(self, line + columns.first,
                          copy_advance(top, box->rows.step, (uint64_t)row), length_of(columns));
    }
    if (sum != 0) {
        __atomic_fetch_add(&self->launch->digests[box->digest], sum, __ATOMIC_RELAXED);
    }
}

static void run_band(const band *self) {
    if (self->box->pass != FP8_ENCODE) {
        measure(self);
    }
    if (fp8_has_values(self->box, self->launch->digests)) {
        encode(self);
    }
}

/* One block whose rows are not dense in the source. */
static void run_gathered(band self) {
    _Alignas(64) char dense[sizeof(float) * FP8_BLOCK * FP8_BLOCK];
    fp8_span rows = self.tile.read_rows;
    fp8_span columns = self.tile.read_columns;
    uint64_t down = self.box->rows.step.source;
    uint64_t across = self.box->columns.step.source;
    uint64_t from = self.source + (uint64_t)rows.first * down + (uint64_t)columns.first * across;
    self.source = (uintptr_t)dense;
    self.pitch = (uint64_t)FP8_BLOCK * self.size;
    char *into = dense + ((size_t)rows.first * FP8_BLOCK + (size_t)columns.first) * self.size;
    if (down == self.size) {
        self.loops->transpose(into, (ptrdiff_t)self.pitch, pointer_to(from), (ptrdiff_t)across,
                              length_of(rows), length_of(columns), self.size);
    } else {
        for (size_t row = 0; row < length_of(rows); row++) {
            copy_elements(into + row * self.pitch, self.size, pointer_to(from + row * down),
                          (ptrdiff_t)across, length_of(columns), self.size);
        }
    }
    run_band(&self);
}

/* Runs some tiles from `first` on, and gives their number. */
static uint64_t run_some(const copy_launch *launch, const copy_loops *loops, const fp8_record *box,
                         uint64_t first, uint64_t end) {
    band self = {.launch = launch,
                 .loops = loops,
                 .box = box,
                 .tile = fp8_find_tile(box, first, launch->source_base, launch->target_base),
                 .blocks = 1,
                 .size = copy_type_size(box->source_type),
                 .pitch = box->rows.step.source};
    self.source = self.tile.corner.source;
    if (box->columns.step.source != self.size) {
        run_gathered(self);
        return 1;
    }
    uint64_t blocks = copy_min(copy_min(end - first, self.tile.tiles_left), BAND_BLOCKS);
    fp8_tile last = fp8_find_tile(box, first + blocks - 1, 0, 0);
    self.blocks = (int)blocks;
    self.tile.columns.end = (self.blocks - 1) * FP8_BLOCK + last.columns.end;
    self.tile.read_columns.end = (self.blocks - 1) * FP8_BLOCK + last.read_columns.end;
    run_band(&self);
    return blocks;
}

void fp8_run_tiles(const copy_launch *launch, const copy_loops *loops, uint64_t first,
                   uint64_t end) {
    /* The caller's thread may round another way, or trap on an overflow. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
    /* Subnormals round to zero either way, and take twenty times as long unless flushed. */
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | FLUSH_SUBNORMALS);
#endif
    for (const fp8_record *box = find_box(launch, sizeof(fp8_record), first); first < end;) {
        first += run_some(launch, loops, box, first, end);
        box += first == box->head.tile_end;
    }
    loops->fence();
    fesetenv(&callers);
}
