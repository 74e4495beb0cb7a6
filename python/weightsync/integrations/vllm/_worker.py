"""vLLM's weight-transfer backend "weightsync", which runs in each of an engine's workers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.logger import init_logger

from weightsync._consumer.consumer import Consumer
from weightsync._consumer.update import Update
from weightsync._errors import (
    AbortedError,
    Error,
    InvalidError,
    MismatchError,
    SettingsError,
    reason_for_peer,
)
from weightsync.integrations import _inspection, _lora
from weightsync.integrations._models import DAMAGED
from weightsync.integrations._polling import polled
from weightsync.integrations._staging import StagingConsumer, open_consumer
from weightsync.integrations.vllm._core import WorkerState, has_all_experts
from weightsync.integrations.vllm._defaults import restore_defaults
from weightsync.integrations.vllm._lora import Adapters
from weightsync.integrations.vllm._model import VllmRecorder

# vLLM shows only the loggers under its own name.
_log = init_logger("vllm.weightsync")

_PLACE_KEYS = ("replica", "rank", "world_size")


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    settings: dict[str, Any] = field(default_factory=dict)
    """The consumer's, and `ignore` and `spare`. `name` is the engine's."""
    raise_errors: bool = True
    """Otherwise a failure is only logged."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | None = None
    """Any other is refused. None takes whichever is offered."""
    timeout: float | None = None
    """Seconds to wait for the offer, by default `accept_timeout`."""
    seconds: float = 600
    """How long recording, loading and repacking may take."""
    raise_errors: bool = True
    """Otherwise a failure is only logged, and told to the producer."""
    lora_name: str | None = None
    """With it, the update is only the LoRA adapter of that name."""


def _check_awake() -> None:
    """The addresses of sleeping weights are unmapped, and a write would end the CUDA context."""
    cumem = sys.modules.get("vllm.device_allocator.cumem")
    allocator = cumem and cumem.CuMemAllocator.instance
    allocations = allocator.pointer_to_data.values() if allocator else ()
    if any(each.tag == "weights" and each.is_asleep for each in allocations):
        raise InvalidError("vLLM's weights are asleep; call /wake_up?tags=weights first")


def _has_several_servers(parallel: Any) -> bool:
    return bool(parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb)


def _why_no_staging(config: Any, spare_device: str) -> str:
    if not has_all_experts(config) and _has_several_servers(config.parallel_config):
        return (
            "servers that share a model's experts could switch to different versions; leave out "
            "apply = atomic, or let one server balance the data-parallel ranks"
        )
    if spare_device == "cuda" and config.model_config.enable_sleep_mode:
        return "a spare copy would stay on the GPU while vLLM sleeps; set spare_device to cpu"
    return ""


def _place_of(config: Any, engine: str) -> dict[str, Any]:
    """A replica is the workers that hold one model together."""
    parallel = config.parallel_config
    group, rank, size = parallel.data_parallel_index, parallel.rank, parallel.world_size
    if parallel.distributed_executor_backend == "external_launcher":
        # There the rank is that in the whole job, and the size includes the data-parallel groups.
        size //= parallel.data_parallel_size
        rank %= size
    name = f"{engine}/{group}.{rank}"
    if has_all_experts(config):
        return {"name": name, "replica": f"{engine}/{group}", "rank": rank, "world_size": size}
    # They share the experts out even if each has a server of its own.
    if _has_several_servers(parallel):
        engine = f"vllm-{parallel.data_parallel_master_ip}:{parallel.data_parallel_rpc_port}"
    world_size = parallel.data_parallel_size * size
    return {"name": name, "replica": engine, "rank": group * size + rank, "world_size": world_size}


class WeightsyncTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """Each `update_weights` takes one whole version.

    vLLM's reload lies within that call, not between `start_weight_update` and
    `finish_weight_update`. So an update that never starts leaves the model as it was, and a commit
    means that the model can serve.
    """

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.consumer: Consumer | None = None
        self._adapters: Adapters | None = None
        self._spoilt: dict[Any, set[str]] = {}
        """For each model, its recorder's, which must outlive that."""
        self._has_taken_model = False
        """Through the present consumer, whose trainer then counts on those weights."""
        self.note_checkpoint(self.vllm_config.load_config.load_format != "dummy")
        self._served = self.model
        self._patterns: dict[str, Any] = {}
        self._recorders: dict[Any, VllmRecorder] = {}
        self._damaged: set[Any] = set()
        self._has_written = False
        self._error = ""

    def note_checkpoint(self, is_held: bool) -> None:
        """The engine's core calls it when the weights are discarded, or loaded from a file."""
        self._is_from_checkpoint = self._has_defaults = self._has_weights = is_held
        self._is_replaced = True
        self._spoilt.clear()
        if self._adapters is not None:
            self._adapters.forget_slots()

    def note_lora_manager(self, manager: Any) -> None:
        """The engine's core calls it, since vLLM gives a backend only the model."""
        self._adapters = self._adapters or Adapters(manager)

    def keep_loras(self, paths: list[str]) -> list[str]:
        """For the engine's core. See `Adapters.keep_only`."""
        return self._adapters.keep_only(paths) if self._adapters else []

    @property
    def _staging(self) -> StagingConsumer | None:
        return self.consumer if isinstance(self.consumer, StagingConsumer) else None

    def take_state(self) -> WorkerState:
        """For the engine's core."""
        staging = self._staging
        unused, loader = (
            (list(staging.unused), staging.use_of_loader) if staging else (None, (0, ""))
        )
        state = WorkerState(self._error, self._has_written, bool(self._damaged), unused, loader)
        self._error, self._has_written = "", False
        return state

    @contextmanager
    def _reporting(self, raise_errors: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if raise_errors:
                raise
            self._error = reason_for_peer(error).decode()
            _log.error("weightsync: %s", self._error, exc_info=not isinstance(error, Error))

    def parse_init_info(self, init_dict: dict[str, Any]) -> InitInfo:
        settings = dict(init_dict)
        raise_errors = settings.pop("raise_errors", True)
        return InitInfo(settings, raise_errors)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        with self._reporting(init_info.raise_errors):
            self._connect(dict(init_info.settings))

    def _connect(self, settings: dict[str, Any]) -> None:
        for key in _PLACE_KEYS:
            if key in settings:
                raise SettingsError(f"{key} comes from vLLM's parallel layout; leave it out")
        patterns = {key: settings.pop(key, ()) for key in ("ignore", "spare")}
        engine = settings.pop("name", None) or f"vllm-{self.vllm_config.instance_id}"
        settings.setdefault("device", self.device if self.device.type == "cuda" else "cpu")
        consumer = open_consumer(settings | _place_of(self.vllm_config, engine))
        if isinstance(consumer, StagingConsumer):
            consumer.has_all_experts = has_all_experts(self.vllm_config)
            if refusal := _why_no_staging(self.vllm_config, consumer.setting("spare_device")):
                consumer.close()
                raise SettingsError(refusal)
        self.shutdown()
        self.consumer, self._has_taken_model = consumer, False
        if patterns != self._patterns:
            self._patterns, self._recorders = patterns, {}

    def start_weight_update(self) -> None:
        pass

    def prepare(
        self, rows: list[Any] | None, is_partial: bool, is_adapter: bool, budget: int | None
    ) -> None:
        """See `StagingConsumer.prepare`."""
        with self._reporting(raise_errors=False), set_current_vllm_config(self.vllm_config):
            if self._staging is None:
                raise InvalidError("call init_weight_transfer_engine first, with apply = atomic")
            recorder = None if is_adapter else self._recorder()
            remedy = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"
            self._staging.prepare(recorder, rows, is_partial, remedy, budget)

    def check(self, update_info: dict[str, Any], unused_by_all: list[int] | None = None) -> None:
        """Refuses the update on offer if its names or shapes are wrong, and writes nothing.

        `unused_by_all` is for the second check of a staged one.
        """
        if self._staging:
            self._staging.unused_by_all = unused_by_all
        if unused_by_all == []:
            return
        if unused_by_all and self._adapters:
            self._adapters.forget_approval()
        with self._reporting(raise_errors=False), set_current_vllm_config(self.vllm_config):
            wanted = UpdateInfo(**update_info)
            if wanted.lora_name is None:
                self._take(wanted, VllmRecorder.check)
                return
            with self._offer(wanted) as update:
                self._adapters_for(update, wanted).check(update)
                if self._staging:
                    # Its transfer comes only after the pause.
                    _lora.check_base(self._has_base())

    def inspect(self, rows: list[Any], patterns: dict[str, Any]) -> _inspection.Finding:
        """For the doctor."""
        config = self.vllm_config

        def make_recorder() -> VllmRecorder:
            _check_awake()
            made = VllmRecorder(
                self._served, config.model_config, config, self.device, None, **patterns
            )
            made.is_from_checkpoint = self._is_from_checkpoint
            made._spoilt = set(self._spoilt.get(self._served, ()))
            return made

        with set_current_vllm_config(config):
            return _inspection.inspect(make_recorder, rows, has_all_experts(config))

    def needs_memory(self, update_info: dict[str, Any]) -> bool:
        """Whether the update on offer will take GPU memory."""
        wanted = UpdateInfo(**update_info)
        with self._reporting(raise_errors=False), self._offer(wanted) as update:
            recorder = self._recorders.get(self._served)
            return recorder is None or recorder.needs_memory(update)
        return True

    def receive_weights(self, update_info: UpdateInfo) -> None:
        with self._reporting(update_info.raise_errors), set_current_vllm_config(self.vllm_config):
            if self._staging:
                self._staging.check_agreed()
            if update_info.lora_name is not None:
                with self._offer(update_info) as update:
                    adapters = self._adapters_for(update, update_info)
                    _lora.check_base(self._has_base())
                    adapters.receive(update, update_info.lora_name)
                self._has_written = True
                return
            try:
                consumer = self._take(update_info, VllmRecorder.apply)
            except BaseException:
                if self.consumer is not None and self.consumer.dirty:
                    self._damaged.add(self.model)
                    self._has_written = self.model is self._served
                raise
            self._damaged.discard(self.model)
            self._has_written = self.model is self._served
            if self._has_written:
                self._has_weights, self._has_taken_model, self._is_replaced = True, True, False
            # Its ring is on the GPU, in memory that vLLM's cache or a sleep may want back.
            is_short = (
                self.model_config.enable_sleep_mode
                or self.vllm_config.cache_config.enable_extensible_kv_cache
            )
            if consumer.transport in ("nccl", "rdma") and is_short:
                consumer.release()

    def _offer(self, wanted: UpdateInfo) -> AbstractContextManager[Update]:
        if self.consumer is None:
            raise InvalidError("call init_weight_transfer_engine first, with the endpoint")
        return polled(self.consumer, wanted.version, wanted.timeout)

    def _take(self, wanted: UpdateInfo, how: Callable[..., None]) -> Consumer:
        with self._offer(wanted) as update:
            how(self._recorder(), update, seconds=wanted.seconds)
        return update._consumer

    def _adapters_for(self, update: Update, wanted: UpdateInfo) -> Adapters:
        update.hold(wanted.seconds)
        if self._adapters is None:
            raise MismatchError("to take an adapter, start vLLM with --enable-lora")
        _check_awake()
        return self._adapters

    def _has_base(self) -> bool:
        is_stale = self._has_taken_model and self._is_replaced
        return self._has_weights and self._served not in self._damaged and not is_stale

    def _recorder(self) -> VllmRecorder:
        _check_awake()
        if not self._has_defaults:
            restore_defaults(self._served)
            self._has_defaults = True
        # During a draft model's update, `model` and `model_config` are the draft's.
        if self.model not in self._recorders:
            target = None if self.model is self._served else self._served
            self._recorders[self.model] = VllmRecorder(
                self.model,
                self.model_config,
                self.vllm_config,
                self.device,
                target,
                **self._patterns,
            )
        recorder = self._recorders[self.model]
        recorder.is_from_checkpoint = self._is_from_checkpoint
        recorder._spoilt = self._spoilt.setdefault(self.model, set())
        return recorder

    def finish_weight_update(self) -> None:
        if self.model in self._damaged:
            raise AbortedError(DAMAGED)

    def shutdown(self) -> None:
        if self.consumer is not None:
            self.consumer.close()
            self.consumer = None
