"""The methods that weightsync is compared with. They all need a GPU."""

from __future__ import annotations

import asyncio
import importlib
import importlib.metadata
import importlib.util
import sys
import tempfile
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch
import torch.multiprocessing  # lets a Connection carry GPU tensors by IPC handle
from methods import Method, load_by_copying
from models import Weights

VERL_BUCKET_MIB = 2048  # its rollout's default
# What verl's helper module imports for its servers, and the transfer never calls.
VERL_UNUSED = ("ray", "uvicorn", "fastapi", "verl.utils.tokenizer", "verl.workers.config.rollout")


def import_alone(name: str, *bare_packages: str) -> ModuleType:
    """Imports an installed module without the `__init__` files that would load a whole engine."""
    for package in bare_packages:
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                raise ModuleNotFoundError(f"{package} is not installed; run `make compare`")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def vllm_packing() -> ModuleType:
    package = "vllm.distributed.weight_transfer"
    return import_alone(
        f"{package}.packed_tensor", "vllm", "vllm.utils", "vllm.distributed", package
    )


def verl_buckets() -> ModuleType:
    for name in VERL_UNUSED:
        sys.modules.setdefault(name, MagicMock())
    rollout = "verl.workers.rollout"
    bare = "verl", "verl.utils", "verl.workers", rollout, f"{rollout}.vllm_rollout"
    import_alone(f"{rollout}.utils", *bare)
    return import_alone(f"{rollout}.vllm_rollout.bucketed_weight_transfer")


def gpu_uuid() -> str:
    return str(torch.cuda.get_device_properties(0).uuid)


class VllmPacked(Method):
    """Its IPC engine's packing and unpacking, with a pipe in place of HTTP or Ray."""

    def send(self, weights: Weights, link: Connection) -> None:
        pack = vllm_packing().packed_ipc_producer
        for chunk in pack(iter(weights.items()), gpu_uuid(), 0, lambda item: item[1]):
            link.send(asdict(chunk))
            link.recv()
        torch.cuda.ipc_collect()

    def receive(self, target: Weights, link: Connection) -> None:
        consumer = vllm_packing().PackedIpcConsumer(0, gpu_uuid())
        is_last = False
        while not is_last:
            chunk = link.recv()
            load_by_copying(target, consumer.receive(**chunk))
            torch.cuda.synchronize()
            if is_last := chunk["last"]:
                consumer.close()
            link.send(None)


class VerlBucketed(Method):
    """Its own sender and receiver, made for each update as its rollout does."""

    @property
    def _address(self) -> str:
        return f"ipc://{Path(tempfile.gettempdir()) / self.endpoint}"

    def send(self, weights: Weights, link: Connection) -> None:
        sender = verl_buckets().BucketedWeightSender(self._address, VERL_BUCKET_MIB)
        # A receiver that connects before the sender has bound loses 100 ms to ZeroMQ's retry.
        bind = sender._init_socket
        sender._init_socket = lambda: (bind(), link.send(None))
        asyncio.run(sender.async_send_weights(iter(weights.items())))

    def receive(self, target: Weights, link: Connection) -> None:
        link.recv()
        receiver = verl_buckets().BucketedWeightReceiver(self._address, torch.device("cuda", 0))
        receiver.receive_weights(lambda batch, _: load_by_copying(target, batch))


@dataclass
class PlainPytorch(Method):
    """The fastest that we found: map the trainer's tensors once, then one `_foreach_copy_`.

    It does not notice a tensor that has moved, and checks nothing.
    """

    is_shared: bool = False
    mapped: list[torch.Tensor] | None = None

    def send(self, weights: Weights, link: Connection) -> None:
        torch.cuda.synchronize()
        link.send(None if self.is_shared else list(weights.values()))
        self.is_shared = True
        link.recv()

    def receive(self, target: Weights, link: Connection) -> None:
        self.mapped = link.recv() or self.mapped
        torch._foreach_copy_(list(target.values()), self.mapped)
        torch.cuda.synchronize()
        link.send(None)

    def close(self) -> None:
        self.mapped = None


def peer_methods() -> list[Method]:
    """Also imports them, so that no update is charged for that."""
    vllm_packing()
    verl_buckets()
    return [
        PlainPytorch("PyTorch, mapped once, _foreach_copy_"),
        VllmPacked(f"vLLM {importlib.metadata.version('vllm')} packed IPC"),
        VerlBucketed(f"verl {importlib.metadata.version('verl')} bucketed"),
    ]
