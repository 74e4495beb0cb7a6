"""Notices whether the trainer changes its weights while they are being published.

PyTorch counts most changes in place. Fused optimisers and writes through `.data` go uncounted, and
an iterator may reuse its tensors, so the steps of optimisers are noted as well.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from weightsync import _native
from weightsync._tensors.shards import address_of
from weightsync._tensors.weights import TensorTable

_last_steps: dict[int, tuple[weakref.ref[Any], int]] = {}
"""By its id, each optimiser and when it last began or ended a step."""
_being_published: dict[int, TensorTable] = {}


def has_other_threads() -> bool:
    """If not, nothing can touch a tensor during a call, and checking for that would only cost."""
    return threading.active_count() > 1


@cache
def _hook_optimisers(torch: Any) -> None:
    """For good, since removing a hook would break the loop of a thread that is running it."""

    def note_step(optimiser: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            _last_steps[id(optimiser)] = weakref.ref(optimiser), time.monotonic_ns()

    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(note_step)
    hooks.register_optimizer_step_post_hook(note_step)


class StepCheck:
    """Knows of the optimisers' steps since it was made."""

    def __init__(self) -> None:
        if torch := sys.modules.get("torch"):
            _hook_optimisers(torch)
        self._since = time.monotonic_ns()

    def check(self, names_by_address: Callable[[], Mapping[int, str]]) -> None:
        """Raises if a step has changed one of those tensors."""
        stepped = [ref() for ref, when in _last_steps.copy().values() if when >= self._since]
        groups = [group for each in stepped if each is not None for group in each.param_groups]
        names = names_by_address() if groups else {}
        for group in groups:
            for address in filter(None, map(address_of, group["params"])):
                if address in names:
                    _native.refuse_change(names[address])


@contextmanager
def checking_changes(views: TensorTable) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if a tensor has been changed since the block began."""
    names, tensors, _ = views.rows
    steps = StepCheck()
    counts = views.probe.count_changes(tensors, None)
    # A DTensor has a count of its own, and a step does not raise that of its local tensor.
    wrappers = _native.torch_tensors(views.wrappers)
    wrapper_counts = _native.change_counts(wrappers)

    def names_by_address() -> dict[int, str]:
        return dict(zip(map(address_of, tensors), names, strict=True))

    def check() -> None:
        views.probe.count_changes(tensors, counts)
        steps.check(names_by_address)
        now = _native.change_counts(wrappers)
        if now != wrapper_counts:
            changed = next(
                w for w, a, b in zip(wrappers, wrapper_counts, now, strict=True) if a != b
            )
            _native.refuse_change(names_by_address().get(address_of(changed), "a DTensor"))

    try:
        _being_published[id(check)] = views
        yield check
    finally:
        _being_published.pop(id(check), None)


def without_published(views: TensorTable) -> list[Any]:
    """A target's tensors, less those that this process is publishing into themselves."""
    names, tensors, _ = views.rows
    for source in _being_published.copy().values():
        own = set(zip(source.rows.names, map(address_of, source.rows.tensors), strict=True))
        rows = [
            row
            for row in zip(names, tensors, strict=True)
            if (row[0], address_of(row[1])) not in own
        ]
        names, tensors = [name for name, _ in rows], [tensor for _, tensor in rows]
    return tensors
