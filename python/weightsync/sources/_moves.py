"""Describes a tensor as boxes that are copies of other tensors' elements. No memory is involved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import add, sub
from typing import NamedTuple

from weightsync._checks import Sizes
from weightsync._recorder.strides import NotBoxesError, View, boxes

# Beyond this, planning and the copy kernel would take longer than converting the tensor.
_MOST_BOXES = 1 << 16


class Move(NamedTuple):
    """The box at `start` has the elements of `source`, and its shape."""

    start: Sizes
    source: View


def row_major(shape: Sizes, storage: int = 0) -> View:
    return View(storage, None, 0, shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))))


@lru_cache(maxsize=1 << 14)
def _boxes(whole: Sizes, source: View, target: View) -> list[tuple[Sizes, View]]:
    """As `boxes`, but it also takes a copy that needs many. Every layer asks the same questions."""
    try:
        return boxes(whole, source, target)
    except NotBoxesError:
        dim, size = next((dim, size) for dim, size in enumerate(source.shape) if size > 1)
    found = []
    for low, high in ((0, size // 2), (size // 2, size)):
        start = tuple(low * (each == dim) for each in range(len(source.shape)))
        shape = (*source.shape[:dim], high - low, *source.shape[dim + 1 :])
        found += _boxes(whole, source.part(start, shape), target.part(start, shape))
        if len(found) > _MOST_BOXES:
            raise NotBoxesError
    return found


def _anonymous(view: View) -> View:
    return View(0, None, *view[2:])


def copied(
    whole: Sizes, moves: Sequence[Move], source: View, target_whole: Sizes, target: View
) -> Iterator[Move]:
    """What a copy from `source` to `target` puts into a row-major tensor of `target_whole`.

    `source` lies in a row-major tensor of `whole`, which `moves` fill, wholly or in part.
    """
    if not source.count:
        return
    for start, into in _boxes(whole, _anonymous(source), _anonymous(target)):
        end = tuple(map(add, start, into.shape))
        for at, origin in moves:
            low = tuple(map(max, start, at))
            shape = tuple(map(sub, map(min, end, map(add, at, origin.shape)), low))
            if min(shape, default=1) <= 0:
                continue
            to = into.part(map(sub, low, start), shape)
            taken = _anonymous(origin.part(map(sub, low, at), shape))
            for place, view in _boxes(target_whole, to, taken):
                yield Move(place, view._replace(storage=origin.storage))
