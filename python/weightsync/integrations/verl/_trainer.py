"""A direct sync in each rank of the trainer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from verl.utils.device import get_device_name, get_torch_device, set_expandable_segments

from weightsync import sources
from weightsync._errors import UnsupportedError
from weightsync.integrations._driver.driver import Driver
from weightsync.integrations.verl._metrics import PAUSE, metrics_of, serve_metrics
from weightsync.integrations.verl._server_link import Server, ServerLink
from weightsync.integrations.verl._settings import Settings


def attach(actor: Any) -> None:
    """Runs in a Ray actor of the trainer, since verl shows a checkpoint engine only whole tensors.

    The actor has a worker for each role that shares its GPU.
    """
    workers = (actor, *getattr(actor, "worker_dict", actor.fused_worker_dict).values())
    worker = next(each for each in workers if hasattr(each, "checkpoint_engine"))
    if worker.checkpoint_engine.trainer_rank is None:
        worker.checkpoint_engine.trainer_rank = TrainerRank(worker)


class TrainerRank:
    """The manager calls `why_not_direct` and `open` first, and then `load`, `send` and `unload`."""

    def __init__(self, worker: Any) -> None:
        self._place = {"rank": worker.rank, "world_size": worker.world_size}
        self._engine = worker.actor.engine
        self._settings: Settings = worker.checkpoint_engine.settings
        self._source: Any = None
        self._driver: Driver | None = None
        self._links: dict[str, ServerLink] = {}
        self._version = 0

    def why_not_direct(self) -> str:
        config, model = self._engine.engine_config, self._engine.model_config
        if config.strategy not in ("fsdp", "fsdp2", "megatron"):
            return f"the trainer's strategy is {config.strategy}, not fsdp, fsdp2 or megatron"
        if config.qat.enable or getattr(model.hf_config, "quantization_config", None):
            return "verl quantises the weights on their way, for qat or a quantised checkpoint"
        if config.strategy == "megatron" and model.lora.get("rank", 0) > 0:
            return "the trainer has LoRA in Megatron"
        self._move(get_device_name())
        try:
            if config.strategy == "megatron":
                self._source = sources.megatron(self._engine.module, model.hf_config)
            else:
                self._source = sources.from_model(self._engine.module)
            # A source refuses some models only when it lists their tensors.
            iter(self._source)
        except UnsupportedError as error:
            return str(error)
        finally:
            self._move("cpu")
        return ""

    def open(self, endpoint: str | None) -> str | None:
        """With None, only rank 0 opens. It gives the endpoint for the others, with its port."""
        if self._driver is None and (endpoint or self._place["rank"] == 0):
            endpoint = endpoint or self._settings.endpoint_to_bind()
            self._driver = Driver([], endpoint, **self._place, **self._settings.for_driver())
            if self._place["rank"] == 0:
                serve_metrics(self._driver, self._settings.metrics_address)
        return self._driver.producer.endpoint if self._driver else None

    def _move(self, device: str) -> None:
        if self._engine.is_param_offload_enabled:
            self._engine.to(device, model=True, optimizer=False, grad=False)

    def load(self, is_colocated: bool) -> None:
        assert self._driver is not None
        if is_colocated:
            # As in verl's own sync. What is loaded now can then be mapped by the engine's workers.
            set_expandable_segments(False)
            get_torch_device().empty_cache()
        self._move(get_device_name())
        self._driver.register(self._source)

    def send(self, servers: list[Server], step: int | None, is_colocated: bool) -> dict[str, float]:
        """Gives the metrics. With no `step`, the weights are those of the last one."""
        driver, deadlines = self._driver, self._settings.deadlines
        assert driver is not None
        self._version = self._version if step is None else step
        driver.engines = [self._link(server) for server in servers]
        # verl stops a colocated replica before it trains, and decides when that one goes on.
        driver.deadlines = (
            replace(deadlines, pause=None, resume=None) if is_colocated else deadlines
        )
        report = driver.update(version=self._version)
        assert report.transfer is not None
        pause = max((engine.pause_seconds for engine in report.updated), default=0.0)
        return metrics_of(report.transfer) | {PAUSE: pause}

    def _link(self, server: Server) -> ServerLink:
        """The driver connects again to any engine that is a new object."""
        known = self._links.get(server.address)
        if known is None or known.server != server:
            self._links[server.address] = ServerLink(server, **self._settings.patterns)
        return self._links[server.address]

    def unload(self, is_colocated: bool) -> None:
        """Returns once nothing of a sync holds memory, here or through a worker's mapping."""
        assert self._driver is not None
        self._driver.unregister()
        self._driver.producer.release()
        self._move("cpu")
        if is_colocated:
            get_torch_device().synchronize()
            get_torch_device().empty_cache()
            set_expandable_segments(True)
