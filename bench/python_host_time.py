"""The host time that the Python package spends on each tensor.

    python bench/python_host_time.py [--device cuda] [--json]

Two processes sync a mixture of experts whose tensors are so small that copying them costs next to
nothing. Caches are flushed before each update, as a training step would, and every update is
checked. Each figure is a median divided by the number of tensors: "both ends" is the whole publish
call, and "producer" is its planning, or the time until it has run the iterator to its end.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
from torch import nn

import weightsync

EXPERTS = 128
WARM_UPDATES = 2

# How the producer is given the weights, how the consumer takes them, and the target in us.
CASES = [
    ("module", "apply", 1),
    ("registered", "apply", 1),
    ("mapping", "apply", 1),
    ("iterator", "apply", 10),
    ("iterator", "load", None),
    ("iterator", "borrow", None),
]


class Side:
    """A model whose parameters are apart in one buffer, which fills and checks them all at once."""

    def __init__(self, options: argparse.Namespace) -> None:
        def expert() -> nn.Module:
            parts = ["gate_proj", "up_proj", "down_proj"]
            return nn.ModuleDict({part: nn.Linear(8, 4, False, "meta") for part in parts})

        self.model = nn.ModuleList(
            nn.ModuleList(expert() for _ in range(EXPERTS)) for _ in range(options.layers)
        )
        leaves = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        buffer = torch.zeros(len(leaves), 2, 4, 8, dtype=torch.bfloat16, device=options.device)
        self.values = buffer[:, 0]
        for leaf, weight in zip(leaves, self.values, strict=True):
            leaf.weight = nn.Parameter(weight)
        self.mapping = dict(self.model.state_dict())
        self._evictor = torch.zeros(256 << 20, dtype=torch.uint8)

    def flush_caches(self) -> None:
        self._evictor += 1


def consume(endpoint: str, options: argparse.Namespace, pipe: Connection) -> None:
    torch.set_num_threads(1)
    side = Side(options)
    with weightsync.Consumer(endpoint) as consumer:
        for source, sink in iter(pipe.recv, None):
            side.flush_caches()
            pipe.send("ready")
            update = consumer.poll()
            if sink == "apply":
                update.apply(side.mapping if source == "mapping" else side.model)
                is_right = bool((side.values == update.version).all())
            else:
                ends = []
                update.load(lambda b, ends=ends: ends.append(b[-1][1].max()), borrow=sink != "load")
                is_right = bool(ends) and all(end == update.version for end in ends)
            pipe.send(is_right)


def note_end(times: list[float]) -> Iterator[tuple[str, torch.Tensor]]:
    times.append(time.perf_counter())
    yield from ()


def measure(
    producer: weightsync.Producer, side: Side, case: tuple[str, str], pipe: Connection, runs: int
) -> dict[str, float]:
    whole, checking = [], []
    for run in range(WARM_UPDATES + runs):
        version = run % 200 + 1
        side.values.fill_(version)
        side.flush_caches()
        pipe.send(case)
        pipe.recv()
        ends: list[float] = []
        weights = {
            "module": side.model,
            "registered": None,
            "mapping": side.mapping,
            "iterator": itertools.chain(side.mapping.items(), note_end(ends)),
        }[case[0]]
        started = time.perf_counter()
        report = producer.publish(weights, version=version)
        whole.append(time.perf_counter() - started)
        checking.append(ends[0] - started if ends else report.planning_seconds)
        if not pipe.recv():
            raise SystemExit(f"{case} delivered the wrong values")
    scale = 1e6 / len(side.mapping)
    return {
        "us": statistics.median(whole[WARM_UPDATES:]) * scale,
        "producer_us": statistics.median(checking[WARM_UPDATES:]) * scale,
    }


def baselines(side: Side, runs: int) -> dict[str, float]:
    """What plain PyTorch takes just to visit the same tensors, in one process."""
    tensors = list(side.mapping.values())
    copies = [tensor.clone() for tensor in tensors]
    actions: dict[str, Callable[[], object]] = {
        "data_ptr() of each": lambda: [tensor.data_ptr() for tensor in tensors],
        "copy_() of each": lambda: list(map(torch.Tensor.copy_, copies, tensors)),
        "state_dict()": side.model.state_dict,
    }

    def timed(action: Callable[[], object]) -> float:
        side.flush_caches()
        started = time.perf_counter()
        action()
        return (time.perf_counter() - started) * 1e6 / len(tensors)

    return {
        name: statistics.median(timed(action) for _ in range(runs))
        for name, action in actions.items()
    }


def show(results: dict) -> None:
    print(f"{results['tensors']} tensors on {results['device']}; microseconds for each\n")
    print(f"{'':26}{'both ends':>10}{'target':>8}{'producer':>10}")
    for row in results["cases"]:
        name = f"{row['source']} into {row['sink']}"
        print(f"{name:26}{row['us']:10.2f}{row['target_us'] or '':>8}{row['producer_us']:10.2f}")
    for name, microseconds in results["pytorch_us"].items():
        print(f"{'torch ' + name:26}{microseconds:10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=48, help=f"of {3 * EXPERTS} tensors each")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.layers < 1 or options.runs < 1:
        parser.error("--layers and --runs must be at least 1")

    endpoint = f"host-time-{os.getpid()}"
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    worker = context.Process(target=consume, args=(endpoint, options, theirs), daemon=True)
    worker.start()
    theirs.close()
    torch.set_num_threads(1)
    side = Side(options)
    with weightsync.Producer(endpoint) as producer:
        producer.register(side.model)
        cases = [
            {"source": source, "sink": sink, "target_us": target}
            | measure(producer, side, (source, sink), pipe, options.runs)
            for source, sink, target in CASES
        ]
    pipe.send(None)
    worker.join()
    results = {
        "tensors": len(side.mapping),
        "device": torch.cuda.get_device_name(options.device) if side.values.is_cuda else "the CPU",
        "cases": cases,
        "pytorch_us": baselines(side, options.runs),
    }
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        show(results)


if __name__ == "__main__":
    main()
