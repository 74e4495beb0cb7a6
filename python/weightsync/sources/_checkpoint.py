"""A model as its checkpoint has it. This is worked out once, and again when the model changes."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from weightsync._errors import InvalidError, UnsupportedError
from weightsync._producer.tensor_list import RankRows
from weightsync._tensors import dtensor
from weightsync._tensors.shards import Rows, Shard
from weightsync.layouts._layout import _matcher
from weightsync.sources._entries import Box, Entry, Memory
from weightsync.sources._float32 import dtypes_to_avoid
from weightsync.sources._pieces import Converted, Piece, Pieces
from weightsync.sources._tree import Listing, Submodel, Tree, walk

if TYPE_CHECKING:
    from weightsync.sources._conversion import Inputs, Output

_Traces = dict["Inputs", list["Output"]]

_known: weakref.WeakKeyDictionary[Any, dict[tuple[str, ...], Checkpoint]]
_known = weakref.WeakKeyDictionary()
"""For each model and `ignore`. Nothing in a checkpoint refers to its model."""


class Checkpoint:
    """Has one row for each of the model's tensors that is sent."""

    def __init__(
        self, tree: Tree, listing: Listing, ignore: tuple[str, ...], last: Checkpoint | None
    ) -> None:
        self.tree = tree
        self.entries: list[Entry] = []
        """One that is only renamed has the checkpoint's name."""
        self.pieces: dict[int, Pieces] = {}
        """For the rows that are cut up or fused."""
        self.rows_by_name: dict[str, list[int]] = {}
        """For each of the checkpoint's tensors, in the order in which the rows complete them."""
        self.ignored_loras: list[str] = []
        """The weights of the served model that have a LoRA, and that `ignore` leaves out."""
        self.all_names = [entry.name for entry in listing.entries]
        """The model's and the checkpoint's, ignored or not."""
        self._avoided: dict[int, tuple[str, ...]] = {}
        """For the rows that transformers keeps in float32, the dtypes that it keeps them from."""
        self._traces: _Traces = {}
        self._listed: tuple[object, list[tuple[Any, ...]]] = None, []
        """The layout of the rows' tensors, and what `listed` made of it."""
        self._shapes: list[tuple[int, str, Any]] = []
        """For each value that is converted: its position, and the attribute that has its shape."""
        self._converted: tuple[list[Any], list[Any]] = [], []
        """The rows' last regions, without their conversions and with them."""
        self._fill(listing, _matcher(ignore), last._traces if last else {})
        if ignore and not self.entries:
            raise InvalidError(
                f"ignore={','.join(ignore)!r} leaves out all of the model's tensors; narrow it"
            )
        self.memory = Memory(self.entries, listing.values)
        loras = (lora for entry in self.entries for lora in entry.loras)
        self.factors = [factor for lora in loras for factor in lora.factors]
        self.factor_memory = Memory(self.factors, listing.values)
        self.lora_layer_memory = Memory(tree.lora_layers, listing.values)
        if last is not None:
            self._keep_pieces(last)

    def _keep_pieces(self, last: Checkpoint) -> None:
        """A producer plans anew for other objects, and FSDP1 changes its modules at every step."""
        earlier = {last.entries[row].name: each for row, each in last.pieces.items()}
        for row, pieces in self.pieces.items():
            old = earlier.get(self.entries[row].name)
            if old and (old.whole, old.by_name) == (pieces.whole, pieces.by_name):
                self.pieces[row] = old

    def _trace(self, listing: Listing, submodel: Submodel, earlier: _Traces) -> list[Output]:
        from weightsync.sources._conversion import trace

        values = listing.values
        inputs = tuple(
            (
                each.name.removeprefix(submodel.prefix),
                each.shape(values),
                values[each.position].dtype,
            )
            for each in (listing.entries[number] for number in submodel.entries)
        )
        self._traces[inputs] = earlier.get(inputs) or list(trace(submodel.models, inputs))
        return self._traces[inputs]

    def _fill(self, listing: Listing, is_ignored: Callable[[str], bool], earlier: _Traces) -> None:
        entries = listing.entries
        names: dict[int, str] = dict(enumerate(entry.name for entry in entries))
        pieces: dict[int, Pieces] = {}
        avoided: dict[int, tuple[str, ...]] = {}
        for submodel in listing.submodels:
            numbers, avoided_by = submodel.entries, dtypes_to_avoid(submodel.models[0][1])
            for number in numbers:
                avoided[number] = avoided_by(names.pop(number).removeprefix(submodel.prefix))
            for output in self._trace(listing, submodel, earlier):
                name = submodel.prefix + output.name
                self.all_names.append(name)
                sources = {numbers[move.source.storage] for move in output.moves or ()}
                if is_ignored(name) or any(is_ignored(entries[each].name) for each in sources):
                    continue
                if output.same_as is not None:
                    names[numbers[output.same_as]] = name
                else:
                    _add_pieces(name, output, numbers, listing, pieces)
        names = {number: name for number, name in names.items() if not is_ignored(name)}
        sent = names.keys() | pieces.keys()
        self.ignored_loras = [
            entries[n].name for n in _served(listing) if entries[n].loras and n not in sent
        ]
        for number in _tied_copies(listing, sent) if self.tree.peft_layers else ():
            names.pop(number, None)
        for number, entry in enumerate(entries):
            if number in pieces:
                self.pieces[len(self.entries)] = pieces[number]
                self._add(entry, list(pieces[number].by_name), avoided.get(number))
                if not entry.flat:
                    value = listing.values[entry.position]
                    key = "_spec" if isinstance(value, dtensor.loaded_type()) else "shape"
                    self._shapes.append((entry.position, key, getattr(value, key)))
            if number in names:
                self._add(entry._replace(name=names[number]), [names[number]], avoided.get(number))

    def _add(self, entry: Entry, names: list[str], avoided: tuple[str, ...] | None) -> None:
        if avoided:
            self._avoided[len(self.entries)] = avoided
        for name in names:
            rows = [*self.rows_by_name.pop(name, ()), len(self.entries)]
            if len(rows) > 1 and not all(row in self.pieces for row in rows):
                raise InvalidError(
                    f"two of the model's tensors would be sent as {name!r}; pass only the module "
                    "that the engine serves"
                )
            self.rows_by_name[name] = rows
        self.entries.append(entry)

    def values(self, model: Any) -> list[Any] | None:
        """None if the model has changed too much for these rows."""
        values = self.tree.values(model)
        if values is None:
            return None
        for position, key, old in self._shapes:
            now = getattr(values[position], key)
            if now is not old and now != old:
                return None
        return values

    def float32_names(self, values: list[Any], dtype: str) -> list[str]:
        """Those that are float32, and that a checkpoint of this dtype would keep so."""
        names: list[str] = []
        for row, avoided in self._avoided.items():
            entry = self.entries[row]
            if dtype in avoided and values[entry.position].dtype == sys.modules["torch"].float32:
                names += self.pieces[row].by_name if row in self.pieces else [entry.name]
        return names

    def rows(self, values: list[Any]) -> Rows:
        """For a producer, which makes the views only if these differ from the last."""
        names, tensors, held = self.memory.rows(values)
        if held != self._converted[0]:
            regions = held.copy()
            for row, pieces in self.pieces.items():
                regions[row] = Converted(held[row], pieces)
            self._converted = held, regions
        return Rows(names, tensors, self._converted[1])

    def shards(
        self, values: list[Any], row: int, boxes: list[Box], only: str | None = None
    ) -> dict[str, list[Shard]]:
        """What some boxes of a row's tensor are in the checkpoint."""
        if row not in self.pieces:
            entry = self.entries[row]
            whole = entry.shape(values)
            return {entry.name: [Shard(tensor, whole, start) for tensor, start in boxes]}
        found: dict[str, list[Shard]] = {}
        for name, tensor, region in zip(*self.pieces[row].cut(boxes, only), strict=True):
            found.setdefault(name, []).append(Shard(tensor, *region))
        return found

    @staticmethod
    def value_of(shards: list[Shard]) -> Any:
        """A plain tensor if it is whole."""
        is_whole = len(shards) == 1 and shards[0].tensor.shape == shards[0].global_shape
        return shards[0].tensor if is_whole else shards

    def items(self, values: list[Any], boxes: Iterator[list[Box]]) -> Iterator[tuple[str, Any]]:
        """Takes each row's boxes in turn, and gives each name as soon as it is complete."""
        pending: dict[str, list[Shard]] = {}
        for row in range(len(self.entries)):
            found = self.shards(values, row, next(boxes))
            for name in list(found):
                pending.setdefault(name, []).extend(found.pop(name))
                if self.rows_by_name[name][-1] == row and pending[name]:
                    yield name, self.value_of(pending.pop(name))

    def own_items(self, values: list[Any]) -> Iterator[tuple[str, Any]]:
        """`items` for the model's own memory."""
        rows = self.memory.rows(values)
        return self.items(values, (self.memory.boxes(rows, n) for n in range(len(self.entries))))

    def listed(self, values: list[Any]) -> list[tuple[Any, ...]]:
        """What `items` gives, as a producer takes it in `tensors=`."""
        _, tensors, regions = self.memory.rows(values)
        layout = regions, [(each.dtype, each.shape, each.device) for each in tensors]
        if layout != self._listed[0]:
            rows = RankRows()
            for name, value in self.own_items(values):
                rows.add(name, value)
            self._listed = layout, rows
        return self._listed[1]


def _served(listing: Listing) -> range:
    """The entries of the model that an engine has, without a value head or a critic beside it."""
    policies = (each.entries for each in listing.submodels if not each.prefix)
    return next(policies, range(len(listing.entries)))


def _tied_copies(listing: Listing, sent: set[int]) -> Iterator[int]:
    """The entries that a checkpoint leaves out, such as a head that is the embedding.

    Tensors that go one at a time do not show their ties, so these would travel and be compared.
    """

    def identity(entry: Entry) -> object:
        return id(listing.values[entry.position]), entry.flat

    for submodel in listing.submodels:
        tied = getattr(submodel.models[0][1], "_tied_weights_keys", None) or ()
        plain = {n: listing.entries[n] for n in submodel.entries if not listing.entries[n].loras}
        copies = [n for n, each in plain.items() if each.name.removeprefix(submodel.prefix) in tied]
        kept = {identity(each) for n, each in plain.items() if n in sent and n not in copies}
        yield from (n for n in copies if identity(plain[n]) in kept)


def _add_pieces(
    name: str, output: Output, numbers: range, listing: Listing, pieces: dict[int, Pieces]
) -> None:
    if output.moves is None:
        raise UnsupportedError(
            f"transformers computes the checkpoint's {name!r}, so it is no view of the model's "
            "memory; leave it out with ignore=, or pass an iterator of the checkpoint's tensors"
        )
    for move in output.moves:
        number = numbers[move.source.storage]
        if number not in pieces:
            pieces[number] = Pieces(listing.entries[number].shape(listing.values))
        pieces[number].by_name.setdefault(name, Piece(output.shape, [])).moves.append(move)


def current(model: Any, ignore: tuple[str, ...]) -> tuple[Checkpoint, list[Any]]:
    """The model's checkpoint as it is now, and the values that its entries point into."""
    known = _known.setdefault(model, {})
    checkpoint = known.get(ignore)
    values = checkpoint.values(model) if checkpoint else None
    if checkpoint is None or values is None:
        tree, listing = walk(model)
        checkpoint = known[ignore] = Checkpoint(tree, listing, ignore, checkpoint)
        values = listing.values
    return checkpoint, values
