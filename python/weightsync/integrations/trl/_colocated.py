"""A vLLM that lives in the trainer's own process, and what drives it.

It generates only when the trainer's thread steps it, so it needs no pause. That thread publishes,
and another meanwhile runs the backend that a server's worker would.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import nullcontext, suppress
from functools import partial as bind
from typing import Any, NoReturn

from weightsync._errors import AbortedError, InvalidError, UnsupportedError
from weightsync._handle import Path
from weightsync._producer.producer import Producer
from weightsync._tensors.weights import Weights
from weightsync.integrations import _models
from weightsync.integrations._driver import producer_settings
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.report import DriverReport, EngineError, EngineReport
from weightsync.integrations._driver.threads import spawn
from weightsync.integrations.trl._constructors import release_refusal
from weightsync.integrations.vllm import _BACKEND
from weightsync.sources._choose import check_rounding

_POLL_SECONDS = 0.05


def _refuse_request(*_: Any, **__: Any) -> NoReturn:
    raise AbortedError(_models.DAMAGED)


class ColocatedVllm:
    """This process's worker of an `LLM`."""

    def __init__(self, llm: Any, patterns: Mapping[str, Any]) -> None:
        self._patterns = {key: _models.checked_patterns(key, patterns[key]) for key in patterns}
        self._engine = llm.llm_engine
        self._worker = worker = self._engine.model_executor.driver_worker.worker
        if refusal := release_refusal():
            raise UnsupportedError(refusal)
        if getattr(worker.vllm_config.weight_transfer_config, "backend", None) != _BACKEND:
            raise InvalidError(
                "the trainer has started vLLM without weightsync's backend; import "
                "weightsync.integrations.trl before making the trainer"
            )
        self.name = f"colocated-{worker.rank // worker.parallel_config.world_size}"
        self.sleeps: bool = worker.model_config.enable_sleep_mode

    def _call(self, method: str, *args: Any) -> None:
        self._engine.collective_rpc(method, args=args)

    def connect(self, settings: Mapping[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {**settings, **self._patterns, "name": self.name})

    def disconnect(self) -> None:
        self._worker.weight_transfer_engine.shutdown()

    def begin(self) -> None:
        import torch

        if "weights" in self._engine.model_executor.sleeping_tags:
            torch.cuda.empty_cache()
            self._engine.wake_up(["weights"])
        self._call("synchronize_device")

    def receive(self, version: int, is_published: threading.Event) -> None:
        """On a thread of its own. A publish that fails may never offer anything."""
        import torch

        device = self._worker.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            while self._worker.weight_transfer_engine.consumer.poll(_POLL_SECONDS) is None:
                if is_published.is_set():
                    raise EngineError(f"engine {self.name} was not offered version {version}")
            self._call("start_weight_update")
            self._call("update_weights", {"version": version})

    def end(self, received: int | None) -> None:
        """After a failure, the engine serves only if nothing was written.

        A pause would make `generate` wait for ever, so its requests are refused instead.
        """
        self._engine.add_request = _refuse_request
        if received is None:
            # It raises for a half-written model. One that sleeps had no weights to keep.
            with suppress(AbortedError):
                self._call("finish_weight_update")
                if not self.sleeps:
                    self._serve()
            return
        self._call("finish_weight_update")
        self._serve()
        self._engine.engine_core.set_weight_version(str(received))

    def _serve(self) -> None:
        core = self._engine.engine_core
        if not core.reset_prefix_cache(reset_running_requests=True):
            raise EngineError(f"engine {self.name} could not reset its prefix cache")
        core.reset_encoder_cache()
        del self._engine.add_request


class ColocatedDriver:
    """Stands in for a `Driver`. Each of the producer's ranks opens one, for its own worker."""

    def __init__(
        self,
        engine: ColocatedVllm,
        *,
        engine_settings: Mapping[str, object] | None = None,
        config: Path | None = None,
        **settings: Any,
    ) -> None:
        chosen = producer_settings.choose(config, settings, engine_settings, tells_endpoint=True)
        if chosen.is_staged:
            raise InvalidError(
                "a colocated vLLM does not generate during a sync, so staging would gain nothing; "
                "leave apply out of engine_settings"
            )
        consumers = {"consumers": settings.get("world_size", 1)}
        self.producer = Producer(config=config, **(chosen.producer | consumers))
        # The other ranks listen elsewhere, and a consumer begins with rank 0.
        self._endpoint = (
            self.producer.endpoint if chosen.is_rank_0 else self.producer.setting("endpoint")
        )
        self._engine = engine
        self._for_worker = chosen.workers

    def register(self, weights: Weights) -> None:
        check_rounding(weights, self.producer.setting)
        self.producer.register(weights)

    def connect(self) -> None:
        shared = {key: self.producer.setting(key) for key in ("security", "key_file", "timeout")}
        given = {key: text for key, text in shared.items() if text}
        self._engine.connect({"endpoint": self._endpoint} | given | self._for_worker)

    def update(self, *, version: int) -> DriverReport:
        engine, started, is_published = self._engine, time.perf_counter(), threading.Event()
        received = spawn(bind(engine.receive, version, is_published))
        try:
            report = self.producer.publish(version=version)
        finally:
            is_published.set()
            wait([received])
            engine.end(None if received.exception() else version)
        received.result()
        if engine.sleeps:
            # It sleeps so that the trainer has the GPU's memory, where a ring may lie.
            self.producer.release()
        seconds = time.perf_counter() - started
        loader = _workers.use_of_loader(report, engine.name)
        updated = EngineReport(engine.name, "", "", seconds, {"transfer": seconds}, False, *loader)
        return DriverReport(version, seconds, report, updated=[updated], failed=[])

    def close(self) -> None:
        self._engine.disconnect()
        self.producer.close()
