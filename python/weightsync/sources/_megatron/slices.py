"""Reads from `sharded_state_dict` what each parameter is a part of. It makes no collective call."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightsync._checks import Sizes
from weightsync._errors import UnsupportedError
from weightsync._tensors.values import Tensor

_UNNUMBERED = re.compile(r"\b(layers|experts\.experts)\.(?!\d)")


class Slice(NamedTuple):
    """Some rows of a parameter, and their place in the whole tensor of all ranks."""

    key: str
    """Megatron's, with the numbers of the layer and the expert among all ranks'."""
    parameter: int
    first_row: int
    shape: Sizes
    whole: Sizes
    offset: Sizes
    is_vocabulary: bool


def _sharded_tensors(value: Any, source: Tensor = None) -> Iterator[tuple[Any, Tensor]]:
    """Each comes with the tensor that it was made from. Anything else is extra state."""
    mapping = sys.modules["megatron.core.dist_checkpointing.mapping"]
    if isinstance(value, mapping.ShardedTensor):
        yield value, value.data if source is None else source
    elif isinstance(value, mapping.ShardedTensorFactory):
        yield from _sharded_tensors(value.build(), value.data)
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _sharded_tensors(each, source)


def _numbered_key(sharded: Any) -> str:
    """Megatron stacks layers and experts along leading axes, which the data itself lacks."""
    key: str = sharded.key
    for number in sharded.global_offset[: sharded.prepend_axis_num]:
        key, found = _UNNUMBERED.subn(rf"\g<0>{number}.", key, count=1)
        key += "" if found else f".{number}"
    return key


def _first_row(data: Tensor, parameter: Tensor) -> int | None:
    """None unless `data` is a view of whole rows."""
    if data is parameter:
        return 0
    if not data.ndim or (data.shape[1:], data.stride()) != (
        parameter.shape[1:],
        parameter.stride(),
    ):
        return None
    row, rest = divmod(data.data_ptr() - parameter.data_ptr(), data.stride(0) * data.itemsize)
    is_inside = not rest and 0 <= row <= len(parameter) - len(data)
    return row if is_inside and data.dtype == parameter.dtype else None


def _metadata(model: Any) -> dict[str, Any]:
    """A model may have process groups of its own, and Megatron would ask for the global ones."""
    group = getattr(getattr(model, "pg_collection", None), "dp_cp", None)
    return {"non_homogeneous_layers": True} | ({} if group is None else {"dp_cp_group": group})


def slices_of(model: Any, parameters: list[Tensor]) -> Iterator[Slice]:
    places = {id(parameter): index for index, parameter in enumerate(parameters)}
    for sharded, source in _sharded_tensors(model.sharded_state_dict(metadata=_metadata(model))):
        key, data, axes = _numbered_key(sharded), sharded.data, sharded.prepend_axis_num
        index = places.get(id(source), places.get(id(source._base)))
        row = None if index is None else _first_row(data, parameters[index])
        if index is None or row is None:
            raise UnsupportedError(
                f"sharded_state_dict gives a copy for {key!r}, not rows of a parameter; for "
                "experts, use Transformer Engine's grouped ones, or turn moe_grouped_gemm off"
            )
        whole, offset = tuple(sharded.global_shape[axes:]), tuple(sharded.global_offset[axes:])
        yield Slice(key, index, row, tuple(data.shape), whole, offset, sharded.allow_shape_mismatch)
