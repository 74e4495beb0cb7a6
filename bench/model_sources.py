"""What `sources.from_model` adds to an update, and what merging a LoRA costs.

    python bench/model_sources.py [--size full|many|tiny] [--only dense|moe] [--json]

A trainer under FSDP2, of one rank, updates a consumer in another process on the same device. Each
figure is the median of the whole publish call, after two updates to warm up. The floor is one copy
of the model's bytes. "full" is Qwen3-8B and 16 layers of Qwen3-30B-A3B in bfloat16. "many" has as
many tensors as both whole models, but tiny ones, so it shows the host's time.
The dense model is then given a LoRA of rank 32 on all its linear layers, which needs PEFT.
Its adapter also goes through a driver, whose engine does nothing but receive. That driver reads the
base for a checksum in every update, unless it has `engines_have_base`.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import weightsync
from weightsync import sources
from weightsync.integrations import Deadlines, Driver, Engine

WARM_UPDATES = 2
LORA_RANK = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

DENSE = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
DENSE |= {"num_key_value_heads": 8}
MOE = {"num_hidden_layers": 16, "hidden_size": 2048, "moe_intermediate_size": 768}
MOE |= {"num_key_value_heads": 4, "num_experts": 128}
NARROW = {"hidden_size": 8, "intermediate_size": 8, "moe_intermediate_size": 4, "vocab_size": 16}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}

Row = dict[str, Any]


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def sum_of_squares(tensors: Iterable[torch.Tensor]) -> float:
    """It does not depend on how the elements are named or cut up."""
    return float(sum(each.float().square().sum(dtype=torch.float64) for each in tensors))


def consume(settings: dict[str, Any], pipe: Connection) -> None:
    torch.set_num_threads(1)
    with weightsync.Consumer(framework="torch", **settings) as consumer:
        for updates in iter(pipe.recv, None):
            targets: dict[str, torch.Tensor] = {}
            for _ in range(updates):
                update = consumer.poll()
                # An adapter may follow its base.
                if update.tensors[0].name not in targets:
                    targets = {
                        name: torch.empty(shape, dtype=getattr(torch, dtype), device=DEVICE)
                        for name, dtype, shape in update.tensors
                    }
                update.apply(targets)
            pipe.send(sum_of_squares(targets.values()))
            del targets, update
            consumer.release()
            torch.cuda.empty_cache()


def start_consumer(**settings: Any) -> Connection:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=consume, args=(settings, theirs), daemon=True).start()
    return pipe


class Receiver(Engine):
    """One consumer that polls by itself, so no step makes a request."""

    def connect(self, settings: Any, deadline: Any) -> int:
        self.pipe = start_consumer(**{**settings, "name": f"{self.name}/0"})
        return 1

    def pause(self, *_: Any) -> None:
        pass

    transfer = reset_cache = resume = pause


def outline(kind: str, size: str) -> torch.nn.Module:
    family, sizes = ("qwen3_moe", MOE) if kind == "moe" else ("qwen3", DENSE)
    sizes = sizes | {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
    if size != "full":
        layers = 2 if size == "tiny" else 48 if kind == "moe" else 36
        sizes |= NARROW | {"num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=False, **sizes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def sharded(model: torch.nn.Module) -> torch.nn.Module:
    mesh = init_device_mesh(DEVICE, (1,))
    layers = next(each for name, each in model.named_modules() if name.endswith(".layers"))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=DEVICE)
    for parameter in model.parameters():
        local(parameter).normal_(std=0.1)
    return model


def floor_of(model: torch.nn.Module, runs: int) -> Row:
    size = sum(each.nbytes for each in model.parameters())
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=DEVICE)
    times = []
    for _ in range(WARM_UPDATES + runs):
        synchronize()
        started = time.perf_counter()
        target.copy_(source)
        synchronize()
        times.append(time.perf_counter() - started)
    return {"case": "floor", "ms": 1e3 * statistics.median(times[WARM_UPDATES:]), "bytes": size}


class Trial:
    def __init__(self, producer: weightsync.Producer, pipe: Connection, runs: int) -> None:
        self.producer, self._pipe, self.runs, self._version = producer, pipe, runs, 0

    def measure(
        self, case: str, publish: Callable[..., weightsync.Report], total: float, bases: int = 0
    ) -> Row:
        """`total` is the sum of squares that the consumer must end with."""
        self._pipe.send(bases + WARM_UPDATES + self.runs)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        held, times, reports = torch.cuda.memory_allocated(), [], []
        for _ in range(WARM_UPDATES + self.runs):
            self._version += 1
            synchronize()
            started = time.perf_counter()
            reports.append(publish(version=self._version))
            synchronize()
            times.append(time.perf_counter() - started)
        extra = torch.cuda.max_memory_allocated() - held
        if abs(self._pipe.recv() / total - 1) > 1e-3:
            raise SystemExit(f"{case} delivered the wrong values")
        planning = [each.planning_seconds for each in reports[WARM_UPDATES:]]
        return {
            "case": case,
            "ms": 1e3 * statistics.median(times[WARM_UPDATES:]),
            "planning_ms": 1e3 * statistics.median(planning),
            "first_ms": 1e3 * times[0],
            "tensors": reports[-1].tensors,
            "bytes": reports[-1].bytes,
            "extra_mib": extra / 2**20,
            "transport": reports[-1].committed[0].transport,
        }

    def registered(self, case: str, weights: Callable[[], Any], total: float) -> Row:
        started = time.perf_counter()
        self.producer.register(weights())
        registering = time.perf_counter() - started
        row = self.measure(case, self.producer.publish, total)
        self.producer.unregister()
        return row | {"first_ms": row["first_ms"] + 1e3 * registering}


def plain_rows(trial: Trial, model: torch.nn.Module) -> Iterator[Row]:
    total = sum_of_squares(map(local, sharded(model).parameters()))
    yield trial.registered("registered model", lambda: model, total)
    yield trial.registered("registered source", lambda: sources.from_model(model), total)


def merged_weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    for name, parameter in model.named_parameters():
        if ".base_layer." in name:
            layer = model.get_submodule(name.partition(".base_layer.")[0])
            a, b = (local(each["default"].weight).float() for each in (layer.lora_A, layer.lora_B))
            yield local(parameter) + layer.scaling["default"] * b @ a
        elif "lora_" not in name:
            yield local(parameter)


def driver_row(case: str, adapter: Any, total: float, runs: int, has_base: bool) -> Row:
    engine, deadlines = (
        Receiver("http://127.0.0.1", name="engine"),
        Deadlines(connect=300, transfer=None),
    )
    with Driver([engine], deadlines=deadlines, engines_have_base=has_base, timeout=300) as driver:
        driver.register(adapter)
        driver.connect()
        row = Trial(driver.producer, engine.pipe, runs).measure(
            case,
            lambda version: driver.update(version=version).transfer,
            total,
            0 if has_base else 1,
        )
        engine.pipe.send(None)
    return row


def lora_rows(trial: Trial, base: torch.nn.Module, dtype: torch.dtype) -> Iterator[Row]:
    import peft

    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=dtype == torch.float32)
    source, kind = sources.from_model(sharded(model)), str(dtype).removeprefix("torch.")

    def publish(version: int) -> weightsync.Report:
        return trial.producer.publish(source, version=version)

    yield trial.measure(f"{kind} LoRA merged", publish, sum_of_squares(merged_weights(model)))
    if dtype != torch.float32:
        return
    parameters = {name: local(each) for name, each in model.named_parameters()}
    adapter = sum_of_squares(each for name, each in parameters.items() if "lora_" in name)
    with model.disable_adapter():
        total = sum_of_squares(parameters.values()) - adapter
        yield trial.measure("LoRA disabled", publish, total)
    yield trial.registered("adapter alone", lambda: sources.lora_adapter(model, "policy"), adapter)
    for case, has_base in (("driver, base vouched", True), ("driver, base checked", False)):
        yield driver_row(case, sources.lora_adapter(model, "policy"), adapter, trial.runs, has_base)


def rows_of(kind: str, size: str, trial: Trial) -> list[Row]:
    def freed(rows: Iterable[Row]) -> list[Row]:
        listed = list(rows)
        gc.collect()
        torch.cuda.empty_cache()
        return listed

    rows = freed([floor_of(outline(kind, size), trial.runs)])
    rows += freed(plain_rows(trial, outline(kind, size)))
    for dtype in (torch.float32, torch.bfloat16) if kind == "dense" else ():
        rows += freed(lora_rows(trial, outline(kind, size), dtype))
    return rows


def show(kind: str, rows: list[Row]) -> None:
    print(f"\n{kind:22}       ms  x floor  planning  first ms  tensors        MB  extra MiB")
    for row in rows:
        line = f"{row['case']:22}{row['ms']:9.2f}{row['ms'] / rows[0]['ms']:9.2f}"
        if "tensors" in row:
            line += f"{row['planning_ms']:10.2f}{row['first_ms']:10.0f}{row['tensors']:9}"
            line += f"{row['bytes'] / 1e6:10.1f}{row['extra_mib']:11.0f}  {row['transport']}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "full" if DEVICE == "cuda" else "many"
    parser.add_argument("--size", choices=["full", "many", "tiny"], default=default)
    parser.add_argument("--only", choices=["dense", "moe"])
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    endpoint = f"model-sources-{os.getpid()}"
    pipe = start_consumer(endpoint=endpoint, timeout=300)
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    results = {}
    with tempfile.TemporaryDirectory() as folder, weightsync.Producer(endpoint, timeout=300) as end:
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        trial = Trial(end, pipe, options.runs)
        for kind in [options.only] if options.only else ["dense", "moe"]:
            results[kind] = rows_of(kind, options.size, trial)
            if not options.json:
                show(kind, results[kind])
        pipe.send(None)
        dist.destroy_process_group()
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
