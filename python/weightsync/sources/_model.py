"""The source of a PyTorch model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from weightsync._tensors.shards import Rows, ShardMapping, unwrap
from weightsync._tensors.weights import WeightsReader
from weightsync.layouts._layout import Patterns, _matcher


class ModelSource(ShardMapping):
    def __init__(self, model: Any, ignore: Patterns) -> None:
        self._model = model
        self._is_ignored = _matcher(ignore)
        self._reader = WeightsReader(writable=False)

    def _values(self) -> dict[str, Any]:
        model = self._model
        while type(model).__name__ in ("DistributedDataParallel", "OptimizedModule"):
            model = next(model.children())
        pairs = zip(*self._reader.listing(model), strict=True)
        named = ((name.replace("_orig_mod.", ""), value) for name, value in pairs)
        return {name: value for name, value in named if not self._is_ignored(name)}

    def _current_rows(self, writable: bool) -> Rows:
        values = self._values()
        return unwrap(list(values), list(values.values()))

    def __getitem__(self, name: str) -> Any:
        return self._values()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values())

    def __len__(self) -> int:
        return len(self._values())


def from_model(model: Any, *, ignore: Patterns = ()) -> ModelSource:
    """A model's weights, for `publish`, `register` and a driver. Keep and reuse it.

    `ignore` has names or shell patterns of tensors to leave out, such as a value head's.
    """
    return ModelSource(model, ignore)
