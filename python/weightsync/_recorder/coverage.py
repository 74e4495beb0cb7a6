"""Finds the weights of a model that a trace of its loader leaves unwritten."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from weightsync._recorder.model_state import Weight
from weightsync._recorder.strides import Ranges, View, view_of
from weightsync._recorder.tracer import Trace


class Need(NamedTuple):
    """How much of a weight a checkpoint fills."""

    elements: int | None = None
    """If not all of them. With 0 the weight may be left out, but not half of it."""
    matrices: int = 0
    """For experts with padding of unknown size: how many matrices each has, one after another,"""
    dim: int = 1
    """and along which dimension."""


class Gap(NamedTuple):
    weight: Weight
    writers: set[str]
    """The tensors that do go into it."""
    rows: list[int]
    """Along its first dimension, the first of those that are whole and the first that is not."""


def _written(trace: Trace) -> dict[int, Ranges]:
    """What comes from the checkpoint, and the padding and derived values beside it."""
    loaded: dict[int, list[View]] = defaultdict(list)
    beside: dict[int, list[View]] = defaultdict(list)
    for copy in trace.copies:
        loaded[copy.target.storage].append(copy.target)
    for view, origin in trace.computed:
        if origin.has_gap:
            continue
        if origin.names or (origin.reads and view.storage not in origin.reads):
            (loaded if origin.names else beside)[view.storage].append(view)
        elif not origin.reads and view.storage in trace.writers:
            beside[view.storage].append(view)
    for view, _ in trace.fills:
        if view.storage in trace.writers:
            beside[view.storage].append(view)
    for storage, views in beside.items():
        # A loader that clears a whole parameter first says nothing about what is padding.
        ranges = Ranges(loaded[storage])
        loaded[storage] += [view for view in views if not ranges.bytes_in(view)]
    return {storage: Ranges(views) for storage, views in loaded.items()}


def _is_whole(written: Ranges, view: View) -> bool:
    return bool(written.bytes_in(view) == view.count * view.dtype.itemsize)


def _is_enough(written: Ranges, view: View, need: Need) -> bool:
    if need.matrices and len(view.shape) > need.dim and written.bytes_in(view):
        step = view.shape[need.dim] // need.matrices * view.strides[need.dim]
        corners = (view.shape[0], need.matrices), (view.strides[0], step)
        return _is_whole(written, View(*view[:3], *corners))
    if need.elements is None or (need.elements == 0 and written.bytes_in(view)):
        return _is_whole(written, view)
    return bool(written.bytes_in(view) >= need.elements * view.dtype.itemsize)


def _telling_rows(written: Ranges, view: View) -> list[int]:
    if len(view.shape) != 3:
        return []
    rows = [view.part((row, 0, 0), (1, *view.shape[1:])) for row in range(view.shape[0])]
    is_filled = [written.bytes_in(row) > 0 for row in rows]
    return [is_filled.index(kind) for kind in (True, False)] if len(set(is_filled)) > 1 else []


def find_gaps(trace: Trace, weights: list[Weight], need: Callable[[Weight], Need]) -> Iterator[Gap]:
    written = _written(trace)
    nothing = Ranges([])
    seen = set()
    for weight in weights:
        view = view_of(weight.tensor)
        if view in seen or not view.count:
            continue
        seen.add(view)
        ranges = written.get(view.storage, nothing)
        if not _is_whole(ranges, view) and not _is_enough(ranges, view, need(weight)):
            yield Gap(weight, trace.writers.get(view.storage, set()), _telling_rows(ranges, view))
