"""What verl makes in each of its workers. It carries the gathered sync, or hosts a direct one."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
import torch
from verl import checkpoint_engine

from weightsync._consumer.consumer import Consumer
from weightsync._errors import InvalidError, MismatchError, SettingsError
from weightsync._producer.producer import Producer
from weightsync._tensors.values import Tensor
from weightsync.integrations.verl._manager import Manager
from weightsync.integrations.verl._metrics import metrics_of, serve_metrics
from weightsync.integrations.verl._settings import ANY_HOST, BACKEND, VERL_RELEASE, Settings
from weightsync.integrations.verl._trainer import TrainerRank

_log = logging.getLogger("weightsync")

_Arguments = dict[str, list[Any]]


class WeightsyncCheckpointEngine(checkpoint_engine.CheckpointEngine):  # type: ignore[misc]
    """A producer on the trainer's rank 0, and a consumer in each rollout worker.

    `settings` are verl's `engine_kwargs`, and go to both. `bucket_size` is not used, since
    `chunk_size` suits itself to the transport. Connections last from one sync to the next.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, **settings: Any) -> None:
        self.settings = Settings(settings)
        self.is_master = is_master
        self.producer: Producer | None = None
        self.consumer: Consumer | None = None
        self.trainer_rank: TrainerRank | None = None
        self._place: tuple[str, int] | None = None
        self._version = -1
        self._consumers = 1
        if is_master and not issubclass(checkpoint_engine.CheckpointEngineManager, Manager):
            _log.warning(
                "verl has not loaded weightsync's plugin, so colocated replicas ignore this "
                "backend and its settings, and others get gathered tensors through rank 0. The "
                "plugin needs verl %s, and weightsync in VERL_USE_EXTERNAL_PLUGINS if that is set",
                VERL_RELEASE,
            )

    def call_trainer_rank(self, method: str, *arguments: Any) -> Any:
        """verl calls it on the thread that trains, which has the rank's CUDA device and stream."""
        return getattr(self.trainer_rank, method)(*arguments)

    def prepare(self) -> dict[str, Any]:
        if self.is_master and self.producer is None:
            self.producer = Producer(self.settings.endpoint_to_bind(), **self.settings.shared)
            serve_metrics(self.producer, self.settings.metrics_address)
        return {
            "node": ray.get_runtime_context().get_node_id(),
            "endpoint": self.producer.endpoint if self.producer else None,
        }

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[_Arguments, _Arguments]:
        master, workers = metadata[0], metadata[actor_wg_world_size:]
        endpoint = master["endpoint"]
        if endpoint is None:
            raise InvalidError("the trainer's first worker was not made with is_master")
        if not endpoint.startswith("tcp://") and any(w["node"] != master["node"] for w in workers):
            raise SettingsError(
                f"rollout workers on other nodes cannot reach endpoint {endpoint}; "
                f'set engine_kwargs.{BACKEND}.endpoint to "{ANY_HOST}0"'
            )
        return (
            {"consumers": [rollout_world_size] * actor_wg_world_size},
            {"endpoint": [endpoint] * rollout_world_size, "index": list(range(rollout_world_size))},
        )

    def init_process_group(self, consumers: int = 0, endpoint: str = "", index: int = 0) -> None:
        if endpoint and self._place != (endpoint, index):
            if self.consumer is not None:
                self.consumer.close()
            name = f"rollout-{index}"
            self.consumer = Consumer(endpoint, framework="torch", name=name, **self.settings.shared)
            self._place = endpoint, index
        # Their number is known only now, and changes when replicas come and go.
        self._consumers = consumers

    async def send_weights(
        self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        """Gives metrics for verl's logger."""
        if not self.is_master:
            # Each tensor is gathered by all ranks together.
            for pair in weights:
                del pair
            return {}
        if self.producer is None:
            raise InvalidError("call prepare and init_process_group before send_weights")
        self._version = self._version + 1 if global_steps is None else global_steps
        report = self.producer.publish(weights, version=self._version, consumers=self._consumers)
        return metrics_of(report)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Tensor]]:
        """The tensors are the caller's to keep, since verl gathers them into buckets."""
        if self.consumer is None:
            raise InvalidError("call prepare and init_process_group before receive_weights")
        update = self.consumer.poll()
        assert update is not None
        if global_steps not in (None, update.version):
            error = MismatchError(f"it expected version {global_steps}, not {update.version}")
            update.abort(error)
            raise error
        with update:
            for batch in update.batches():
                # What verl has finished with can then be freed.
                batch.reverse()
                while batch:
                    try:
                        yield batch.pop()
                    except GeneratorExit:
                        update.abort("verl's rollout stopped reading before the last tensor")
                        raise

    def finalize(self) -> None:
        """verl gives this memory back to training, and to the engine's KV cache."""
        for handle in (self.producer, self.consumer):
            if handle is not None:
                handle.release()
        if self.consumer is not None:
            torch.cuda.empty_cache()
