"""The list of what an iterator will give, as its caller declares it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from weightsync import _native
from weightsync._checks import Sizes, checked_sizes
from weightsync._errors import InvalidError
from weightsync._tensors.shards import Shard
from weightsync._tensors.weights import Weights, WeightsReader, is_listable

TensorList = Iterable[tuple[str, Any, Iterable[int]]] | Weights
"""Rows of a name, a dtype and a shape; or a mapping or a module whose tensors have them."""


def _dtype_name(dtype: Any) -> str:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(dtype, type) and issubclass(dtype, numpy.generic):
        dtype = numpy.dtype(dtype)
    return str(dtype).removeprefix("torch.")


def _checked_row(row: Any) -> tuple[str, int, Sizes]:
    if not isinstance(row, tuple | list) or len(row) != 3:
        raise InvalidError(f"tensors= takes rows of (name, dtype, shape), not {row!r:.200}")
    name, dtype, shape = row[0], _dtype_name(row[1]), row[2]
    sizes = checked_sizes(f"the shape of {name!r}", shape)
    if dtype == "float4_e2m1fn_x2" and sizes:
        # PyTorch counts these in pairs.
        dtype, sizes = "float4_e2m1fn", (*sizes[:-1], 2 * sizes[-1])
    if dtype not in _native.DTYPES:
        raise InvalidError(f"tensor {name!r} is listed as {dtype}, which is not a supported dtype")
    return name, _native.DTYPES[dtype][0], sizes


def _row_of(name: str, value: Any) -> tuple[str, Any, Any]:
    first = value[0] if isinstance(value, list | tuple) and value else value
    try:
        if isinstance(first, Shard):
            return name, first.tensor.dtype, first.global_shape
        return name, value.dtype, value.shape
    except AttributeError:
        raise InvalidError(
            f"{name!r} in tensors= is a {type(value).__name__}, which has no dtype and shape"
        ) from None


class TensorListReader:
    """Remembers the last list, since checking one costs far more than comparing it."""

    def __init__(self) -> None:
        self._weights = WeightsReader(writable=False)
        self._last: tuple[list[Any], _native.Table] | None = None

    def _rows(self, tensors: TensorList) -> list[Any]:
        if is_listable(tensors):
            return list(map(_row_of, *self._weights.listing(tensors)))
        if isinstance(tensors, str | bytes) or not isinstance(tensors, Iterable):
            raise InvalidError(
                "tensors= must be a torch.nn.Module, a mapping or an iterable of "
                f"(name, dtype, shape), not a {type(tensors).__name__}"
            )
        return list(tensors)

    def _repeats(self, rows: list[Any]) -> bool:
        try:
            return self._last is not None and self._last[0] == rows
        except (TypeError, ValueError, RuntimeError):
            # Something in them, such as an array for a shape, does not compare as a whole.
            return False

    def read(self, tensors: TensorList) -> _native.Table:
        rows = self._rows(tensors)
        if self._last is not None and self._repeats(rows):
            return self._last[1]
        table = _native.table_without_data([_checked_row(row) for row in rows])
        # A list could be changed in place, and would then still equal the one remembered.
        is_fixed = all(isinstance(row, tuple) and isinstance(row[2], tuple) for row in rows)
        self._last = (rows, table) if is_fixed else None
        return table
