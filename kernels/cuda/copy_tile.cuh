/* How one block of threads copies one tile, for each layout. */
#ifndef KERNELS_CUDA_COPY_TILE_CUH
#define KERNELS_CUDA_COPY_TILE_CUH

#include "kernels/cuda/copy_job.cuh"

constexpr unsigned BLOCK_THREADS = 256;
constexpr unsigned STAGE_BYTES = COPY_TRANSPOSED_ROW_BYTES * COPY_TRANSPOSED_COLUMNS;

/* One thread's digests. Without a cast, the source's serves for both. */
struct tile_digests {
    bool of_source;
    bool of_target;
    uint64_t source_sum;
    uint64_t target_sum;
};

/* Divides a group's number in its tile by the groups in a row, with one multiplication. */
struct small_divisor {
    uint32_t reciprocal;

    DEVICE explicit small_divisor(uint32_t divisor) : reciprocal((1U << 31) / divisor + 1) {
    }
    /* Exact while the number times the divisor is below 2^31. */
    DEVICE uint32_t divide(uint32_t number) const {
        return __umulhi(2 * number, reciprocal);
    }
};

template <copy_type From, copy_type To> struct tile_copy {
    static constexpr unsigned source_size = copy_type_size(From);
    static constexpr unsigned target_size = copy_type_size(To);
    static constexpr int full = group_elements(source_size, target_size);

    const copy_job &job;
    tile_digests &digests;
    bool store;
    uint32_t rows;
    uint32_t columns;

    static DEVICE copy_place dense() {
        return {source_size, target_size, 1};
    }

    template <int Count>
    DEVICE void emit(const group<source_size, Count> &values, copy_place at, uint64_t position_step,
                     presence present) {
        auto cast = cast_group<From, To, target_size>(values);
        if (store) {
            cast.store(at.target, present);
        }
        if (digests.of_source) {
            digests.source_sum += values.digest(at.position, position_step);
        }
        if (From != To && digests.of_target) {
            digests.target_sum += cast.digest(at.position, position_step);
        }
    }

    /* Whole, aligned groups only; `locate` gives the place of each. */
    template <typename Locate> DEVICE void run_aligned(uint32_t groups, Locate locate) {
        constexpr int depth = 8; /* a whole tile is in flight at once */
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < groups; first += depth * BLOCK_THREADS) {
            group<source_size, full> values[depth];
#pragma unroll
            for (int i = 0; i < depth; i++) {
                if (first + i * BLOCK_THREADS < groups) {
                    values[i].load_aligned(locate(first + i * BLOCK_THREADS).source);
                }
            }
#pragma unroll
            for (int i = 0; i < depth; i++) {
                if (first + i * BLOCK_THREADS < groups) {
                    emit(values[i], locate(first + i * BLOCK_THREADS), 1, {0, full});
                }
            }
        }
    }

    DEVICE void run_aligned_rows() {
        copy_place corner = job.corner;
        uint32_t row_groups = columns / full;
        if (rows == 1) {
            run_aligned(row_groups, [=](uint32_t index) {
                return copy_advance(corner, dense(), index * full);
            });
            return;
        }
        copy_place down = job.down;
        small_divisor per_row(row_groups);
        run_aligned(row_groups * rows, [=](uint32_t index) {
            uint32_t row = per_row.divide(index);
            return copy_advance(copy_advance(corner, down, row), dense(),
                                (index - row * row_groups) * full);
        });
    }

    /* A row's groups are aligned in the target, so the first may begin before the row does. */
    template <int Count> DEVICE int first_column_of(uint32_t index, copy_place row) const {
        return int(index * Count) - int(row.target / target_size % Count);
    }

    DEVICE presence presence_at(int column) const {
        return {-column, int(columns) - column};
    }

    /* Any strides and alignment; groups of several elements need a dense target. */
    template <int Count> DEVICE void run_general() {
        constexpr int depth = 2;
        uint32_t row_groups = (columns + 2 * (Count - 1)) / Count;
        uint32_t groups = row_groups * rows;
        small_divisor per_row(row_groups);
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < groups; first += depth * BLOCK_THREADS) {
            copy_place at[depth];
            int column[depth];
#pragma unroll
            for (int i = 0; i < depth; i++) {
                uint32_t index = first + i * BLOCK_THREADS;
                uint32_t row = min(per_row.divide(index), rows - 1);
                at[i] = find_row(job, row);
                column[i] = first_column_of<Count>(index - row * row_groups, at[i]);
                at[i] = copy_advance(at[i], job.across, int64_t{column[i]});
            }
            pending_group<source_size, Count> pending[depth];
#pragma unroll
            for (int i = 0; i < depth; i++) {
                pending[i].start(at[i].source, job.across.source, presence_at(column[i]));
            }
#pragma unroll
            for (int i = 0; i < depth; i++) {
                if (column[i] < int(columns)) {
                    emit(pending[i].finish(), at[i], job.across.position, presence_at(column[i]));
                }
            }
        }
    }

    /* The stage has a line for each column. Its 16-byte parts are shuffled, so that eight threads
     * which read the same row for adjacent groups meet different banks. */
    static DEVICE uint32_t stage_offset(uint32_t column, uint32_t byte) {
        return column * COPY_TRANSPOSED_ROW_BYTES + (byte ^ (column / full % 8 * 16));
    }

    DEVICE void fill_stage(char *stage, bool digest) {
        constexpr int depth = 4;
        constexpr int count = 16 / source_size;
        constexpr uint32_t line_threads = COPY_TRANSPOSED_ROW_BYTES / 16;
        constexpr uint32_t lines = BLOCK_THREADS / line_threads;
        uint32_t row = threadIdx.x % line_threads * count;
        if (row >= rows) {
            return;
        }
        /* Rows of the next tile count as present: a group may overshoot into them. */
        presence present = {0, int(copy_min(job.rows_left - row, 2 * count))};
        copy_place corner = copy_advance(job.corner, dense(), row);
        copy_place across = job.across;
#pragma unroll 1
        for (uint32_t first = threadIdx.x / line_threads; first < columns; first += depth * lines) {
            pending_group<source_size, count> pending[depth];
#pragma unroll
            for (uint32_t i = 0, column = first; i < depth; i++, column += lines) {
                if (column < columns) {
                    pending[i].start(corner.source + column * across.source, source_size, present);
                }
            }
#pragma unroll
            for (uint32_t i = 0, column = first; i < depth; i++, column += lines) {
                if (column < columns) {
                    auto values = pending[i].finish();
                    *reinterpret_cast<uint4 *>(stage + stage_offset(column, row * source_size)) = {
                        values.words[0], values.words[1], values.words[2], values.words[3]};
                    if (digest) {
                        digests.source_sum +=
                            values.digest(corner.position + column * across.position, 1);
                    }
                }
            }
        }
    }

    static DEVICE group<source_size, full> read_stage(const char *stage, uint32_t row,
                                                      uint32_t column, presence present) {
        group<source_size, full> values = {};
#pragma unroll
        for (int i = 0; i < full; i++) {
            if (present.has(i)) {
                values.set(i, *reinterpret_cast<const bits_of<source_size> *>(
                                  stage + stage_offset(column + i, row * source_size)));
            }
        }
        return values;
    }

    DEVICE void drain_stage(const char *stage) {
        uint64_t position_step = job.across.position;
        constexpr uint32_t row_threads = 8;
#pragma unroll 1
        for (uint32_t row = threadIdx.x / row_threads; row < rows;
             row += BLOCK_THREADS / row_threads) {
            copy_place start = copy_advance(job.corner, job.down, row);
#pragma unroll 1
            for (uint32_t index = threadIdx.x % row_threads;; index += row_threads) {
                int column = first_column_of<full>(index, start);
                presence present = presence_at(column);
                if (present.end <= 0) {
                    break;
                }
                /* In the usual case the compiler knows every offset but the first. */
                auto values = column == int(index * full) && present.has_all(full)
                                  ? read_stage(stage, row, index % 256 * full, {0, full})
                                  : read_stage(stage, row, column, present);
                emit(values, copy_advance(start, {0, target_size, position_step}, int64_t{column}),
                     position_step, present);
            }
        }
    }

    /* If positions run in the source's order, digesting is cheaper before transposing than
     * after. */
    DEVICE void run_transposed(char *stage) {
        bool digest_early = digests.of_source && job.down.position == 1;
        fill_stage(stage, digest_early);
        __syncthreads();
        digests.of_source = digests.of_source && !digest_early;
        drain_stage(stage);
    }

    DEVICE void run(char *stage) {
        switch (job.method) {
        case copy_method::aligned:
            return run_aligned_rows();
        case copy_method::groups:
            return run_general<full>();
        case copy_method::elements:
            return run_general<1>();
        case copy_method::transposed:
            return run_transposed(stage);
        }
    }
};

#endif
