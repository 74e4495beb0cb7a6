"""A model's tensors, and the plain memory behind each."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from weightsync._checks import Sizes
from weightsync._tensors import dtensor
from weightsync._tensors.shards import Rows, resolve
from weightsync._tensors.values import Tensor
from weightsync.sources._flat import FlatRange

# torchao's tensors for training in float8, and where each keeps the optimiser's values.
_FLOAT8_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "TrainingWeightWrapperBaseTensor": "_data",
}


class Entry(NamedTuple):
    """One tensor of a model."""

    name: str
    position: int
    """Of its value, in what `Tree.values` gives."""
    flat: FlatRange | None = None
    """Under FSDP1 and ZeRO-3, the elements that this rank holds."""
    loras: tuple[Lora, ...] = ()
    """What the model adds to it when it computes."""

    def shape(self, values: list[Any]) -> Sizes:
        """Of the whole tensor."""
        return self.flat.whole if self.flat else tuple(values[self.position].shape)


class Lora(NamedTuple):
    """One adapter of one layer. It adds `scaling * b @ a`, or for a bias `scaling * b`."""

    adapter: str
    form: Literal["linear", "embedding", "experts", "bias"]
    is_transposed: bool
    """Whether the weight has its inputs before its outputs."""
    scaling: float
    factors: tuple[Entry, ...]
    """`a` and `b`, or for a bias only `b`. A DoRA has its magnitudes after them."""

    @property
    def is_dora(self) -> bool:
        return len(self.factors) == 3


class Box(NamedTuple):
    """A view of the elements of a tensor that begin at `start`."""

    tensor: Tensor
    start: Sizes


def boxes_of(name: str, tensor: Tensor, region: Any, alone: bool) -> list[Box]:
    """What this rank holds of one row. There is an empty one if that is nothing."""
    _, views, regions = resolve(Rows([name], [tensor.detach()], [region]), alone)
    return [
        Box(view, place[1] if place else (0,) * view.ndim)
        for view, place in zip(views, regions, strict=True)
    ]


def _inner_attribute(entry: Entry, tensor: Any) -> str | None:
    if entry.flat and hasattr(tensor, "ds_tensor"):
        return "ds_tensor"
    names = (kind.__name__ for kind in type(tensor).__mro__)
    return next((_FLOAT8_WRAPPERS[name] for name in names if name in _FLOAT8_WRAPPERS), None)


class Memory:
    """Finds the plain tensors behind some entries, for as long as their values keep their types."""

    def __init__(self, entries: list[Entry], values: list[Any]) -> None:
        self._names = [entry.name for entry in entries]
        self._positions = [entry.position for entry in entries]
        self._regions: list[Any] = [entry.flat for entry in entries]
        self._starts: dict[int, tuple[Any, Any, Sizes]] = {}
        """For a row that is one box: its region and its shape at the time, and the box's start."""
        self._dtensors: list[int] = []
        self._inner: list[tuple[int, str]] = []
        for row, position in enumerate(self._positions):
            value = values[position]
            if isinstance(value, dtensor.loaded_type()):
                self._dtensors.append(row)
                value = value._local_tensor
            if attribute := _inner_attribute(entries[row], value):
                self._inner.append((row, attribute))

    def own_values(self, values: list[Any]) -> list[Any]:
        return [values[position] for position in self._positions]

    def rows(self, values: list[Any]) -> Rows:
        """One for each entry. It runs on every update, so it only looks things up."""
        tensors = self.own_values(values)
        regions = self._regions.copy()
        for row in self._dtensors:
            value = tensors[row]
            tensors[row], regions[row] = value._local_tensor, value._spec
        for row, attribute in self._inner:
            tensors[row] = getattr(tensors[row], attribute)
        return Rows(self._names, tensors, regions)

    def boxes(self, rows: Rows, row: int) -> list[Box]:
        """As `boxes_of`, but it need not work out a DTensor's placement at every update."""
        tensor, region = rows.tensors[row], rows.regions[row]
        known = self._starts.get(row)
        if known and known[0] is region and known[1] == tensor.shape:
            return [Box(tensor.detach(), known[2])]
        boxes = boxes_of(rows.names[row], tensor, region, alone=False)
        is_itself = len(boxes) == 1 and boxes[0].tensor.shape == tensor.shape
        if is_itself and not isinstance(region, FlatRange):
            self._starts[row] = region, tensor.shape, boxes[0].start
        return boxes
