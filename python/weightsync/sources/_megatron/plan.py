"""Works out which rows of each parameter are which shards of the checkpoint's tensors."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from typing import NamedTuple

from weightsync._errors import InvalidError, MismatchError
from weightsync._tensors.shards import Region, Rows, Shard
from weightsync._tensors.values import Tensor
from weightsync.sources._megatron.slices import Slice


class Piece(NamedTuple):
    """Rows `start` to `end` of a parameter, which are one shard. A scalar has one row."""

    parameter: int
    start: int
    end: int
    name: str
    region: Region


def without_padding(part: Slice, vocabulary: int) -> Slice:
    if not part.is_vocabulary:
        return part
    if part.whole[0] < vocabulary:
        raise MismatchError(
            f"Megatron's {part.key!r} has {part.whole[0]} rows, but the config's vocab_size is "
            f"{vocabulary}; pass the config of this model's checkpoint"
        )
    rows = max(0, min(part.shape[0], vocabulary - part.offset[0]))
    return part._replace(shape=(rows, *part.shape[1:]), whole=(vocabulary, *part.whole[1:]))


def pieces_of(part: Slice, names: list[str]) -> Iterator[Piece]:
    """`names` are those of equal blocks of the whole's rows. Blocks of one name are joined."""
    if not part.whole and len(names) == 1:
        yield Piece(part.parameter, 0, 1, names[0], ((), ()))
        return
    if not part.whole or part.whole[0] % len(names):
        raise MismatchError(
            f"the rule for {part.key!r} cuts it into {len(names)} equal blocks of rows, but its "
            f"shape is {list(part.whole)}"
        )
    block, low = part.whole[0] // len(names), part.offset[0]
    begin = 0
    joined: Counter[str] = Counter()
    for name, run in groupby(names):
        rows = block * len(list(run))
        start, end = max(begin, low), min(begin + rows, low + part.shape[0])
        if start < end:
            whole = (block * names.count(name), *part.whole[1:])
            offset = (joined[name] + start - begin, *part.offset[1:])
            shift = part.first_row - low
            yield Piece(part.parameter, start + shift, end + shift, name, (whole, offset))
        begin += rows
        joined[name] += rows


def check_names_differ(names_by_key: Mapping[str, list[str]]) -> None:
    keys: dict[str, str] = {}
    for key, names in names_by_key.items():
        for name in names:
            if keys.setdefault(name, key) != key:
                raise InvalidError(
                    f"the rules give both {keys[name]!r} and {key!r} the name {name!r}; rename one "
                    "of them, or leave it out with None"
                )


class Plan:
    """It holds no tensor, and makes views of whichever parameters it is given."""

    def __init__(self, pieces: list[Piece], parameters: list[Tensor]) -> None:
        self.pieces: dict[str, list[Piece]] = {}
        self._names: list[str] = []
        self._regions: list[Region] = []
        self._splits: list[tuple[int, list[int] | None]] = []
        """A parameter, and the numbers of rows to split it into, or None to keep it whole."""
        self._picks: list[int] = []
        """For each piece, its place among all that the splits give."""
        count = 0
        # A model with a tied head describes one parameter twice.
        for index, group in groupby(sorted(set(pieces)), lambda piece: piece.parameter):
            own, shape = list(group), parameters[index].shape
            ends = [end for piece in own for end in (piece.start, piece.end)]
            edges = sorted({0, shape[0] if shape else 1, *ends})
            sizes = [end - start for start, end in pairwise(edges)]
            self._splits.append((index, sizes if len(sizes) > 1 else None))
            for piece in own:
                self.pieces.setdefault(piece.name, []).append(piece)
                self._add(piece, edges, count)
            count += len(sizes)

    def _add(self, piece: Piece, edges: list[int], count: int) -> None:
        """Another piece's edge may fall inside this one, which then becomes several shards."""
        whole, offset = piece.region
        for place in range(edges.index(piece.start), edges.index(piece.end)):
            skipped = edges[place] - piece.start
            self._names.append(piece.name)
            self._regions.append((whole, (offset[0] + skipped, *offset[1:]) if skipped else offset))
            self._picks.append(count + place)

    def viewed_storages(self, parameters: list[Tensor]) -> set[int]:
        """The addresses of those that `rows` would keep alive after their parameters have moved."""
        split = (parameters[index] for index, sizes in self._splits if sizes)
        return {each.untyped_storage().data_ptr() for each in split}

    def rows(self, parameters: list[Tensor]) -> Rows:
        views: list[Tensor] = []
        with sys.modules["torch"].no_grad():
            for index, sizes in self._splits:
                if sizes is None:
                    views.append(parameters[index])
                else:
                    views += parameters[index].split_with_sizes(sizes)
        return Rows(self._names, [views[pick] for pick in self._picks], self._regions)

    def shards(self, name: str, parameters: list[Tensor]) -> Iterator[Shard]:
        for index, start, end, _, region in self.pieces.get(name, ()):
            tensor = parameters[index].detach()
            yield Shard(tensor[start:end] if tensor.ndim else tensor, *region)
