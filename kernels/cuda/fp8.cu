/* The FP8 kernel and its launch. It is apart from the copy kernel, which has no registers to
 * spare. */
#include "kernels/cuda/block_sum.cuh"
#include "kernels/cuda/fp8_launch.cuh"
#include "kernels/cuda/fp8_tile.cuh"

namespace {

/* More would spill registers. */
constexpr int RESIDENT_BLOCKS = 4;
constexpr uint64_t MOST_BLOCKS = 0x7FFFFFFF;
/* Enough for any run of a stack's elements. */
constexpr uint64_t CARRIED_RECORDS = 5;

struct kernel_arguments {
    const fp8_record *uploaded; /* NULL if the records are `carried` */
    uint64_t record_count;
    uint64_t first_tile;
    uint64_t source_base;
    uint64_t target_base;
    uint64_t *digests;
    fp8_record carried[CARRIED_RECORDS];
};

/* By the whole first warp. */
DEVICE void plan_tile(fp8_job &job, const kernel_arguments &arguments) {
    static_assert(sizeof(fp8_record) <= WARP * sizeof(uint64_t));
    uint64_t tile = arguments.first_tile + blockIdx.x;
    const fp8_record *found = find_box(arguments.uploaded ? arguments.uploaded : arguments.carried,
                                       arguments.record_count, tile);
    if (threadIdx.x < sizeof(fp8_record) / sizeof(uint64_t)) {
        reinterpret_cast<uint64_t *>(&job.box)[threadIdx.x] =
            reinterpret_cast<const uint64_t *>(found)[threadIdx.x];
    }
    __syncwarp();
    if (threadIdx.x == 0) {
        job.tile = fp8_find_tile(&job.box, tile, arguments.source_base, arguments.target_base);
        job.access = choose_access(job.box, job.tile);
    }
}

template <copy_type Type> DEVICE uint64_t run_typed(fp8_job &job, bool digests) {
    if (job.access == fp8_access::rows) {
        return fp8_block<Type, fp8_access::rows>(job).run(digests);
    }
    return job.access == fp8_access::columns
               ? fp8_block<Type, fp8_access::columns>(job).run(digests)
               : fp8_block<Type, fp8_access::elements>(job).run(digests);
}

__global__ void __launch_bounds__(FP8_THREADS, RESIDENT_BLOCKS)
    fp8_kernel(const __grid_constant__ kernel_arguments arguments) {
    __shared__ fp8_job job;
    __shared__ uint64_t warp_sums[FP8_THREADS / WARP];

    if (threadIdx.x < WARP) {
        plan_tile(job, arguments);
    }
    __syncthreads();

    bool digests = arguments.digests && job.box.digest != COPY_NO_DIGEST;
    unsigned type = job.box.source_type;
    uint64_t sum = type == COPY_BFLOAT16  ? run_typed<COPY_BFLOAT16>(job, digests)
                   : type == COPY_FLOAT16 ? run_typed<COPY_FLOAT16>(job, digests)
                                          : run_typed<COPY_FLOAT32>(job, digests);
    if (digests) {
        add_to_digest(arguments.digests, job.box.digest, sum_block(sum, warp_sums));
    }
}

cudaError_t launch_tiles(kernel_arguments &arguments, uint64_t first, uint64_t end,
                         cudaStream_t stream) {
    void *pointers[] = {&arguments};
    cudaError_t status = cudaSuccess;
    for (; first < end && status == cudaSuccess; first += MOST_BLOCKS) {
        arguments.first_tile = first;
        status = cudaLaunchKernel(fp8_kernel, unsigned(copy_min(end - first, MOST_BLOCKS)),
                                  FP8_THREADS, pointers, 0, stream);
    }
    return status;
}

const fp8_record *records_at(const void *table, size_t start) {
    return reinterpret_cast<const fp8_record *>(static_cast<const char *>(table) + start);
}

} // namespace

cudaError_t fp8_load_on_cuda() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, fp8_kernel);
}

cudaError_t fp8_on_cuda(const copy_launch &launch, cudaStream_t stream) {
    copy_batch batch = fp8_part_of(launch.batch);
    uint64_t count = batch.size / sizeof(fp8_record);
    kernel_arguments arguments = {nullptr,        count, 0, launch.source_base, launch.target_base,
                                  launch.digests, {}};
    if (launch.uploaded) {
        arguments.uploaded = records_at(launch.uploaded, batch.start);
        return launch_tiles(arguments, 0, batch.tiles, stream);
    }
    const fp8_record *records = records_at(launch.table->bytes, batch.start);
    cudaError_t status = cudaSuccess;
    for (uint64_t done = 0; done < count && status == cudaSuccess; done += CARRIED_RECORDS) {
        uint64_t taken = copy_min(count - done, CARRIED_RECORDS);
        memcpy(arguments.carried, records + done, taken * sizeof *records);
        arguments.record_count = taken;
        status = launch_tiles(arguments, records[done].head.first_tile,
                              records[done + taken - 1].head.tile_end, stream);
    }
    return status;
}
