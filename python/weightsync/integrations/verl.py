"""verl's checkpoint-engine backend "weightsync", which importing this module registers."""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from weightsync._consumer.consumer import Consumer
from weightsync._errors import InvalidError, MismatchError, SettingsError
from weightsync._producer.producer import Producer
from weightsync._tensors.values import Tensor

# verl finds the engine in its registry.
__all__: list[str] = []

_BACKEND = "weightsync"
_ANY_HOST = "tcp://*:"
_LAYOUT_KEYS = ("consumers", "name", "rank", "replica", "world_size")

_Arguments = dict[str, list[Any]]


def _endpoint_to_bind(endpoint: str | None) -> str:
    if endpoint is None:
        return f"verl-{uuid.uuid4().hex[:12]}"
    if not str(endpoint).startswith(_ANY_HOST):
        return endpoint
    # Ray chooses the trainer's node, so a user cannot know its address.
    host = ray.util.get_node_ip_address()
    return endpoint.replace("*", f"[{host}]" if ":" in host else host, 1)


class WeightsyncCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """A producer on the trainer's rank 0, and a consumer in each rollout worker.

    `settings` are verl's `engine_kwargs`, and go to both. `bucket_size` is not used, since
    `chunk_size` suits itself to the transport. Connections last from one sync to the next.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, **settings: Any) -> None:
        for key in _LAYOUT_KEYS:
            if key in settings:
                raise SettingsError(f"{key} comes from verl's worker groups; leave it out")
        self.is_master = is_master
        self.producer: Producer | None = None
        self.consumer: Consumer | None = None
        self._endpoint = settings.pop("endpoint", None)
        self._settings = settings
        self._place: tuple[str, int] | None = None
        self._version = -1
        self._consumers = 1

    def prepare(self) -> dict[str, Any]:
        if self.is_master and self.producer is None:
            self.producer = Producer(_endpoint_to_bind(self._endpoint), **self._settings)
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
                f'set engine_kwargs.{_BACKEND}.endpoint to "{_ANY_HOST}0"'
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
            self.consumer = Consumer(endpoint, framework="torch", name=name, **self._settings)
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
        fields = ("bytes", "wire_bytes", "seconds", "waiting_seconds")
        return {f"{_BACKEND}/{field}": getattr(report, field) for field in fields}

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


CheckpointEngineRegistry.register(_BACKEND)(WeightsyncCheckpointEngine)
