"""Shards, and the plain tensors behind the values of a module or a mapping."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from weightsync._checks import Sizes, checked_sizes
from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors import dtensor
from weightsync._tensors.source import Source
from weightsync._tensors.values import Tensor

Region = tuple[Sizes, Sizes]
"""A whole tensor's shape, and where a shard starts in it."""


class Shard:
    """The part of a tensor of `global_shape` that starts at `offset`, and has `tensor`'s shape.

    It is a mapping's value, on either side. A list of them gives several regions of one name.
    """

    __slots__ = ("_region", "tensor")

    def __init__(self, tensor: Tensor, global_shape: Iterable[int], offset: Iterable[int]) -> None:
        whole, start = checked_sizes("global_shape", global_shape), checked_sizes("offset", offset)
        if len(whole) != len(start):
            raise InvalidError(
                f"offset {list(start)} needs one number for each of global_shape {list(whole)}"
            )
        self.tensor = tensor
        self._region: Region = whole, start

    @property
    def global_shape(self) -> Sizes:
        return self._region[0]

    @property
    def offset(self) -> Sizes:
        return self._region[1]

    def __repr__(self) -> str:
        shape = list(getattr(self.tensor, "shape", ()))
        return f"<weightsync.Shard {shape} at {list(self.offset)} of {list(self.global_shape)}>"


class Rows(NamedTuple):
    """One row for each plain tensor. A name comes again for each further shard."""

    names: list[str]
    tensors: list[Tensor]
    regions: list[Any]
    """None for a whole tensor, a `Region`, a DTensor's spec or a `Splitter`.

    Equal ones mean the same.
    """


class Splitter(ABC):
    """Stands for many shards that are views of one tensor, so an update need check only that."""

    @abstractmethod
    def split(self, name: str, tensor: Tensor, alone: bool) -> Rows:
        """The shards, each with a `Region`. They may have other names than the tensor."""


class ShardMapping(Source, Mapping[str, list[Shard]]):
    """A mapping that keeps its rows, so that an update need not visit its values."""

    @abstractmethod
    def _current_rows(self, writable: bool) -> Rows: ...

    def _rows_and_wrappers(self, writable: bool) -> tuple[Rows, list[Any]]:
        """With the tensors, such as DTensors, that count changes in the place of the rows' own."""
        return self._current_rows(writable), []


class FixedShards(ShardMapping):
    """A target whose owner promises that its tensors keep their memory, shapes and strides.

    They are looked at only once, so after any such change the owner must make a new one.
    """

    def __init__(self, mapping: Mapping[str, list[Shard]]) -> None:
        self._mapping = dict(mapping)
        self._rows = unwrap(list(self._mapping), list(self._mapping.values()))
        self._views: Any = None
        """What a `WeightsReader` made of it. It is kept here, since it keeps the tensors alive."""

    def _current_rows(self, writable: bool) -> Rows:
        return self._rows

    def __getitem__(self, name: str) -> list[Shard]:
        return self._mapping[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mapping)

    def __len__(self) -> int:
        return len(self._mapping)


def _check_list(name: str, values: list[Any] | tuple[Any, ...]) -> None:
    kind = type(values).__name__
    if not values:
        raise InvalidError(f"{name!r} is an empty {kind}; to hold none of it, give an empty Shard")
    if not all(isinstance(value, Shard) for value in values):
        raise InvalidError(f"{name!r} is a {kind}, not a tensor or a list of weightsync.Shard")


def unwrap(names: list[str], values: list[Any]) -> Rows:
    """Runs on every update, so it only looks things up."""
    dtensor_type = dtensor.loaded_type()
    kept: list[str] = []
    tensors: list[Tensor] = []
    regions: list[Any] = []
    for name, value in zip(names, values, strict=True):
        if isinstance(value, Shard):
            tensors.append(value.tensor)
            regions.append(value._region)
        elif isinstance(value, dtensor_type):
            # The public ways go through autograd, and take twenty times as long.
            tensors.append(value._local_tensor)
            regions.append(value._spec)
        elif isinstance(value, (list, tuple)):
            _check_list(name, value)
            kept += [name] * len(value)
            tensors += [shard.tensor for shard in value]
            regions += [shard._region for shard in value]
            continue
        else:
            tensors.append(value)
            regions.append(None)
        kept.append(name)
    return Rows(kept, tensors, regions)


def only_a_part(name: str, kind: str) -> InvalidError:
    return InvalidError(
        f"tensor {name!r} is {kind} of which this process holds only a part, but the producer has "
        "world_size 1; open a Producer or a Driver on every rank, with rank=dist.get_rank() and "
        "world_size=dist.get_world_size(), and publish on all"
    )


def resolve(rows: Rows, alone: bool) -> Rows:
    """Gives rows that have only None or a `Region`. `alone` is for a producer of one rank."""
    resolved = Rows([], [], [])
    for name, tensor, region in zip(*rows, strict=True):
        shards: list[tuple[Tensor, Any]]
        if region is None or isinstance(region, tuple):
            shards = [(tensor, region)]
        elif isinstance(region, Splitter):
            for column, more in zip(resolved, region.split(name, tensor, alone), strict=True):
                column.extend(more)
            continue
        else:
            shards = dtensor.local_shards(name, tensor, region)
            if alone and not dtensor.is_whole(tensor, region):
                raise only_a_part(name, "a DTensor")
        for shard, place in shards:
            resolved.names.append(name)
            resolved.tensors.append(shard)
            resolved.regions.append(place)
    return resolved


def plain_tensor(value: Any) -> Any:
    """What this rank holds of a `DTensor`, a `Shard`, or the first of a list with elements."""
    if isinstance(value, list | tuple) and is_sharded(value):
        value = next((shard for shard in value if 0 not in shard.tensor.shape), value[0])
    return value.tensor if isinstance(value, Shard) else getattr(value, "_local_tensor", value)


def address_of(value: Any) -> int:
    """Where the first element of a PyTorch tensor or a NumPy array is, and otherwise 0."""
    tensor = plain_tensor(value)
    try:
        return int(tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor.ctypes.data)
    except (AttributeError, RuntimeError):
        return 0


def is_sharded(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Shard)
    return isinstance(value, (Shard, dtensor.loaded_type()))


def whole_tensor(name: str, value: Any) -> Tensor:
    """What an iterator's value stands for. Its consumers cannot plan, so it must be whole."""
    if not is_sharded(value):
        return value
    _, tensors, regions = resolve(unwrap([name], [value]), alone=False)
    if len(tensors) == 1:
        shape, offset = regions[0]
        if tuple(getattr(tensors[0], "shape", ())) == shape and not any(offset):
            return tensors[0]
    raise UnsupportedError(
        f"tensor {name!r} is only a part of a whole, which an iterator or a transform can "
        "send only with a list; give one in tensors=, or gather the tensor, as with full_tensor()"
    )
