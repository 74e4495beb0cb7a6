"""TRL: one call makes any of its online trainers sync its vLLM through weightsync.

Import this before making the trainer, whose constructor starts vLLM or connects to it.
"""

from __future__ import annotations

from typing import Any

from weightsync.integrations.trl import _constructors
from weightsync.integrations.trl._trainers import take_over
from weightsync.integrations.trl._transfer import WeightTransfer

__all__ = ["WeightTransfer", "attach"]

WeightTransfer.__module__ = __name__
_constructors.prepare()


def attach(trainer: Any, endpoint: str | None = None, **options: Any) -> WeightTransfer | None:
    """Makes `trainer` sync through weightsync. Call it on every rank, before `train`.

    The arguments are `WeightTransfer`'s. It gives None on ranks other than the main one, and when
    an asynchronous trainer syncs only a LoRA adapter, which goes by a file.
    """
    return take_over(trainer, {"endpoint": endpoint, **options})
