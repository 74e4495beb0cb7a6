"""PyTorch counts each tensor's changes in place. This reads those counts, and adds to them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from weightsync import _native
from weightsync._weights import Snapshot


def has_other_threads() -> bool:
    """If not, nothing can touch a tensor during a call, and checking for that would only cost."""
    return threading.active_count() > 1


def check_unchanged(views: Snapshot) -> Callable[[], object]:
    """Gives a function that raises if a tensor has been changed since this call."""
    count = partial(views.probe.count_changes, views.rows.tensors)
    return partial(count, count(None))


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
