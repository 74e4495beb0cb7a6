"""Times updates of real vLLM servers on one GPU, beside vLLM's own backend and one plain copy.

The real shapes need 80 GB. Every method's parameters are verified. The columns are:

  Worker    From the start of start_weight_update to the end of finish_weight_update; a median
  First     The same for the method's first update. Only a backend's first follows a dummy start
  Whole     The trainer's call, with the pause and the resume
  Added     Whole, less Worker, less a bare /pause and /resume just before
  PyTorch   The peak of the worker's allocator in a warm update, above that before any update
  Process   The same for the worker's process, as the NVIDIA driver counts it
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "compare"))

import torch
from measure import Meter
from models import SHAPES
from qwen import write_config
from senders import METHODS, driver_sender, ipc_sender
from servers import GRAPHS, SHARED_GPU, Server, dummy_start
from table import profiles, table
from trainer import Trainer


class Case(NamedTuple):
    shape: str
    has_default_memory: bool = False
    """The server then fills the GPU, so there is no room for a second with `ipc`."""


CASES = {
    "dense": Case("dense"),
    "moe": Case("moe"),
    "default-memory": Case("dense", has_default_memory=True),
    "tiny": Case("tiny"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="a folder for the table, JSON, logs and profiles")
    real_cases = [name for name in CASES if name != "tiny"]
    parser.add_argument("--cases", nargs="+", choices=CASES, default=real_cases)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--updates", type=int, default=9, help="warm ones, for each method")
    parser.add_argument("--profile", action="store_true", help="cProfile one more, on both sides")
    parser.add_argument("--start-timeout", type=float, default=300, help="seconds, for a server")
    arguments = parser.parse_args()
    if arguments.updates < 1:
        parser.error("--updates is at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return arguments


def backend_of(method: str) -> str:
    return "ipc" if method == "ipc" else "weightsync"


def start(backend: str, case: Case, model: Path, output: Path) -> Server:
    flags = [*dummy_start(backend), *GRAPHS, *([] if case.has_default_memory else SHARED_GPU)]
    # Its handles come pickled.
    variables = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} if backend == "ipc" else {}
    return Server(model, output / f"{backend}.log", flags, **variables)


def measure_methods(
    methods: list[str], servers: dict[str, Server], trainer: Trainer, arguments: argparse.Namespace
) -> list[dict[str, Any]]:
    """A failure takes the place of its method's figures, and the others go on."""
    meters, failures, rows = {}, {}, []
    # No timing begins until every server is idle.
    for backend, server in servers.items():
        try:
            server.wait(arguments.start_timeout)
            meters[backend] = Meter(server, trainer)
        except Exception as error:
            failures[backend] = {"error": str(error)}
            server.stop()
    for method in methods:
        backend = backend_of(method)
        server, row = servers[backend], failures.get(backend)
        if row is None:
            sender = (
                ipc_sender(server, trainer.weights)
                if method == "ipc"
                else driver_sender(server, trainer.weights, method)
            )
            try:
                with sender as send:
                    row = meters[backend].measure(send, arguments.updates, arguments.profile)
            except Exception as error:
                print(traceback.format_exc(), server.log_tail(20), file=sys.stderr)
                row = {"error": f"{type(error).__name__}: {error}"}
        rows.append({"method": METHODS[method]} | row)
    return rows


def run_case(case: Case, arguments: argparse.Namespace) -> dict[str, Any]:
    started = time.monotonic()
    methods = [each for each in arguments.methods if each != "ipc" or not case.has_default_memory]
    trainer = Trainer(SHAPES[case.shape])
    servers: dict[str, Server] = {}
    with tempfile.TemporaryDirectory() as model:
        write_config(Path(model), trainer.shape)
        try:
            for backend in dict.fromkeys(map(backend_of, methods)):
                servers[backend] = start(backend, case, Path(model), arguments.output)
            if "ipc" in servers:
                # This takes seconds, which are free while the servers start.
                import_module("vllm.distributed.weight_transfer.ipc_engine")
            rows = measure_methods(methods, servers, trainer, arguments)
        finally:
            with ThreadPoolExecutor() as threads:
                list(threads.map(Server.stop, servers.values()))
    return {
        "title": trainer.shape.title + (", default memory" if case.has_default_memory else ""),
        "tensors": len(trainer.weights),
        "bytes": trainer.bytes,
        "floor_seconds": trainer.floor_seconds,
        "case_seconds": time.monotonic() - started,
        "rows": rows,
    }


def main() -> None:
    arguments = parse_arguments()
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    setup = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    setup["vllm"] = version("vllm")
    heading = "{device}, PyTorch {torch}, vLLM {vllm}\n".format(**setup)
    print(heading, flush=True)
    cases = []
    for name in arguments.cases:
        # Tensors that `ipc` has shared may keep their memory until the process ends.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cases.append(process.submit(run_case, CASES[name], arguments).result())
        print(table(cases[-1]), flush=True)
        results = json.dumps(setup | {"cases": cases}, indent=1)
        (output / "vllm_update.json").write_text(results + "\n")
        (output / "vllm_update.md").write_text("\n".join([heading, *map(table, cases)]))
        if arguments.profile:
            (output / "profiles.txt").write_text("".join(map(profiles, cases)))
    if any("error" in row for case in cases for row in case["rows"]):
        sys.exit("some methods failed")


if __name__ == "__main__":
    main()
