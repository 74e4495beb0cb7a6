/* What a block has to do. Its first warp works this out, and leaves it in shared memory. */
#ifndef KERNELS_CUDA_COPY_JOB_CUH
#define KERNELS_CUDA_COPY_JOB_CUH

#include "kernels/cuda/copy_group.cuh"

constexpr unsigned WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

enum class copy_method {
    aligned,   /* rows at equal steps, made of whole, aligned groups */
    groups,    /* any source; the target's rows are dense */
    elements,  /* anything */
    transposed /* through shared memory */
};

struct copy_job {
    copy_record box[COPY_MAX_BOX_RECORDS];
    copy_tile tile;
    copy_place top;    /* of the tile's first column, in the box's row 0 */
    copy_place corner; /* of the tile's first element */
    copy_place across;
    copy_place down;
    uint64_t rows_left; /* from the corner, for as long as `down` leads to the next row */
    copy_method method;
};

/* Each lane probes one part of the range, so each load narrows it 32 times. */
template <typename Record>
DEVICE const Record *find_box(const Record *records, uint64_t count, uint64_t tile) {
    while (count > 1) {
        uint64_t part = (count + WARP - 1) / WARP;
        uint64_t last = (threadIdx.x + 1) * part - 1;
        bool before = last < count && records[last].head.tile_end <= tile;
        uint64_t skipped = __popc(__ballot_sync(ALL_LANES, before)) * part;
        records += skipped;
        count = copy_min(part, count - skipped);
    }
    return records;
}

/* By the whole first warp. */
DEVICE void fetch_box(copy_job &job, const copy_record *records, uint64_t count, uint64_t tile) {
    const copy_record *found = find_box(records, count, tile);
    unsigned words = copy_box_records(&found->head) * sizeof(copy_record) / sizeof(uint64_t);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < words; i += WARP) {
        reinterpret_cast<uint64_t *>(job.box)[i] = reinterpret_cast<const uint64_t *>(found)[i];
    }
    __syncwarp();
}

DEVICE copy_method choose_method(const copy_job &job, unsigned source_size, unsigned target_size) {
    unsigned layout = job.box->head.layout;
    if (layout == COPY_TRANSPOSED) {
        return copy_method::transposed;
    }
    unsigned count = group_elements(source_size, target_size);
    copy_place down = job.tile.rows > 1 ? job.down : copy_place{};
    uint64_t misalignment = ((job.corner.source | down.source) & (count * source_size - 1)) |
                            ((job.corner.target | down.target) & (count * target_size - 1)) |
                            (job.tile.columns & (count - 1));
    if (layout != COPY_STRIDED && misalignment == 0 && job.across.position == 1 &&
        job.tile.rows <= job.rows_left) {
        return copy_method::aligned;
    }
    bool fills_groups = job.across.target == target_size && job.tile.columns > count / 2;
    return fills_groups ? copy_method::groups : copy_method::elements;
}

/* By one thread, after fetch_box. */
DEVICE void plan_job(copy_job &job, uint64_t tile, copy_place origin) {
    const copy_head &head = job.box->head;
    unsigned source_size = copy_type_size(head.source_type);
    unsigned target_size = copy_type_size(head.target_type);
    if (head.layout == COPY_CONTIGUOUS) {
        uint32_t elements = copy_tile_elements(source_size, target_size);
        uint64_t column = (tile - head.first_tile) * elements;
        job.tile = {0, column, 1, uint32_t(copy_min(elements, head.columns - column))};
        job.across = {source_size, target_size, 1};
        job.down = {};
        job.top = job.corner = copy_advance(origin, job.across, column);
        job.rows_left = 1;
    } else {
        const copy_axis &rows = job.box[2].axis;
        job.tile = copy_find_tile(job.box, tile);
        job.across = job.box[1].grid.column_step;
        job.down = rows.step;
        job.top = copy_advance(origin, job.across, job.tile.first_column);
        job.corner = copy_find_row(job.box, job.top, job.tile.first_row);
        uint64_t row = job.tile.first_row;
        job.rows_left = rows.extent - copy_divide(&row, rows.extent);
    }
    job.method = choose_method(job, source_size, target_size);
}

/* Not inlined: it is large, and needed only where a tile crosses the end of an axis. */
__device__ __noinline__ static copy_place find_far_row(const copy_job &job, uint32_t row) {
    return copy_find_row(job.box, job.top, job.tile.first_row + row);
}

/* The start of one of the tile's rows. */
DEVICE copy_place find_row(const copy_job &job, uint32_t row) {
    return row < job.rows_left ? copy_advance(job.corner, job.down, row) : find_far_row(job, row);
}

#endif
