"""Follows what a loader fills piece by piece, where a later copy of the whole would hide a gap."""

from __future__ import annotations

from collections import Counter
from typing import Any

from weightsync._recorder.strides import Ranges, View, storage_of, view_of

_BY_INDEX = (
    "index_put",
    "_index_put",
    "index_copy",
    "index_add",
    "scatter",
    "masked_scatter",
    "put",
)
_OVERWRITES = ("copy_", "fill_", "zero_")


class Filling:
    def __init__(self) -> None:
        self._written: dict[int, list[View]] = {}
        """For each storage that was made with no values."""
        self._indexed: Counter[View] = Counter()

    def note_made(self, operation: Any, tensor: Any) -> None:
        if "empty" in operation.overloadpacket.__name__:
            self._written[storage_of(tensor)] = []

    def note_filled(self, storage: int) -> None:
        self._written.pop(storage, None)

    def note_write(self, operation: Any, target: Any, inputs: list[Any]) -> bool:
        """Gives False for a write by index, until such writes add up to the target."""
        name, view = operation.overloadpacket.__name__, view_of(target)
        is_indexed = name.startswith(_BY_INDEX)
        if is_indexed:
            self._indexed[view] += inputs[-1].numel()
            if self._indexed[view] < view.count:
                return False
        is_arithmetic = name.endswith("_") and not (is_indexed or name in _OVERWRITES)
        if view.storage in self._written and not is_arithmetic:
            self._written[view.storage].append(view)
        return True

    def has_gap(self, view: View) -> bool:
        written = self._written.get(view.storage)
        size = view.count * view.dtype.itemsize
        return written is not None and Ranges(written).bytes_in(view) < size
