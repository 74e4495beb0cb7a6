/* The copy kernel and its launch. Each block finds its tile's box, copies the tile and adds to the
 * digests. There is one kernel for every type and layout, so there is one thing to load. */
#include <cuda_runtime.h>
#include <string.h>

#include "kernels/copy.h"
#include "kernels/cuda/block_sum.cuh"
#include "kernels/cuda/copy_tile.cuh"
#include "kernels/cuda/early_launch.cuh"
#include "kernels/cuda/fp8_launch.cuh"
#include "kernels/fp8_records.h"

std::atomic<uint64_t> early_launch_devices;

namespace {

/* Per multiprocessor. More would spill registers, and fewer slow the strided layouts by a fifth. */
constexpr int RESIDENT_BLOCKS = 4;
constexpr uint64_t MOST_BLOCKS = 0x7FFFFFFF;

struct kernel_arguments {
    const copy_record *uploaded; /* NULL if the records are `carried` */
    uint64_t record_count;
    uint64_t first_tile;
    uint64_t source_base;
    uint64_t target_base;
    uint64_t *digests;
    const copy_shift *shifts;
    copy_record carried[COPY_MAX_BOX_RECORDS];
};

DEVICE void run_job(const copy_job &job, tile_digests &digests, char *stage) {
    const copy_head &head = job.box->head;
#define TYPES(from, to)                                                                            \
    case (from)*8 + (to):                                                                          \
        return tile_copy<from, to>{job, digests, head.store, job.tile.rows, job.tile.columns}.run( \
            stage)
    switch (head.source_type * 8 + head.target_type) {
        TYPES(COPY_BITS8, COPY_BITS8);
        TYPES(COPY_BITS16, COPY_BITS16);
        TYPES(COPY_BITS32, COPY_BITS32);
        TYPES(COPY_BITS64, COPY_BITS64);
        TYPES(COPY_FLOAT32, COPY_FLOAT16);
        TYPES(COPY_BFLOAT16, COPY_FLOAT32);
        TYPES(COPY_BFLOAT16, COPY_FLOAT16);
        TYPES(COPY_FLOAT16, COPY_FLOAT32);
        TYPES(COPY_FLOAT16, COPY_BFLOAT16);
        TYPES(COPY_FLOAT32, COPY_BFLOAT16);
    }
#undef TYPES
}

__global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    copy_kernel(const __grid_constant__ kernel_arguments arguments) {
    __shared__ __align__(16) char stage[STAGE_BYTES];
    __shared__ copy_job job;
    __shared__ uint64_t warp_sums[2][BLOCK_THREADS / WARP];

    uint64_t tile = arguments.first_tile + blockIdx.x;
    if (threadIdx.x < WARP) {
        fetch_box(job, arguments.uploaded ? arguments.uploaded : arguments.carried,
                  arguments.record_count, tile);
        if (threadIdx.x == 0) {
            plan_job(job, tile,
                     copy_origin(&job.box->head, arguments.source_base, arguments.target_base,
                                 arguments.shifts));
        }
    }
    __syncthreads();
    if (!arguments.uploaded) {
        await_earlier_kernels();
        let_next_kernel_start();
    }

    const copy_head &head = job.box->head;
    bool wants_source = arguments.digests && head.source_digest != COPY_NO_DIGEST;
    bool wants_target = arguments.digests && head.target_digest != COPY_NO_DIGEST;
    bool casts = head.source_type != head.target_type;
    tile_digests digests = {wants_source || (wants_target && !casts), wants_target, 0, 0};
    run_job(job, digests, stage);

    if (wants_source || wants_target) {
        uint64_t sum = sum_block(digests.source_sum, warp_sums[0]);
        add_to_digest(arguments.digests, head.source_digest, sum);
        sum = casts && wants_target ? sum_block(digests.target_sum, warp_sums[1]) : sum;
        add_to_digest(arguments.digests, head.target_digest, sum);
    }
}

/* Launches that carry their records, as an iterator's do, are short and many, so they start early.
 */
cudaError_t launch_tiles(kernel_arguments &arguments, uint64_t first, uint64_t end, void *stream) {
    cudaError_t status = cudaSuccess;
    for (; first < end && status == cudaSuccess; first += MOST_BLOCKS) {
        arguments.first_tile = first;
        status = launch_kernel(reinterpret_cast<void *>(copy_kernel),
                               unsigned(copy_min(end - first, MOST_BLOCKS)), BLOCK_THREADS,
                               &arguments, stream, !arguments.uploaded);
    }
    return status;
}

/* As many whole boxes in each launch as its arguments hold. */
cudaError_t launch_carried(kernel_arguments &arguments, const copy_record *records, size_t count,
                           void *stream) {
    cudaError_t status = cudaSuccess;
    while (count > 0 && status == cudaSuccess) {
        size_t taken = 0;
        while (taken < count &&
               taken + copy_box_records(&records[taken].head) <= COPY_MAX_BOX_RECORDS) {
            taken += copy_box_records(&records[taken].head);
        }
        memcpy(arguments.carried, records, taken * sizeof *records);
        arguments.record_count = taken;
        status = launch_tiles(arguments, records->head.first_tile, records[taken - 1].head.tile_end,
                              stream);
        records += taken;
        count -= taken;
    }
    return status;
}

} // namespace

int copy_load_on_cuda(void) {
    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, copy_kernel);
    if (status == cudaSuccess) {
        early_launch_allow(attributes);
    }
    return status == cudaSuccess ? fp8_load_on_cuda() : status;
}

int copy_on_cuda(const copy_launch *launch, void *stream) {
    cudaError_t status = launch->batch.fp8_tiles > 0
                             ? fp8_on_cuda(*launch, static_cast<cudaStream_t>(stream))
                             : cudaSuccess;
    copy_batch batch = fp8_rest_of(launch->batch);
    if (status != cudaSuccess || batch.tiles == 0) {
        return status;
    }
    size_t first = batch.start / sizeof(copy_record);
    size_t count = batch.size / sizeof(copy_record);
    kernel_arguments arguments = {
        nullptr, count, 0, launch->source_base, launch->target_base, launch->digests, nullptr, {}};
    if (!launch->uploaded) {
        const copy_record *records = static_cast<const copy_record *>(launch->table->bytes);
        return launch_carried(arguments, records + first, count, stream);
    }
    arguments.uploaded = static_cast<const copy_record *>(launch->uploaded) + first;
    arguments.shifts = copy_shifts_at(launch->uploaded, launch->shift_start);
    return launch_tiles(arguments, 0, batch.tiles, stream);
}
