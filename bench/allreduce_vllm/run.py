"""Times weightsync's allreduce beside vLLM's kernel on one GPU, in microseconds.

The ranks are streams of one process, which replay CUDA graphs of bfloat16 sums. Every result is
checked. It needs nvcc, and vLLM's source.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Streams that share one of the driver's queues would wait for each other.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch

import weightsync

COUNTS = [512, 4096, 32768, 262144, 524288, 1048576, 2097152]
CALLS, REPLAYS, BATCHES = 100, 4, 7
VLLM_BLOCKS = {2: 36, 4: 32, 8: 16}
"""Its own 36, or as many as fit on the card for all ranks at once."""

Reduce = Callable[[int, torch.Tensor, torch.Tensor], object]
"""Takes a rank, its input and its output."""


def compile_vllm(source: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/vllm.so"
        flags = ["-O3", "-std=c++17", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        wrapper = Path(__file__).with_name("wrapper.cu")
        subprocess.run(["nvcc", *flags, "-I", source / "csrc", wrapper, "-o", library], check=True)
        return ctypes.CDLL(library)


def vllm_reduce(library: ctypes.CDLL, memory: list[torch.Tensor]) -> Reduce:
    """The inputs must be at the start of `memory`."""
    ranks = len(memory)
    size = library.vllm_signal_bytes() + memory[0].nbytes
    signals = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in memory]
    inputs = torch.tensor([each.data_ptr() for each in memory] + [0] * 32, device="cuda")

    def reduce(rank: int, _: torch.Tensor, output: torch.Tensor) -> None:
        library.vllm_all_reduce(
            (ctypes.c_void_p * ranks)(*(each.data_ptr() for each in signals)),
            ctypes.c_void_p(inputs.data_ptr()),
            rank,
            ranks,
            ctypes.c_void_p(output.data_ptr()),
            output.numel(),
            VLLM_BLOCKS[ranks],
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )

    return reduce


def time_replays(graphs: list[torch.cuda.CUDAGraph], streams: list[torch.cuda.Stream]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first replay brings the ranks into step.
    for replay in range(1 + REPLAYS):
        if replay == 1:
            start.record(streams[0])
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    end.record(streams[0])
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / REPLAYS / CALLS


def measure(
    reduce: Reduce, memory: list[torch.Tensor], streams: list[torch.cuda.Stream], count: int
) -> float:
    inputs, outputs = zip(*(each.view(2, -1)[:, :count] for each in memory), strict=True)
    graphs = [torch.cuda.CUDAGraph() for _ in memory]
    for rank, graph in enumerate(graphs):
        # So small that every sum is exact.
        inputs[rank].copy_(torch.arange(count, device="cuda") * (rank + 1) % 251 % 5)
        outputs[rank].fill_(-1)
        with torch.cuda.stream(streams[rank]):
            graph.capture_begin(capture_error_mode="thread_local")
            for _ in range(CALLS):
                reduce(rank, inputs[rank], outputs[rank])
            graph.capture_end()
    torch.cuda.synchronize()
    microseconds = statistics.median(time_replays(graphs, streams) for _ in range(BATCHES))
    if not all(torch.equal(output, sum(inputs)) for output in outputs):
        sys.exit(f"a sum of {count} elements among {len(memory)} ranks is wrong")
    return microseconds


def open_rank(rank: int, ranks: int) -> tuple[weightsync.Group, torch.Tensor]:
    group = weightsync.Group(f"allreduce-{os.getpid()}-{ranks}", rank=rank, world_size=ranks)
    group.prepare("cuda")
    shared = group.shared_buffer(2 * max(COUNTS) * torch.bfloat16.itemsize, "cuda")
    return group, shared.tensor(framework="torch").view(torch.bfloat16)


def compare(library: ctypes.CDLL, ranks: int) -> None:
    with ThreadPoolExecutor(ranks) as threads:
        groups, shared = zip(*threads.map(open_rank, range(ranks), [ranks] * ranks), strict=True)
        streams = [torch.cuda.Stream() for _ in groups]

        def ours(rank: int, tensor: torch.Tensor, output: torch.Tensor) -> None:
            groups[rank].all_reduce(tensor, out=output)

        rows = {
            title: [measure(reduce, memory, streams, count) for count in COUNTS]
            for title, reduce, memory in [
                ("Any tensor", ours, [torch.empty_like(each) for each in shared]),
                ("Registered", ours, list(shared)),
                ("vLLM", vllm_reduce(library, list(shared)), list(shared)),
            ]
        }
        list(threads.map(weightsync.Group.close, groups))
    rows["Registered over vLLM"] = [
        own / theirs for own, theirs in zip(rows["Registered"], rows["vLLM"], strict=True)
    ]
    for title, row in rows.items():
        print(f"| {ranks} | {title} |", *(f"{cell:.2f} |" for cell in row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of vLLM, or its unpacked sdist")
    source = parser.parse_args().source
    if not (source / "csrc/custom_all_reduce.cuh").is_file():
        parser.error(f"{source} has no csrc/custom_all_reduce.cuh; name the root of vLLM's source")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    library = compile_vllm(source)
    print(torch.cuda.get_device_name(), "\n\n| Ranks | |", *(f"{count:,} |" for count in COUNTS))
    print("|--:|---|" + "--:|" * len(COUNTS))
    for ranks in VLLM_BLOCKS:
        compare(library, ranks)


if __name__ == "__main__":
    main()
