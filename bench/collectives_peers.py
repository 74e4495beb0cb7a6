"""weightsync's GPU allreduce beside NCCL and, where it is installed, vLLM's custom allreduce.

    torchrun --standalone --nproc-per-node gpu bench/collectives_peers.py [--json]

Each contender's calls are captured in a CUDA graph, every call on a tensor of its own. A figure is
the time of one call: the median over batches of replays, on the rank that was slowest in each. The
same graph then runs on new inputs, and every element is checked on every rank.

With more ranks than cards the processes take turns, so a run is short and only tests the set-up.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import weightsync

COUNTS = [512, 4096, 32768, 262144, 524288, 1048576, 2097152]
DTYPES = ["float32", "float16", "bfloat16"]
WIDEST_ELEMENT = 4


@dataclass(frozen=True)
class Effort:
    calls: int  # in one graph
    replays: int  # in one batch
    batches: int


FULL = Effort(calls=20, replays=10, batches=11)
BRIEF = Effort(calls=2, replays=1, batches=1)


@dataclass(frozen=True)
class Contender:
    name: str
    # Takes an input and a spare tensor, and gives the tensor that will hold the sum.
    reduce: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    memory: torch.Tensor  # bytes for all inputs and spares
    capturing: Callable[[], AbstractContextManager[Any]] = nullcontext


class UnavailableError(Exception):
    """Every rank raises it, or none."""


def nccl_contender(memory: torch.Tensor) -> Contender:
    ranks = dist.new_group(backend="nccl")

    def reduce(tensor: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tensor, group=ranks)  # PyTorch offers it only in place
        return tensor

    return Contender("nccl", reduce, memory)


def vllm_contender(memory: torch.Tensor, largest: int, cleanup: ExitStack) -> Contender:
    try:
        from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    except ImportError as error:
        raise UnavailableError(f"it cannot be imported ({error})") from error
    if torch.cuda.device_count() < dist.get_world_size():
        raise UnavailableError("it needs a card for each rank")
    # It takes only tensors below `max_size`, whose default would leave out the largest.
    custom = CustomAllreduce(dist.group.WORLD, memory.device, max_size=2 * largest)
    if custom.disabled:
        raise UnavailableError("it turned itself off on this host; its log says why")
    cleanup.callback(custom.close)

    def reduce(tensor: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor | None = custom.custom_all_reduce(tensor)
        if result is None:
            raise UnavailableError(f"it declines {tensor.numel()} elements of {tensor.dtype}")
        return result

    return Contender("vllm", reduce, memory, custom.capture)


def gather_contenders(
    group: weightsync.Group, largest: int, effort: Effort, notes: list[str], cleanup: ExitStack
) -> list[Contender]:
    device = torch.device("cuda", torch.cuda.current_device())
    memory = torch.empty(2 * effort.calls * largest, dtype=torch.uint8, device=device)
    group.prepare(device)

    def reduce(tensor: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        group.all_reduce(tensor, out=spare)
        return spare

    contenders = [Contender("weightsync", reduce, memory)]
    try:
        shared = group.shared_buffer(memory.nbytes, device)
        contenders.append(Contender("registered", reduce, shared.tensor(framework="torch")))
    except weightsync.Error as error:
        notes.append(f"no shared buffer, so weightsync may be using NCCL too: {error}")
    contenders.append(nccl_contender(memory))
    try:
        contenders.append(vllm_contender(memory, largest, cleanup))
    except UnavailableError as error:
        notes.append(f"vllm is left out: {error}")
    return contenders


def values_of(rank: int, seed: int, like: torch.Tensor) -> torch.Tensor:
    """So small that sums are exact in bfloat16, in any order, for up to 64 ranks."""
    places = torch.arange(seed, seed + like.numel(), device=like.device).view(like.shape)
    return places * (rank + 1) % 251 % 5


def time_replays(graph: torch.cuda.CUDAGraph, effort: Effort) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    seconds = torch.empty(effort.batches, dtype=torch.float64)
    for batch in range(effort.batches):
        dist.barrier()
        graph.replay()  # which brings the GPUs into step, more closely than the barrier can
        start.record()
        for _ in range(effort.replays):
            graph.replay()
        end.record()
        end.synchronize()
        seconds[batch] = start.elapsed_time(end) / 1e3 / effort.replays / effort.calls
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(statistics.median(seconds.tolist()))


def measure(
    contender: Contender, group: weightsync.Group, dtype: str, count: int, effort: Effort
) -> float:
    elements = contender.memory.view(getattr(torch, dtype))
    inputs, spares = elements[: 2 * effort.calls * count].view(2, effort.calls, count)
    inputs.copy_(values_of(group.rank, 0, inputs))
    contender.reduce(inputs[0], spares[0])  # connections cannot be made during a capture
    group.synchronize()

    graph = torch.cuda.CUDAGraph()
    # Other threads, such as PyTorch's watchdog for NCCL, go on calling CUDA meanwhile.
    with contender.capturing(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = [contender.reduce(*pair) for pair in zip(inputs, spares, strict=True)]
    seconds = time_replays(graph, effort)

    for result in results:
        result.fill_(float("nan"))
    inputs.copy_(values_of(group.rank, 1, inputs))
    graph.replay()
    group.synchronize()
    expected = sum(values_of(rank, 1, inputs) for rank in range(group.world_size))
    right = torch.equal(torch.stack(results).float(), expected.float())
    graph.reset()  # NCCL cannot close while a graph uses it
    if not right:
        sys.exit(f"{contender.name} gave rank {group.rank} a wrong sum of {count} {dtype}")
    dist.barrier()
    return seconds


def run(dtypes: list[str], counts: list[int], cards: int) -> dict[str, Any]:
    ranks = dist.get_world_size()
    effort = FULL if cards == ranks else BRIEF
    notes = [] if cards == ranks else ["ranks take turns on a card, so the times mean nothing"]
    rows = []
    with weightsync.Group("collectives-peers") as group, ExitStack() as cleanup:
        largest = -(-max(counts) * WIDEST_ELEMENT // 256) * 256
        contenders = gather_contenders(group, largest, effort, notes, cleanup)
        for dtype in dtypes:
            for count in counts:
                seconds: dict[str, float | None] = {}
                for contender in contenders:
                    try:
                        seconds[contender.name] = measure(contender, group, dtype, count, effort)
                    except UnavailableError as error:
                        seconds[contender.name] = None
                        notes.append(f"{contender.name}: {error}")
                rows.append({"dtype": dtype, "elements": count, "seconds": seconds})
    return {
        "ranks": ranks,
        "gpus": cards,
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "vllm": getattr(sys.modules.get("vllm"), "__version__", None),
        "notes": notes,
        "results": rows,
        "verified": True,  # a difference would have ended the run
    }


def print_table(report: dict[str, Any]) -> None:
    releases = [f"{name} {report[name]}" for name in ("torch", "nccl", "vllm") if report[name]]
    print(f"ranks          {report['ranks']} processes on {report['gpus']} x {report['gpu']}")
    print(f"releases       {', '.join(releases)}")
    print("times          us for one allreduce, replaying graphs; nccl is in place")
    for note in report["notes"]:
        print(f"note           {note}")
    names = report["results"][0]["seconds"]
    print(f"{'dtype':<10} {'elements':>10}" + "".join(f"{name:>12}" for name in names))
    for row in report["results"]:
        cells = ["-" if time is None else f"{time * 1e6:.2f}" for time in row["seconds"].values()]
        print(f"{row['dtype']:<10} {row['elements']:>10}" + "".join(f"{c:>12}" for c in cells))
    print("verified       every element on every rank, at each size")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dtype", choices=DTYPES, help="each in turn by default")
    parser.add_argument("--elements", type=int, help="seven from 512 to 2097152 by default")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    if given.elements is not None and given.elements < 1:
        parser.error("--elements must be at least 1")
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks < 2 or os.environ.get("LOCAL_WORLD_SIZE") != str(ranks):
        parser.error("start it with torchrun, as two or more ranks on one host")
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; `weightsync bench collectives` measures the CPU")

    rank = int(os.environ["RANK"])
    cards = min(torch.cuda.device_count(), ranks)
    if cards < ranks:
        # NCCL refuses two ranks on one card, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"collectives-peers-{rank}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(rank % cards)
    dist.init_process_group("gloo")
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout
        report = run(
            [given.dtype] if given.dtype else DTYPES,
            [given.elements] if given.elements else COUNTS,
            cards,
        )
    if rank == 0 and given.json:
        print(json.dumps(report))
    elif rank == 0:
        print_table(report)
    sys.stdout.flush()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
