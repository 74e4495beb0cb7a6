"""The controller's side: chooses how a job syncs, and orders the steps of a direct sync."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Any

from verl.checkpoint_engine.base import CheckpointEngineManager
from verl.utils.ray_utils import auto_await
from verl.workers.rollout.replica import RolloutMode

from weightsync.integrations.verl._metrics import PAUSE, log_with_next_step
from weightsync.integrations.verl._server_link import Server
from weightsync.integrations.verl._settings import BACKEND, Settings
from weightsync.integrations.verl._trainer import attach

_log = logging.getLogger("weightsync")


class Manager(CheckpointEngineManager):  # type: ignore[misc]
    """verl's manager, which takes over the sync in a job whose backend is weightsync."""

    _is_direct: bool | None = None
    """Chosen at the first sync, since some trainers make a manager before its replicas."""
    _has_mentioned_backend = False

    @auto_await  # type: ignore[untyped-decorator]
    async def update_weights(self, global_steps: int | None = None) -> Any:
        if not (self.replicas and self._is_selected()):
            return await super().update_weights(global_steps)
        if self._is_direct is None:
            self._is_direct = await self._start()
        if not self._is_direct:
            metrics = await self._update_by_verl(global_steps)
        elif self._is_colocated():
            metrics = await self._update_colocated(global_steps)
        else:
            metrics = await self._send(global_steps, is_colocated=False)
        log_with_next_step(metrics)
        return metrics

    def _is_selected(self) -> bool:
        # For colocated replicas verl changes the manager's copy of the setting to "naive".
        backend = self.backend
        if backend == "naive":
            backend = self.replicas[0].config.checkpoint_engine.backend
        is_mentioned = BACKEND in self.config.engine_kwargs or str(
            self.config.custom_backend_module
        ).startswith(BACKEND)
        if backend != BACKEND and is_mentioned and not self._has_mentioned_backend:
            self._has_mentioned_backend = True
            _log.warning(
                "checkpoint_engine.backend is %s, so weightsync and its settings are ignored; set "
                "it to weightsync",
                backend,
            )
        return bool(backend == BACKEND)

    def _is_colocated(self) -> bool:
        return all(replica.rollout_mode == RolloutMode.HYBRID for replica in self.replicas)

    async def _start(self) -> bool:
        """Says which settings will be ignored, and gives whether syncs will be direct."""
        settings = Settings(self.config.engine_kwargs.get(BACKEND, {}))
        reason = await self._why_not_direct(settings)
        if reason and self._is_colocated():
            _log.warning(
                "verl updates its colocated replicas by itself, and ignores weightsync and its "
                "settings for them, since %s",
                reason,
            )
            # The trainer of use_v1=False leaves this to the user.
            self.backend = "naive"
            return False
        if reason:
            _log.warning("weightsync sends gathered tensors through rank 0, since %s", reason)
        else:
            endpoint, *_ = await self._call("open", None)
            await self._call("open", endpoint)
        if unused := settings.unused(is_direct=not reason):
            _log.warning("this job ignores %s in engine_kwargs.weightsync", ", ".join(unused))
        return not reason

    async def _why_not_direct(self, settings: Settings) -> str:
        for replica in self.replicas:
            if not hasattr(replica, "why_not_direct"):
                return "the rollout is not vLLM, or has separate servers for prefill and decode"
            if reason := replica.why_not_direct():
                return str(reason)
        if settings.is_atomic:
            return "apply is atomic"
        await asyncio.gather(*(each.__ray_call__.remote(attach) for each in self.actor_wg.workers))
        return next(filter(None, await self._call("why_not_direct")), "")

    async def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of each `TrainerRank`. Rank 0's error comes first, as it says the most."""
        row = "call_trainer_rank", method, *arguments
        columns = ([value] * self.actor_wg.world_size for value in row)
        return [await each for each in self.actor_wg.execute_checkpoint_engine(*columns)]

    async def _update_by_verl(self, global_steps: int | None) -> dict[str, float]:
        started = time.perf_counter()
        metrics: dict[str, float] = await super().update_weights(global_steps)
        return metrics and metrics | {PAUSE: time.perf_counter() - started}

    async def _update_colocated(self, global_steps: int | None) -> dict[str, float]:
        """The replicas are asleep, and their caches need the memory that the trainer frees."""
        started = time.perf_counter()
        metrics = await self._send(global_steps, is_colocated=True)
        await self._wake("kv_cache")
        return metrics | {PAUSE: time.perf_counter() - started}

    async def _wake(self, tag: str) -> None:
        asleep = (replica for replica in self.replicas if replica.config.free_cache_engine)
        await asyncio.gather(*(each.server_handle.wake_up.remote(tags=[tag]) for each in asleep))

    async def _send(self, global_steps: int | None, is_colocated: bool) -> dict[str, float]:
        """Replicas with GPUs of their own stay awake, and the driver pauses them."""
        servers = [
            Server(replica.replica_rank, replica.server_address, replica.server_handle)
            for replica in self.replicas
        ]
        try:
            await self._call("load", is_colocated)
            if is_colocated:
                await self._wake("weights")
            of_ranks = await self._call("send", servers, global_steps, is_colocated)
            return dict(of_ranks[0])
        finally:
            await self._call("unload", is_colocated)
