/* How one block of threads quantises one block of a tensor. Each thread has eight columns of a few
 * adjacent rows, which stay in its registers between finding the scale and using it. */
#ifndef KERNELS_CUDA_FP8_TILE_CUH
#define KERNELS_CUDA_FP8_TILE_CUH

#include "kernels/cuda/copy_job.cuh"
#include "kernels/fp8_records.h"

constexpr unsigned FP8_THREADS = 256;
constexpr unsigned FP8_HELD_BYTES = 128; /* of the source, by each thread */
constexpr int FP8_GROUP = 8;

/* The first two need whole, aligned groups, and dense rows in the target. */
enum class fp8_access {
    rows,    /* dense in the source */
    columns, /* dense in the source, and turned in registers */
    elements /* anything */
};

/* In shared memory. */
struct fp8_job {
    fp8_record box;
    fp8_tile tile;
    fp8_access access;
    float warp_largest[FP8_THREADS / WARP];
    uint4 stash[FP8_HELD_BYTES / 16][FP8_THREADS]; /* each thread's own */
};

DEVICE fp8_access choose_access(const fp8_record &box, const fp8_tile &tile) {
    copy_place across = box.columns.step;
    copy_place down = box.rows.step;
    bool in_target = across.target == 1 && (tile.corner.target | down.target) % FP8_GROUP == 0;
    if ((box.store && !in_target) || (box.digest != COPY_NO_DIGEST && across.position != 1) ||
        (tile.columns.first | tile.columns.end | tile.read_columns.end) % FP8_GROUP != 0) {
        return fp8_access::elements;
    }
    unsigned size = copy_type_size(box.source_type);
    if (across.source == size && (tile.corner.source | down.source) % 16 == 0) {
        return fp8_access::rows;
    }
    return down.source == size && (tile.corner.source | across.source) % 16 == 0 &&
                   (tile.read_rows.first | tile.read_rows.end) % FP8_GROUP == 0
               ? fp8_access::columns
               : fp8_access::elements;
}

/* Infinity becomes NaN, which fmaxf ignores and rounding keeps. */
DEVICE float finite_or_nan(float value) {
    return __fmaf_rn(value, 0, value);
}

DEVICE uint32_t round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return fp8_round(low) | fp8_round(high) << 8;
#endif
}

template <copy_type Type, fp8_access Access> struct fp8_block {
    static constexpr bool aligned = Access != fp8_access::elements;
    static constexpr unsigned size = copy_type_size(Type);
    static constexpr int row_threads = FP8_BLOCK / FP8_GROUP;
    static constexpr int thread_rows = FP8_BLOCK * row_threads / FP8_THREADS;
    /* So many rows are in registers at a time. The next ones wait in the stash, and any beyond that
     * are read again. */
    static constexpr int stashed = FP8_HELD_BYTES / (FP8_GROUP * size);
    static constexpr int held = aligned ? stashed : 2;

    using part = group<size, 16 / size>;
    struct row_values {
        part parts[size / 2];

        DEVICE float get(int index) const {
            return finite_or_nan(to_float<Type>(parts[index * size / 16].get(index % (16 / size))));
        }
    };

    fp8_job &job;
    int top = threadIdx.x / row_threads * thread_rows;
    int column = threadIdx.x % row_threads * FP8_GROUP;
    row_values values[held];

    DEVICE explicit fp8_block(fp8_job &shared) : job(shared) {
    }

    DEVICE copy_place place_of(int row) const {
        copy_place across =
            Access == fp8_access::rows ? copy_place{size, 1, 1} : job.box.columns.step;
        return copy_advance(copy_advance(job.tile.corner, job.box.rows.step, row), across, column);
    }

    DEVICE static bool within(fp8_span span, int index) {
        return index >= span.first && index < span.end;
    }

    DEVICE presence presence_in(fp8_span columns, int skipped = 0) const {
        return {columns.first - column - skipped, columns.end - column - skipped};
    }

    DEVICE void load_columns(int first) {
        part columns[FP8_GROUP] = {};
        if (within(job.tile.read_rows, first) && within(job.tile.read_columns, column)) {
            uint64_t address = place_of(first).source;
#pragma unroll
            for (int i = 0; i < FP8_GROUP; i++) {
                columns[i].load_aligned(address + i * job.box.columns.step.source);
            }
        }
#pragma unroll
        for (int row = 0; row < held; row++) {
            values[row] = {};
#pragma unroll
            for (int i = 0; i < FP8_GROUP; i++) {
                values[row].parts[i / held].set(i % held, columns[i].get(row));
            }
        }
    }

    DEVICE void load_rows(int first) {
        fp8_span rows = job.tile.read_rows;
        fp8_span columns = job.tile.read_columns;
        uint64_t address = place_of(first).source;
        uint64_t down = job.box.rows.step.source;
        uint64_t across = job.box.columns.step.source;
#pragma unroll
        for (int i = 0; i < held; i++, address += down) {
            values[i] = {};
#pragma unroll
            for (int p = 0; p < int(size / 2); p++) {
                if (!aligned && within(rows, first + i)) {
                    values[i].parts[p].gather(address + 4 * p * across, across,
                                              presence_in(columns, 4 * p));
                } else if (aligned && within(rows, first + i) && within(columns, column)) {
                    values[i].parts[p].load_aligned(address + 16 * p);
                }
            }
        }
    }

    /* What lies outside the tile is zero. */
    DEVICE void load(int skipped) {
        if constexpr (Access == fp8_access::columns) {
            load_columns(top + skipped);
        } else {
            load_rows(top + skipped);
        }
    }

    DEVICE static bool is_stashed(int skipped) {
        return held < thread_rows && skipped >= held && skipped < held + stashed;
    }

    template <bool Saves> DEVICE void use_stash(int skipped) {
#pragma unroll
        for (int i = 0; i < held * int(size / 2); i++) {
            uint32_t *words = values[i / (size / 2)].parts[i % (size / 2)].words;
            uint4 &kept = job.stash[(skipped - held) * (size / 2) + i][threadIdx.x];
            if constexpr (Saves) {
                kept = {words[0], words[1], words[2], words[3]};
            } else {
                uint4 vector = kept;
                memcpy(words, &vector, sizeof vector);
            }
        }
    }

    /* All threads call this, and all get the result. It leaves the first rows in `values`. */
    DEVICE float measure() {
        float largest = 0;
#pragma unroll 1
        for (int skipped = thread_rows - held; skipped >= 0; skipped -= held) {
            load(skipped);
            if (job.box.pass == FP8_FUSED && is_stashed(skipped)) {
                use_stash<true>(skipped);
            }
#pragma unroll
            for (int i = 0; i < held * FP8_GROUP; i++) {
                largest = fmaxf(largest, fabsf(values[i / FP8_GROUP].get(i % FP8_GROUP)));
            }
        }
        for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        }
        if (threadIdx.x % WARP == 0) {
            job.warp_largest[threadIdx.x / WARP] = largest;
        }
        __syncthreads();
        for (float found : job.warp_largest) {
            largest = fmaxf(largest, found);
        }
        return fp8_scale_of(largest);
    }

    DEVICE static group<1, FP8_GROUP> round_row(row_values row, float factor) {
        /* Without this the compiler would keep the floats that `measure` made, and run out of
         * registers. */
        for (part &packed : row.parts) {
            for (uint32_t &word : packed.words) {
                asm volatile("" : "+r"(word));
            }
        }
        group<1, FP8_GROUP> codes = {};
#pragma unroll
        for (int i = 0; i < FP8_GROUP; i += 2) {
            codes.words[i / 4] |=
                round_pair(__fmul_rn(row.get(i), factor), __fmul_rn(row.get(i + 1), factor))
                << (i % 4 * 8);
        }
        return codes;
    }

    /* Stores the codes that are in the tile, and gives their digest. */
    DEVICE uint64_t emit(group<1, FP8_GROUP> codes, copy_place at, bool digests) const {
        if constexpr (aligned) {
            if (job.box.store) {
                codes.store_aligned(at.target);
            }
            return digests ? codes.digest(at.position, 1) : 0;
        } else {
            presence present = presence_in(job.tile.columns);
            copy_place across = job.box.columns.step;
            bool is_whole =
                across.target == 1 && at.target % FP8_GROUP == 0 && present.has_all(FP8_GROUP);
            group<1, FP8_GROUP> kept = {};
#pragma unroll
            for (int i = 0; i < FP8_GROUP; i++) {
                kept.set(i, present.has(i) ? codes.get(i) : 0);
                if (job.box.store && !is_whole && present.has(i)) {
                    *reinterpret_cast<uint8_t *>(at.target + i * across.target) = codes.get(i);
                }
            }
            if (is_whole) {
                codes.store_aligned(at.target);
            }
            return digests ? kept.digest(at.position, across.position) : 0;
        }
    }

    /* The first rows must be in `values`. */
    DEVICE uint64_t encode(float scale, bool digests) {
        float factor = __frcp_rn(scale);
        fp8_span rows = job.tile.rows;
        bool has_columns = !aligned || within(job.tile.columns, column);
        uint64_t sum = 0;
#pragma unroll 1
        for (int done = 0; done < thread_rows; done += held) {
            if (job.box.pass == FP8_FUSED && is_stashed(done)) {
                use_stash<false>(done);
            } else if (done > 0) {
                load(done);
            }
            copy_place at = place_of(top + done);
#pragma unroll
            for (int i = 0; i < held; i++, at = copy_advance(at, job.box.rows.step, 1)) {
                if (has_columns && within(rows, top + done + i)) {
                    sum += emit(round_row(values[i], factor), at, digests);
                }
            }
        }
        return sum;
    }

    /* Gives the thread's share of the digest. */
    DEVICE uint64_t run(bool digests) {
        float *kept = reinterpret_cast<float *>(job.tile.scale);
        float scale;
        if (job.box.pass == FP8_ENCODE) {
            scale = __ldca(kept);
            load(0);
        } else {
            scale = measure();
        }
        if (threadIdx.x == 0 && job.box.pass == FP8_MEASURE) {
            /* Positive floats are ordered as their bits. */
            atomicMax(reinterpret_cast<uint32_t *>(kept), __float_as_uint(scale));
        } else if (threadIdx.x == 0 && job.box.pass == FP8_FUSED) {
            *kept = scale;
        }
        return job.box.store || digests ? encode(scale, digests) : 0;
    }
};

#endif
