"""Tells PyTorch that a target has been written, and notices when something else writes to it."""

from __future__ import annotations

import sys
from typing import Any

from weightsync import _native
from weightsync._tensors.weights import TensorTable


def counts_of(views: TensorTable) -> list[int]:
    """PyTorch's counts of changes. It is -1 for a tensor that has none."""
    return _native.change_counts([*views.rows.tensors, *_native.torch_tensors(views.wrappers)])


def count_write(values: list[Any]) -> None:
    """Autograd then refuses a backward pass over values that are gone, as after `copy_`."""
    tensors = _native.torch_tensors(values)
    if not tensors:
        return
    increment = sys.modules["torch"].autograd.graph.increment_version
    try:
        increment(tensors)
    except (TypeError, RuntimeError):
        # Older releases take one tensor, and none that was made in inference mode.
        for tensor in tensors:
            if not tensor.is_inference():
                increment(tensor)


def forget_casts() -> None:
    """Autocast keeps its casts of weights until its block ends, whatever their counts say."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()
