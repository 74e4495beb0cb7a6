"""FSDP1 and DeepSpeed's ZeRO-3, which flatten a parameter and give each rank one run of it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from weightsync._checks import Sizes
from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.shards import Rows, Splitter, only_a_part
from weightsync._tensors.values import Tensor
from weightsync.sources import _gathered


def _boxes_of_run(whole: Sizes, start: int, end: int) -> Iterator[tuple[Sizes, Sizes]]:
    """The start and shape of each box, in order. A run may begin and end within a row."""
    steps = [prod(whole[dim + 1 :]) for dim in range(len(whole))]
    if not whole and start < end:
        yield (), ()
    while whole and start < end:
        at = tuple(start // step % size for step, size in zip(steps, whole, strict=True))
        dim = next(d for d, step in enumerate(steps) if start % step == 0 and step <= end - start)
        count = min((end - start) // steps[dim], whole[dim] - at[dim])
        yield at, (*[1] * dim, count, *whole[dim + 1 :])
        start += count * steps[dim]


@dataclass(frozen=True)
class FlatRange(Splitter):
    """Elements `start` to `end` of a flattened tensor, which lie at `offset` in the rank's own."""

    whole: Sizes
    start: int
    end: int
    offset: int
    group: Any
    """The process group that shares the tensor out, if one does."""
    device: Any
    """Where that group communicates. The memory may be offloaded."""
    is_trained: bool

    def split(self, name: str, tensor: Tensor, alone: bool) -> Rows:
        count = self.end - self.start
        if alone and count != prod(self.whole):
            raise only_a_part(name, "a flattened parameter")
        run = tensor.detach()[self.offset : self.offset + count]
        if run.shape != (count,):
            raise InvalidError(
                f"this rank's partition of {name!r} has been freed; load the offloaded model first"
            )
        nothing = (0,) * len(self.whole)
        boxes = list(_boxes_of_run(self.whole, self.start, self.end))
        parts = run.split([prod(shape) for _, shape in boxes]) if boxes else [run]
        if not boxes and not self.whole:
            return Rows([], [], [])
        boxes = boxes or [(nothing, nothing)]
        views = [part.view(shape) for part, (_, shape) in zip(parts, boxes, strict=True)]
        return Rows([name] * len(views), views, [(self.whole, start) for start, _ in boxes])


def fsdp1_ranges(handle: Any) -> Iterator[tuple[Any, str, FlatRange]]:
    """The module, the attribute and the range of each parameter in a flat one, tied ones too."""
    flat, ranges = handle.flat_param, {}
    group = handle.process_group if handle.uses_sharded_strategy else None
    for index, (info, held) in enumerate(
        zip(flat._param_infos, flat._shard_param_infos, strict=True)
    ):
        if flat._param_extensions[index] is not None or not flat._contiguities[index]:
            raise UnsupportedError(
                f"FSDP1 holds {flat._fqns[index]!r} over tensor parallelism or in a memory format "
                "of its own; use fully_shard, or pass the model's gathered state_dict()"
            )
        start = held.intra_param_start_idx or 0
        end, offset = start + (held.numel_in_shard or 0), held.offset_in_shard or 0
        is_trained = (flat._params[index] if flat._params else flat).requires_grad
        whole = tuple(flat._shapes[index])
        found = FlatRange(whole, start, end, offset, group, handle.device, is_trained)
        ranges[info.module, info.param_name] = found
        yield info.module, info.param_name, found
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, ranges[tied.prim_module, tied.prim_param_name]


def fsdp1_shard(handle: Any) -> Tensor:
    """The optimiser's values, even while the module computes with a gathered or a cast copy."""
    if handle._use_orig_params:
        # FSDP1 takes in a parameter that was given other memory only at its next forward pass.
        handle._writeback_orig_params()
    flat = handle.flat_param
    return flat if handle.is_sharded(flat) else getattr(flat, "_local_shard", flat)


def zero3_range(name: str, parameter: Any) -> FlatRange | None:
    """None for a parameter that ZeRO-3 has not partitioned, or has gathered."""
    partition = getattr(parameter, "ds_tensor", None)
    if partition is None or _gathered.by_zero3(parameter):
        return None
    is_quantised = hasattr(partition, "ds_quant_scale") or partition.dtype != parameter.dtype
    if partition.final_location is not None or is_quantised:
        raise UnsupportedError(
            f"DeepSpeed keeps {name!r} on NVMe or quantised, where it cannot be read in place; "
            "offload parameters to the CPU and leave them unquantised, or pass an iterator that "
            "yields each parameter within deepspeed.zero.GatheredParameters"
        )
    group, whole = parameter.ds_process_group, tuple(parameter.ds_shape)
    distributed = sys.modules["torch.distributed"]
    group = group or distributed.group.WORLD
    first = distributed.get_rank(group) * partition.ds_numel
    start, end = (min(at, prod(whole)) for at in (first, first + partition.ds_numel))
    return FlatRange(whole, start, end, 0, group, parameter.device, parameter.requires_grad)
