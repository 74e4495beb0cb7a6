"""Where the values of a dry run's tensors would have come from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from weightsync._checks import Sizes
from weightsync._recorder.strides import NotBoxesError, View, boxes

# The library converts between these as PyTorch does.
_CASTABLE = {torch.float32, torch.bfloat16, torch.float16}


class Copy(NamedTuple):
    """A box of a checkpoint's tensor, which has the target's shape."""

    name: str
    start: Sizes
    target: View


class Part(NamedTuple):
    """A view of another tensor, and where its copy starts."""

    start: Sizes
    view: View
    origin: Origin


@dataclass(frozen=True)
class Origin:
    """Of one storage: a checkpoint's tensor, a row-major tensor of `parts`, or a computed one."""

    names: frozenset[str]
    """The checkpoint's tensors that it depends on."""
    reads: frozenset[int] = frozenset()
    """The storages of the model that it depends on."""
    computed: str = ""
    """How, if it is more than copies."""
    shape: Sizes = ()
    dtype: Any = None
    parts: tuple[Part, ...] = ()
    ends: frozenset[str] = frozenset()
    """Those of `names` whose last element it depends on,"""
    extent: int = 0
    """and how many of its bytes a view must reach to do so too, if that is known."""
    has_gap: bool = False
    """Some of its elements were never given a value."""

    def ends_in(self, view: View) -> frozenset[str]:
        return self.ends if view.end >= self.extent else frozenset()

    def __or__(self, earlier: Origin) -> Origin:
        names, reads = self.names | earlier.names, self.reads | earlier.reads
        has_gap = self.has_gap or earlier.has_gap
        return Origin(names, reads, self.computed, ends=self.ends | earlier.ends, has_gap=has_gap)


class NotCopiesError(Exception):
    """Its text says what the loader does instead, as in "applies mul"."""


def _is_exact_step(before: Any, between: Any, after: Any) -> bool:
    """Whether converting at once gives the same as by way of `between`."""
    return between in (before, after) or (between == torch.float32 and before in _CASTABLE)


def copies_of(source: View, origin: Origin, target: View) -> list[Copy]:
    """What `target.copy_(source)` takes from the checkpoint. The two have one shape."""
    if origin.computed:
        raise NotCopiesError(origin.computed)
    if source.dtype != origin.dtype:
        if source.dtype != target.dtype or source.dtype.itemsize != origin.dtype.itemsize:
            raise NotCopiesError(f"reads {origin.dtype} as {source.dtype}")
        target = target._replace(dtype=origin.dtype)
    try:
        found = boxes(origin.shape, source, target) if target.count else []
    except NotBoxesError:
        raise NotCopiesError("reorders it too finely") from None
    if origin.parts:
        return [copy for box in found for copy in _copies_of_parts(origin, *box)]
    if origin.dtype != target.dtype and not {origin.dtype, target.dtype} <= _CASTABLE:
        raise NotCopiesError(f"converts {origin.dtype} to {target.dtype}")
    (name,) = origin.names
    return [Copy(name, *box) for box in found]


def _copies_of_parts(whole: Origin, start: Sizes, target: View) -> list[Copy]:
    copies = []
    for part in whole.parts:
        if not _is_exact_step(part.view.dtype, whole.dtype, target.dtype):
            raise NotCopiesError(f"converts it by way of {whole.dtype}")
        lows = list(map(max, start, part.start))
        ends = map(min, _sum(start, target.shape), _sum(part.start, part.view.shape))
        shape = tuple(max(end - low, 0) for end, low in zip(ends, lows, strict=True))
        taken = part.view.part(_sum(lows, part.start, -1), shape)
        copies += copies_of(taken, part.origin, target.part(_sum(lows, start, -1), shape))
    return copies


def _sum(first: Any, second: Sizes, sign: int = 1) -> list[int]:
    return [a + sign * b for a, b in zip(first, second, strict=True)]
