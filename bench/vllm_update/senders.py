"""The ways to take a server through an update: vLLM's own `ipc` backend, and the driver's three."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from models import Weights
from servers import CALL_SECONDS, Server

from weightsync.integrations import Deadlines, Driver
from weightsync.integrations.vllm import Vllm

METHODS = {
    "ipc": "vLLM's ipc",
    "registered": "weightsync, registered",
    "unregistered": "weightsync, not registered",
    "iterator": "weightsync, from an iterator",
}
PAUSE = "/pause?mode=abort&clear_cache=true"

Send = Callable[[int], dict[str, Any]]
"""Sends a version, and gives what the sender knows of how it went."""


@contextmanager
def ipc_sender(server: Server, weights: Weights) -> Iterator[Send]:
    # Importing vLLM takes seconds, which the other methods need not spend.
    from vllm.distributed.weight_transfer import base, clients, ipc_engine

    class Source(base.WeightSource):
        @cached_property
        def metadata(self) -> list[base.ParamMeta]:
            return [
                base.ParamMeta(name, each.dtype, tuple(each.shape))
                for name, each in weights.items()
            ]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return iter(weights.items())

    trainer = ipc_engine.IPCTrainerWeightTransferEngine.trainer_init(
        ipc_engine.IPCTrainerInitInfo(rank=0),
        client=clients.HTTPVLLMWeightSyncClient(server.url, CALL_SECONDS),
        source=Source(),
    )

    def send(_: int) -> dict[str, Any]:
        server.post(PAUSE)
        trainer.send_weights()
        server.post("/resume")
        return {"steps": {}}

    try:
        yield send
    finally:
        trainer.shutdown()


@contextmanager
def driver_sender(server: Server, weights: Weights, method: str) -> Iterator[Send]:
    with Driver([Vllm(server.url)], deadlines=Deadlines(transfer=CALL_SECONDS)) as driver:
        if method == "registered":
            driver.register(weights)
        driver.connect()

        def send(version: int) -> dict[str, Any]:
            if method == "registered":
                report = driver.update(version=version)
            else:
                source = iter(weights.items()) if method == "iterator" else weights
                report = driver.update(source, version=version)
            (engine,), (worker,) = report.updated, report.transfer.committed
            return {
                "steps": engine.seconds,
                "transport": worker.transport,
                "loader_tensors": worker.loader_tensors,
                "why_loader": worker.why_loader,
            }

        yield send
