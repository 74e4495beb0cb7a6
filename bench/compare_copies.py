"""What it costs to compare the copies that a producer's ranks hold.

    python bench/compare_copies.py [--device cuda] [--ranks 2] [--gib N] [--json]

Each rank and the consumer is a process. In the "FSDP" case every weight is sharded by rows, and
each layer has a small buffer that all ranks hold. In the "replicated" case all ranks hold
everything. The baseline is the same update when only rank 0 publishes what would be a copy, so that
nothing is compared; the two take turns. "One read" is all ranks summing their whole model at once,
as they do for their digests. With a GPU for each rank and the consumer they are spread out, and
otherwise they share the first.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from typing import Any

import torch

import weightsync

MATRICES = 396
MATRICES_IN_A_LAYER = 11
COLUMNS = 1024
WARM_UP = 2
CASES = ("FSDP", "replicated")
WAYS = ("compared", "baseline")


class Model:
    def __init__(self, options: argparse.Namespace, place: int) -> None:
        is_spread = options.device == "cuda" and torch.cuda.device_count() > options.ranks
        self.device = torch.device(f"cuda:{place}" if is_spread else options.device)
        torch.set_num_threads(1)
        rows = int(options.gib * 2**30) // (2 * MATRICES * COLUMNS * options.ranks) * options.ranks
        self.memory = torch.zeros(MATRICES, rows, COLUMNS, dtype=torch.bfloat16, device=self.device)
        self.biases = torch.zeros(MATRICES // MATRICES_IN_A_LAYER, 128, device=self.device)
        self.weights = {f"{i}.weight": each for i, each in enumerate(self.memory)}
        self.buffers = {f"{i}.bias": each for i, each in enumerate(self.biases)}

    def share(self, case: str, way: str, rank: int, ranks: int) -> dict[str, Any]:
        has_copies = way == "compared" or rank == 0
        if case == "replicated":
            return self.weights | self.buffers if has_copies else {}
        shape = self.memory.shape[1:]
        rows = shape[0] // ranks
        shards = {
            name: weightsync.Shard(each[rank * rows : (rank + 1) * rows], shape, (rank * rows, 0))
            for name, each in self.weights.items()
        }
        return shards | (self.buffers if has_copies else {})

    def settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def turns(options: argparse.Namespace) -> list[tuple[int, str]]:
    return list(enumerate(WAYS * (WARM_UP + options.updates), 1))


def timed(barrier: Barrier, work: Callable[[], object]) -> float:
    """Until the last rank has finished."""
    barrier.wait()
    started = time.perf_counter()
    work()
    barrier.wait()
    return time.perf_counter() - started


def train(
    options: argparse.Namespace, endpoint: str, rank: int, barrier: Barrier, results: SimpleQueue
) -> None:
    model = Model(options, rank)
    place = {"rank": rank, "world_size": options.ranks}
    for case in CASES:
        producers = {way: weightsync.Producer(f"{endpoint}-{case}-{way}", **place) for way in WAYS}
        for way, producer in producers.items():
            producer.register(model.share(case, way, rank, options.ranks))
        times: dict[str, list[float]] = {key: [] for key in (*WAYS, "read")}
        for version, way in turns(options):
            model.memory.fill_(version % 256)
            model.biases.fill_(version % 256)
            model.settle()
            times["read"].append(timed(barrier, lambda: int(model.memory.view(torch.int64).sum())))
            barrier.wait()
            times[way].append(producers[way].publish(version=version).seconds)
        for producer in producers.values():
            producer.close()
        if rank == 0:
            results.put({key: statistics.median(all_[WARM_UP:]) for key, all_ in times.items()})


def serve(options: argparse.Namespace, endpoint: str, results: SimpleQueue) -> None:
    model = Model(options, options.ranks)
    target = model.weights | model.buffers
    for case in CASES:
        consumers = {way: weightsync.Consumer(f"{endpoint}-{case}-{way}") for way in WAYS}
        for version, way in turns(options):
            consumers[way].poll().apply(target)
            ends = model.memory[:, [0, -1]], model.biases
            if not all(bool((each == version % 256).all()) for each in ends):
                raise SystemExit(f"version {version} arrived wrong")
        results.put(consumers["compared"].transport)
        for consumer in consumers.values():
            consumer.close()


def measure(options: argparse.Namespace) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    endpoint, barrier = f"copies-{os.getpid()}", context.Barrier(options.ranks, timeout=600)
    times, transports = context.SimpleQueue(), context.SimpleQueue()
    processes = [context.Process(target=serve, args=(options, endpoint, transports))]
    processes += [
        context.Process(target=train, args=(options, endpoint, rank, barrier, times))
        for rank in range(options.ranks)
    ]
    for process in processes:
        process.start()
    while any(process.is_alive() for process in processes):
        if any(process.exitcode for process in processes):
            for process in processes:
                process.kill()
        time.sleep(0.2)
    if any(process.exitcode for process in processes):
        raise SystemExit("a process failed")
    return [{"case": case, "transport": transports.get(), **times.get()} for case in CASES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gib", type=float, help="the model's size: 15 on a GPU, and 0.25 without")
    parser.add_argument("--updates", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.gib = options.gib or (15 if options.device == "cuda" else 0.25)
    rows = measure(options)
    if options.json:
        print(json.dumps(rows))
        return
    print(f"{options.gib:g} GiB on {options.device}, {options.ranks} ranks; medians in ms")
    print("case        transport    baseline  compared  one read    extra  in reads")
    for row in rows:
        extra = row["compared"] - row["baseline"]
        times = "".join(f"{row[key] * 1e3:10.2f}" for key in ("baseline", "compared", "read"))
        shares = f"{extra / row['baseline']:9.1%}{extra / row['read']:10.2f}"
        print(f"{row['case']:<12}{row['transport']:<11}{times}{shares}")


if __name__ == "__main__":
    main()
