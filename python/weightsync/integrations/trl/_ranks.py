"""Which of a trainer's ranks publish together, and how they all learn of a failure."""

from __future__ import annotations

import socket
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from weightsync._errors import PeerError, SettingsError, reason_for_peer
from weightsync._handle import settings_in_effect

Result = TypeVar("Result")

_NOT_SETTINGS = ("engines", "deadlines", "required", "engine_settings", "config", "ignore", "spare")


def together(work: Callable[[], Result]) -> list[Result]:
    """Every rank calls it, and gets each rank's result. If one fails, all raise.

    The others would otherwise wait for that one in the trainer's next collective.
    """
    from accelerate.utils import gather_object

    try:
        result = work()
    except Exception as error:
        gather_object([(None, reason_for_peer(error).decode() or type(error).__name__)])
        raise
    outcomes = gather_object([(result, "")])
    for rank, (_, reason) in enumerate(outcomes):
        if reason:
            raise PeerError(f"rank {rank} of the trainer could not sync: {reason}")
    return [result for result, _ in outcomes]


def _is_sharded(trainer: Any) -> bool:
    """The trainer shards its model only when training begins, unless it was loaded in shards."""
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    if trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3):
        return True
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    return any(isinstance(each, dtensor) for each in trainer.model.parameters())


def place_of(trainer: Any, llm: Any, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """This rank's settings for its producer, or None if it sends nothing. Every rank calls it.

    As few ranks as hold the whole model publish together, so that bytes stay near: the main one for
    a server, and its own for a colocated `llm`.
    """
    for key in ("rank", "world_size"):
        if key in options:
            raise SettingsError(f"{key} comes from the trainer; leave it out")
    rank, ranks = trainer.accelerator.process_index, trainer.accelerator.num_processes
    # A mistake in a setting then shows here, on every rank, and not in the first step.
    given = {key: value for key, value in options.items() if key not in _NOT_SETTINGS}
    endpoint = settings_in_effect("producer", options.get("config"), given)["endpoint"]
    is_named = options["endpoint"] is not None or endpoint != "default"
    if _is_sharded(trainer) or (llm is not None and is_named):
        size = ranks
    else:
        size = 1 if llm is None else llm.llm_engine.vllm_config.parallel_config.world_size
    hosts, jobs = zip(*together(lambda: (socket.gethostname(), uuid.uuid4().hex)), strict=True)
    if "://" not in endpoint and any(hosts[i] != hosts[i - i % size] for i in range(ranks)):
        raise SettingsError(
            "ranks on several hosts must publish together; give attach an endpoint like "
            "tcp://ADDRESS:PORT with the main rank's address, and every host the same key"
        )
    place: dict[str, Any] = {"rank": rank % size, "world_size": size}
    if llm is None:
        return place if rank < size else None
    return place if is_named else place | {"endpoint": f"trl-{jobs[rank - rank % size][:16]}"}
