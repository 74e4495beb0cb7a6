/* Gives run.py vLLM's allreduce with fewer blocks than its own package launches, so that all ranks
 * fit on one card. The header is vLLM's, and chooses the algorithm. */
#include <custom_all_reduce.cuh>

extern "C" {

uint64_t vllm_signal_bytes() {
    return sizeof(vllm::Signal);
}

/* For a stream that is being captured. `inputs` is on the GPU, and has every rank's address. */
void vllm_all_reduce(vllm::Signal **signals, vllm::RankData *inputs, int rank, int ranks,
                     nv_bfloat16 *output, int count, int blocks, cudaStream_t stream) {
    vllm::CustomAllreduce group(signals, inputs, sizeof *inputs, rank, ranks);
    group.allreduce<nv_bfloat16>(stream, nullptr, output, count, 512, blocks);
}
}
