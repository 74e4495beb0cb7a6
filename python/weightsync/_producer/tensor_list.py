"""The list of what an iterator will give, as its caller declares it."""

from __future__ import annotations

import array
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from weightsync import _native
from weightsync._checks import Sizes, checked_sizes
from weightsync._errors import InvalidError
from weightsync._tensors.shards import Region, Shard, is_sharded, resolve, unwrap
from weightsync._tensors.streams import Streams, torch_with_cuda
from weightsync._tensors.values import Tensor
from weightsync._tensors.weights import Weights, WeightsReader, is_listable

TensorList = Iterable[tuple[Any, ...]] | Weights
"""Rows of a name, a dtype and a shape, which for a shard go on with its whole tensor's shape and
its offset; or a mapping or a module whose tensors have them."""


class Declared(NamedTuple):
    """A list as the library takes it."""

    table: _native.Table
    """Of the whole tensors."""
    parts: bytes | None
    """The shape and offset of what this rank gives of each, unless all are whole."""
    gpu: int
    """-1 if there is none, or if the first tensor may show it."""


def parts_of(name: str, value: Any) -> list[tuple[Tensor, Region | None]]:
    """The plain tensors that this rank holds of a value, each with its region unless whole."""
    if not is_sharded(value):
        return [(value, None)]
    _, tensors, regions = resolve(unwrap([name], [value]), alone=False)
    return [
        (
            tensor,
            None if getattr(tensor, "shape", None) == whole and not any(start) else (whole, start),
        )
        for tensor, (whole, start) in zip(tensors, regions, strict=True)
    ]


def _dtype_name(dtype: Any) -> str:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(dtype, type) and issubclass(dtype, numpy.generic):
        dtype = numpy.dtype(dtype)
    return str(dtype).removeprefix("torch.")


def _checked_row(row: Any) -> tuple[str, int, Sizes, Sizes, Sizes]:
    """Gives all five of a shard's row."""
    if not isinstance(row, tuple | list) or len(row) not in (3, 5):
        raise InvalidError(
            "tensors= takes rows of (name, dtype, shape), or for a shard of "
            f"(name, dtype, shape, global_shape, offset), not {row!r:.200}"
        )
    name, dtype = row[0], _dtype_name(row[1])
    sizes = [checked_sizes(f"the shape of {name!r}", each) for each in row[2:]]
    if len(set(map(len, sizes))) > 1:
        raise InvalidError(f"the shape, global_shape and offset of {name!r} differ in length")
    if dtype == "float4_e2m1fn_x2" and sizes[0]:
        # PyTorch counts these in pairs.
        dtype, sizes = "float4_e2m1fn", [(*each[:-1], 2 * each[-1]) for each in sizes]
    if dtype not in _native.DTYPES:
        raise InvalidError(f"tensor {name!r} is listed as {dtype}, which is not a supported dtype")
    shape, whole, offset = sizes if len(sizes) == 3 else (sizes[0], sizes[0], (0,) * len(sizes[0]))
    return name, _native.DTYPES[dtype][0], shape, whole, offset


def _whole_row(name: str, value: Any) -> tuple[Any, ...]:
    first = value[0] if isinstance(value, list | tuple) and value else value
    try:
        if isinstance(first, Shard):
            return name, first.tensor.dtype, first.global_shape
        return name, value.dtype, value.shape
    except AttributeError:
        raise InvalidError(
            f"{name!r} in tensors= is a {type(value).__name__}, which has no dtype and shape"
        ) from None


class RankRows(list[tuple[Any, ...]]):
    """The rows of what one of several ranks holds, and the devices that it holds them on."""

    def __init__(self) -> None:
        self.devices: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        for tensor, region in parts_of(name, value):
            self.append(_whole_row(name, tensor) + (region or ()))
            self.devices.add(str(getattr(tensor, "device", "cpu")))


def _expected_gpu(rows: list[Any], streams: Streams) -> int:
    """Several ranks make their offer before the first tensor, so they go by the list. If it has no
    real tensors, they expect the GPU that PyTorch is using."""
    devices = rows.devices - {"meta"} if isinstance(rows, RankRows) else set()
    gpus = [int(device[5:]) for device in devices if device.startswith("cuda:")]
    return min(gpus) if gpus else streams.gpu() if torch_with_cuda() and not devices else -1


class TensorListReader:
    """Remembers the last list, since checking one costs far more than comparing it."""

    def __init__(self, streams: Streams, *, alone: bool) -> None:
        """For a producer that is `alone`, a `DTensor` or a `Shard` stands for its whole tensor."""
        self._streams = streams
        self._alone = alone
        self._weights = WeightsReader(writable=False)
        self._last: tuple[list[Any], _native.Table, bytes | None] | None = None

    def _rows(self, tensors: TensorList) -> list[Any]:
        if isinstance(tensors, RankRows):
            return tensors
        if is_listable(tensors) and self._alone:
            return list(map(_whole_row, *self._weights.listing(tensors)))
        if is_listable(tensors):
            rows = RankRows()
            for name, value in zip(*self._weights.listing(tensors), strict=True):
                rows.add(name, value)
            return rows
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

    def read(self, tensors: TensorList) -> Declared:
        rows = self._rows(tensors)
        gpu = -1 if self._alone else _expected_gpu(rows, self._streams)
        if self._last is not None and self._repeats(rows):
            return Declared(self._last[1], self._last[2], gpu)
        checked = [_checked_row(row) for row in rows]
        table = _native.table_without_data(
            [(name, dtype, whole) for name, dtype, _, whole, _ in checked]
        )
        parts = None
        if any(len(row) == 5 for row in rows):
            parts = array.array(
                "q", [n for _, _, shape, _, start in checked for n in shape + start]
            ).tobytes()
        # A list could be changed in place, and would then still equal the one remembered.
        is_fixed = all(isinstance(each, tuple) for row in rows for each in (row, *row[2:]))
        self._last = (rows, table, parts) if is_fixed else None
        return Declared(table, parts, gpu)
