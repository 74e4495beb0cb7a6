"""Arithmetic on strided views: which boxes of a tensor one reads, and which bytes it occupies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy

from weightsync._checks import Sizes

# More would cost the copy kernel more than the loader does.
_MOST_BOXES = 1024


class View(NamedTuple):
    """Elements of a storage. The offset and the strides count elements."""

    storage: int
    dtype: Any
    offset: int
    shape: Sizes
    strides: Sizes

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.shape)

    @property
    def start(self) -> int:
        """In bytes."""
        return int(self.offset * self.dtype.itemsize)

    @property
    def end(self) -> int:
        """In bytes, just past the last element."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * int(self.dtype.itemsize) if self.count else self.start

    def part(self, start: Iterable[int], shape: Sizes) -> View:
        skipped = sum(at * stride for at, stride in zip(start, self.strides, strict=True))
        return self._replace(offset=self.offset + skipped, shape=shape)


def storage_of(tensor: Any) -> int:
    """Identifies it for as long as it lives, even if it has no address."""
    return int(tensor.untyped_storage()._cdata)


def view_of(tensor: Any) -> View:
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return View(storage_of(tensor), tensor.dtype, *place)


class NotBoxesError(Exception):
    """A view is not a few boxes of its tensor."""


class _Axis(NamedTuple):
    """Of a copy: the source's stride, the target's, and the size."""

    source: int
    target: int
    size: int


def _merged(axes: Iterable[_Axis]) -> list[_Axis]:
    """Innermost first."""
    result: list[_Axis] = []
    for axis in sorted(each for each in axes if each.size != 1):
        inner = result[-1] if result else None
        if inner and axis[:2] == (inner.source * inner.size, inner.target * inner.size):
            result[-1] = inner._replace(size=inner.size * axis.size)
        else:
            result.append(axis)
    return result


def _cut(whole: Sizes, offset: int, axes: list[_Axis], into: View) -> Iterator[tuple[Sizes, View]]:
    steps = [prod(whole[dim + 1 :]) for dim in range(len(whole))]
    start = tuple(offset // step % size for step, size in zip(steps, whole, strict=True))
    free = {step: dim for dim, step in enumerate(steps) if whole[dim] > 1}
    shape, strides = [1] * len(whole), [1] * len(whole)
    for index, axis in enumerate(axes):
        source, target, size = axis
        while (dim := free.pop(source, None)) is not None:
            shape[dim], strides[dim] = min(size, whole[dim]), target
            if start[dim] + shape[dim] > whole[dim] or size % shape[dim]:
                raise NotBoxesError
            source, target, size = source * shape[dim], target * shape[dim], size // shape[dim]
            if size == 1:
                break
        if size > 1:
            # What is left of this axis skips or repeats elements, so each of its steps is a box.
            others = [*axes[:index], axis._replace(size=axis.size // size), *axes[index + 1 :]]
            for step in range(size):
                moved = into._replace(offset=into.offset + step * target)
                yield from _cut(whole, offset + step * source, _merged(others), moved)
            return
    yield start, into._replace(shape=tuple(shape), strides=tuple(strides))


def boxes(whole: Sizes, source: View, target: View) -> list[tuple[Sizes, View]]:
    """Cuts a copy between views of one shape, where `source` lies in a row-major tensor.

    Gives where each box starts in that tensor, and its part of `target`, in the box's shape.
    """
    axes = _merged(map(_Axis, source.strides, target.strides, source.shape))
    found = []
    for box in _cut(whole, source.offset, axes, target):
        found.append(box)
        if len(found) > _MOST_BOXES:
            raise NotBoxesError
    return found


class Ranges:
    """The bytes that some views of one storage occupy."""

    def __init__(self, views: list[View]) -> None:
        runs = [_runs(view) for view in views] or [(numpy.empty(0, numpy.int64), 0)]
        counts = [len(starts) for starts, _ in runs]
        starts = numpy.concatenate([starts for starts, _ in runs])
        ends = starts + numpy.repeat([length for _, length in runs], counts)
        order = numpy.argsort(starts, kind="stable")
        self._owners = numpy.repeat(numpy.arange(len(runs)), counts)[order]
        self._starts, self._ends = starts[order], ends[order]
        self._reach = numpy.maximum.accumulate(self._ends)

    def overlapping(self) -> set[int]:
        """The indices of the views that share a byte with another."""
        shares = numpy.zeros(len(self._starts), bool)
        shares[1:] |= self._starts[1:] < self._reach[:-1]
        shares[:-1] |= self._starts[1:] < self._ends[:-1]
        return set(self._owners[shares].tolist())

    def bytes_in(self, view: View) -> int:
        """How many of the view's bytes are among these."""
        if not len(self._starts):
            return 0
        begins = numpy.maximum(self._starts, numpy.append(0, self._reach[:-1]))
        below = numpy.cumsum(self._reach - begins)

        def count_below(points: Any) -> int:
            last = numpy.searchsorted(begins, points, "right") - 1
            counts = below[last] - numpy.maximum(self._reach[last] - points, 0)
            return int(counts[last >= 0].sum())

        starts, length = _runs(view)
        return count_below(starts + length) - count_below(starts)


def _runs(view: View) -> tuple[Any, int]:
    """Where each unbroken run of bytes starts, and their common length."""
    size = view.dtype.itemsize
    starts, length = numpy.array([view.start] if view.count else [], numpy.int64), size
    for stride, count in sorted(zip(view.strides, view.shape, strict=True)):
        if stride * size == length:
            length *= count
        elif count > 1 and stride:
            starts = (numpy.arange(count)[:, None] * (stride * size) + starts).ravel()
    return starts, length
