"""The source of a PyTorch model whose memory holds its checkpoint's values."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

from weightsync._errors import InvalidError
from weightsync._tensors.shards import Rows, ShardMapping
from weightsync.sources._checkpoint import Checkpoint, current


class ModelSource(ShardMapping):
    """Maps the checkpoint's names to tensors, or to lists of shards, in the model's own memory."""

    def __init__(self, model: Any, ignore: tuple[str, ...]) -> None:
        self._model = model
        self._ignore = ignore

    def _current(self) -> tuple[Checkpoint, list[Any]]:
        checkpoint, values = current(self._model, self._ignore)
        if checkpoint.tree.peft_layers:
            raise InvalidError(
                "the model has been given a LoRA since its source was made; call "
                "sources.from_model, or a driver's register, again"
            )
        return checkpoint, values

    def _rows_and_wrappers(self, writable: bool) -> tuple[Rows, list[Any]]:
        if writable:
            raise InvalidError("a source is only for sending; apply the update to the model itself")
        checkpoint, values = self._current()
        return checkpoint.rows(values), checkpoint.memory.own_values(values)

    def _current_rows(self, writable: bool) -> Rows:
        return self._rows_and_wrappers(writable)[0]

    def _float32_names(self, dtype: str) -> list[str]:
        checkpoint, values = self._current()
        return checkpoint.float32_names(values, dtype)

    def _as_dict(self) -> dict[str, Any]:
        checkpoint, values = self._current()
        return dict(checkpoint.own_items(values))

    def items(self) -> ItemsView[str, Any]:
        return self._as_dict().items()

    def values(self) -> ValuesView[Any]:
        return self._as_dict().values()

    def __getitem__(self, name: str) -> Any:
        checkpoint, values = self._current()
        rows, shards = checkpoint.memory.rows(values), []
        for row in checkpoint.rows_by_name[name]:
            shards += checkpoint.shards(values, row, checkpoint.memory.boxes(rows, row), name)[name]
        return checkpoint.value_of(shards)

    def __contains__(self, name: object) -> bool:
        return name in self._current()[0].rows_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._current()[0].rows_by_name)

    def __len__(self) -> int:
        return len(self._current()[0].rows_by_name)

    def __repr__(self) -> str:
        return f"<weightsync source of a {type(self._model).__name__}>"
