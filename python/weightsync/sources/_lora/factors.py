"""Gives every rank the whole of a LoRA's small matrices. The weights themselves never move."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator
from math import prod
from operator import add
from typing import Any, NamedTuple

from weightsync._checks import Sizes
from weightsync._errors import InvalidError
from weightsync._tensors.values import Tensor
from weightsync.sources._entries import Box, Entry, Memory
from weightsync.sources._flat import FlatRange

# One collective call takes this much, since a call for each matrix would cost more than the merge.
_BATCH_BYTES = 64 << 20


class _Factor(NamedTuple):
    boxes: list[Box]
    region: Any
    whole: Sizes


class _Sharing(NamedTuple):
    """The process groups that share a tensor out, and the device on which they communicate."""

    groups: tuple[Any, ...]
    device: Any


def _sharing_of(region: Any, known: dict[Any, _Sharing]) -> _Sharing:
    if region is None:
        return _Sharing((), None)
    if isinstance(region, FlatRange):
        return _Sharing(() if region.group is None else (region.group,), region.device)
    mesh = region.mesh
    key = id(mesh), tuple(each.is_replicate() for each in region.placements)
    if key not in known:
        dims = [dim for dim, is_copy in enumerate(key[1]) if not is_copy and mesh.size(dim) > 1]
        groups = () if mesh.get_coordinate() is None else tuple(map(mesh.get_group, dims))
        known[key] = _Sharing(groups, mesh.device_type)
    return known[key]


def _sharings(regions: list[Any]) -> list[_Sharing]:
    known: dict[Any, _Sharing] = {}
    distinct = dict.fromkeys(_sharing_of(region, known) for region in regions)
    return [each for each in distinct if each.groups]


def check_all_take_part(regions: list[Any], world_size: int) -> None:
    """A producer of fewer ranks than share these regions' tensors would wait for the others."""
    counts = (prod(group.size() for group in each.groups) for each in _sharings(regions))
    if (ranks := max(counts, default=1)) > world_size:
        raise InvalidError(
            f"{ranks} ranks must merge the LoRA, since each holds only a part of its layers, but "
            f"the producer has world_size {world_size}; open a Producer or a Driver on every rank, "
            "with rank=dist.get_rank() and world_size=dist.get_world_size(), and publish on all"
        )


def check_all_agree(regions: list[Any], state: str) -> None:
    """A collective call. Ranks that merge different adapters would not make the same later ones."""
    torch, digest = sys.modules["torch"], zlib.crc32(state.encode())
    extremes = [digest, -digest]
    for groups, device in _sharings(regions):
        shared = torch.tensor(extremes, device=device)
        for group in groups:
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, group)
        extremes = shared.tolist()
    if extremes != [digest, -digest]:
        raise InvalidError(
            "the ranks differ in their active adapters or in those adapters' scalings; call "
            "disable_adapter(), set_adapter() and merge_adapter() on all ranks or on none"
        )


def sum_over_ranks(tensor: Tensor, region: Any) -> Tensor:
    """Over those that share out the tensor of which this rank holds `region`."""
    groups, device = _sharing_of(region, {})
    total = tensor.to(device) if groups else tensor
    for group in groups:
        sys.modules["torch"].distributed.all_reduce(total, group=group)
    return total.to(tensor.device)


def _gather(factors: list[_Factor], sharing: _Sharing, dtype: Any) -> list[Tensor]:
    """A sum of each rank's part and zeros is exact, however the parts are cut."""
    torch = sys.modules["torch"]
    sizes = [prod(factor.whole) for factor in factors]
    flat = torch.zeros(sum(sizes), dtype=dtype, device=sharing.device)
    wholes = [part.view(each.whole) for part, each in zip(flat.split(sizes), factors, strict=True)]
    for whole, factor in zip(wholes, factors, strict=True):
        for view, start in factor.boxes:
            whole[tuple(map(slice, start, map(add, start, view.shape)))] = view
    for group in sharing.groups:
        torch.distributed.all_reduce(flat, group=group)
    return wholes


def _whole_batch(batch: list[_Factor]) -> list[Tensor]:
    wholes = [factor.boxes[0].tensor for factor in batch]
    known: dict[Any, _Sharing] = {}
    kinds: dict[tuple[_Sharing, Any], list[int]] = {}
    for number, factor in enumerate(batch):
        sharing = _sharing_of(factor.region, known)
        if sharing.groups or wholes[number].shape != factor.whole:
            kinds.setdefault((sharing, wholes[number].dtype), []).append(number)
    for kind, numbers in kinds.items():
        gathered = _gather([batch[number] for number in numbers], *kind)
        for number, whole in zip(numbers, gathered, strict=True):
            wholes[number] = whole
    return wholes


def whole_factors(entries: list[Entry], memory: Memory, values: list[Any]) -> Iterator[Tensor]:
    """In order. Ranks that share a tensor out must all run this to its end."""
    batch: list[_Factor] = []
    size, rows = 0, memory.rows(values)
    for row, entry in enumerate(entries):
        batch.append(_Factor(memory.boxes(rows, row), rows.regions[row], entry.shape(values)))
        size += prod(batch[-1].whole) * rows.tensors[row].itemsize
        if size >= _BATCH_BYTES:
            yield from _whole_batch(batch)
            batch, size = [], 0
    yield from _whole_batch(batch)
