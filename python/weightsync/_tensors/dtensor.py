"""Works out which elements of a DTensor this rank holds, with no collective call."""

from __future__ import annotations

import itertools
import sys
from functools import lru_cache
from typing import Any, NamedTuple

from weightsync._checks import Sizes
from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.values import Tensor


class _Absent:
    """Nothing is a DTensor until PyTorch has defined them."""


def loaded_type() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", _Absent)


class _Cut(NamedTuple):
    """What one dimension of the mesh does to one dimension of the tensor."""

    ranks: int
    rank: int
    split_factor: int
    """Above 1 for a _StridedShard, which cuts each of this many chunks."""


def _chunk(whole: range, count: int, index: int) -> range:
    """As `torch.chunk` cuts: the last ones are short, or empty."""
    size = -(-len(whole) // count)
    return whole[index * size : (index + 1) * size]


def _in_order(cuts: tuple[_Cut, ...]) -> list[_Cut] | None:
    """FSDP2 cuts what tensor parallelism has cut, though its mesh dimension comes first, and says
    so with a split factor: the number of shards that were there before. None if no order fits."""
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        before = list(itertools.accumulate([1] + [c.ranks for c in ordered], int.__mul__))
        if cut.split_factor not in before:
            return None
        ordered.insert(before.index(cut.split_factor), cut)
    return ordered


@lru_cache(maxsize=4096)
def _runs(size: int, cuts: tuple[_Cut, ...]) -> tuple[range, ...] | None:
    """The indices that the local tensor has along one dimension. None if that is ambiguous."""
    held = range(size)
    ordered = _in_order(cuts)
    if ordered is not None:
        for cut in ordered:
            held = _chunk(held, cut.ranks, cut.rank)
        return (held,)
    if len(cuts) > 1:
        return None
    ((ranks, rank, factor),) = cuts
    return tuple(_chunk(_chunk(held, factor, i), ranks, rank) for i in range(factor))


def _refusal(name: str, spec: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"tensor {name!r} is a DTensor with the placements {list(spec.placements)}, and {reason}; "
        "redistribute it to Shard or Replicate first"
    )


def _cuts(name: str, spec: Any, coordinate: Sizes) -> list[list[_Cut]]:
    cuts: list[list[_Cut]] = [[] for _ in spec.shape]
    for placement, ranks, rank in zip(spec.placements, spec.mesh.shape, coordinate, strict=True):
        # By its exact name: a subclass may place elements in any way.
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim].append(_Cut(ranks, rank, factor))
        elif kind != "Replicate":
            raise _refusal(name, spec, f"{placement!r} is not a region of the whole tensor")
    if all(cut.split_factor == 1 for along in cuts for cut in along):
        for entry in getattr(spec, "shard_order", None) or ():
            if list(entry.mesh_dims) != sorted(entry.mesh_dims):
                raise _refusal(name, spec, "it has a shard order of its own")
    return cuts


def local_shards(name: str, local: Tensor, spec: Any) -> list[tuple[Tensor, tuple[Sizes, Sizes]]]:
    """Views of the local tensor, each with the whole shape and its offset."""
    whole = tuple(spec.shape)
    nothing = (0,) * len(whole)
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:  # a rank outside the mesh
        return [(local.new_empty(nothing), (whole, nothing))] if whole else []
    runs = []
    for size, cuts in zip(whole, _cuts(name, spec, coordinate), strict=True):
        along = _runs(size, tuple(cuts))
        if along is None:
            raise _refusal(name, spec, "they do not tell in which order the mesh cuts it")
        runs.append(along)
    expected = tuple(sum(map(len, along)) for along in runs)
    if 0 in expected and local.numel() == 0:
        # An empty local tensor need not have the right number of dimensions.
        return [(local.new_empty(nothing), (whole, nothing))]
    if tuple(local.shape) != expected:
        raise InvalidError(
            f"tensor {name!r} is a DTensor of {list(whole)} with the placements "
            f"{list(spec.placements)}, which give this rank {list(expected)}, but its local tensor "
            f"is {list(local.shape)}; give it as a weightsync.Shard with its true offset"
        )
    shards: list[tuple[Tensor, Sizes]] = [(local, ())]
    for dim, along in enumerate(runs):
        lengths = list(map(len, along))
        shards = [
            (view, (*offset, run.start))
            for tensor, offset in shards
            for view, run in zip(_split(tensor, lengths, dim), along, strict=True)
            if run
        ]
    return [(tensor, (whole, offset)) for tensor, offset in shards]


def _split(tensor: Tensor, lengths: list[int], dim: int) -> Any:
    return (tensor,) if len(lengths) == 1 else tensor.detach().split(lengths, dim)


def is_whole(local: Tensor, spec: Any) -> bool:
    return bool(local.shape == spec.shape)
