"""Cuts what a rank holds of one of a model's tensors into shards of the checkpoint's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from weightsync._checks import Sizes
from weightsync._recorder.strides import View
from weightsync._tensors.shards import Rows, Splitter
from weightsync._tensors.values import Tensor
from weightsync.sources._entries import Box, boxes_of
from weightsync.sources._moves import Move, copied, row_major


class Piece(NamedTuple):
    """What one of the model's tensors gives to one of the checkpoint's, of the shape `whole`."""

    whole: Sizes
    moves: list[Move]


class Pieces:
    """All that a tensor of the shape `whole` gives, by the checkpoint's names."""

    def __init__(self, whole: Sizes) -> None:
        self.whole = whole
        self.by_name: dict[str, Piece] = {}
        self._placed: tuple[list[Move], dict[str, list[Move]]] = [], {}
        """The last layout of a rank's boxes, and the views of them that each name has."""

    def _place(self, held: list[Move]) -> dict[str, list[Move]]:
        last, placed = self._placed
        if last != held or not placed:
            placed = {name: self._place_one(held, piece) for name, piece in self.by_name.items()}
            self._placed = held, placed
        return placed

    def _place_one(self, held: list[Move], piece: Piece) -> list[Move]:
        target = row_major(piece.whole)
        return [
            move
            for start, source in piece.moves
            for move in copied(
                self.whole, held, source, piece.whole, target.part(start, source.shape)
            )
        ]

    def cut(self, boxes: list[Box], only: str | None = None) -> Rows:
        """A name of which the boxes have nothing gets an empty shard, so all ranks list it."""
        held = [
            Move(start, View(number, None, 0, tuple(tensor.shape), tensor.stride()))
            for number, (tensor, start) in enumerate(boxes)
        ]
        placed, rows = self._place(held), Rows([], [], [])
        for name in placed if only is None else [only]:
            whole = self.by_name[name].whole
            nothing = (0,) * len(whole)
            empty = [Move(nothing, row_major(nothing))] if whole and boxes else []
            for start, view in placed[name] or empty:
                tensor = boxes[view.storage].tensor
                offset = tensor.storage_offset() + view.offset
                rows.names.append(name)
                rows.tensors.append(tensor.as_strided(view.shape, view.strides, offset))
                rows.regions.append((whole, start))
        return rows


@dataclass(frozen=True)
class Converted(Splitter):
    """A tensor that has `pieces`, and of which this rank holds the region `held`."""

    held: Any
    pieces: Pieces

    def split(self, name: str, tensor: Tensor, alone: bool) -> Rows:
        return self.pieces.cut(boxes_of(name, tensor, self.held, alone))
