"""Gives every rank the whole of a LoRA's small matrices. The weights themselves never move."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from weightsync._checks import Sizes
from weightsync._tensors.values import Tensor
from weightsync.sources._entries import Entry, Memory, boxes_of
from weightsync.sources._flat import FlatRange

# One collective call takes this much, since a call for each matrix would cost more than the merge.
_BATCH_BYTES = 64 << 20


class _Factor(NamedTuple):
    name: str
    tensor: Tensor
    region: Any
    whole: Sizes


def _sharing(factor: _Factor) -> tuple[tuple[Any, ...], Any]:
    """The process groups that share it out, and the device on which they communicate."""
    region = factor.region
    if isinstance(region, FlatRange):
        return (() if region.group is None else (region.group,)), region.device
    mesh = region.mesh
    dims = [dim for dim, each in enumerate(region.placements) if not each.is_replicate()]
    is_member = mesh.get_coordinate() is not None
    return tuple(mesh.get_group(dim) for dim in dims if is_member), mesh.device_type


def _gather(factors: list[_Factor], groups: tuple[Any, ...], device: Any) -> list[Tensor]:
    """A sum of each rank's part and zeros is exact, however the parts are cut."""
    torch = sys.modules["torch"]
    sizes = [prod(factor.whole) for factor in factors]
    flat = torch.zeros(sum(sizes), dtype=factors[0].tensor.dtype, device=device)
    wholes = [part.view(each.whole) for part, each in zip(flat.split(sizes), factors, strict=True)]
    for whole, (name, tensor, region, _) in zip(wholes, factors, strict=True):
        for view, start in boxes_of(name, tensor, region, alone=False):
            whole[tuple(map(slice, start, map(sum, zip(start, view.shape, strict=True))))] = view
    for group in groups:
        torch.distributed.all_reduce(flat, group=group)
    return wholes


def _whole_batch(batch: list[_Factor]) -> list[Tensor]:
    wholes = [factor.tensor.detach() for factor in batch]
    kinds: dict[Any, list[int]] = {}
    for number, factor in enumerate(batch):
        if factor.region is not None:
            kinds.setdefault((*_sharing(factor), factor.tensor.dtype), []).append(number)
    for (groups, device, _), numbers in kinds.items():
        gathered = _gather([batch[number] for number in numbers], groups, device)
        for number, whole in zip(numbers, gathered, strict=True):
            wholes[number] = whole
    return wholes


def whole_factors(entries: list[Entry], values: list[Any]) -> Iterator[Tensor]:
    """In order. Ranks that share a tensor out must all run this to its end."""
    batch: list[_Factor] = []
    size = 0
    rows = Memory(entries, values).rows(values)
    for entry, name, tensor, region in zip(entries, *rows, strict=True):
        batch.append(_Factor(name, tensor, region, entry.shape(values)))
        size += prod(batch[-1].whole) * tensor.itemsize
        if size >= _BATCH_BYTES:
            yield from _whole_batch(batch)
            batch, size = [], 0
    yield from _whole_batch(batch)
