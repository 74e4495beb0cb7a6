"""Describes one tensor of an engine as regions of the trainer's tensors. No memory is involved."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from weightsync._checks import Sizes, checked_integer, checked_sizes
from weightsync._errors import InvalidError, UnsupportedError

FP8_BLOCK = 128
SCALE_SUFFIX = "_scale_inv"


def _with(sizes: Sizes, dim: int, value: int) -> Sizes:
    return (*sizes[:dim], value, *sizes[dim + 1 :])


def sample(names: list[str], show: Callable[[str], str] = repr) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(show, names[:3])) + more


class Piece(NamedTuple):
    """`size`, `offset` and `at` have the part's dimensions. The trainer's tensor has only the last
    of them, if the piece was stacked. One that was cut away stays, empty, so its name is known."""

    name: str | None
    """None for padding."""
    whole: Sizes
    size: Sizes
    offset: Sizes
    """In the trainer's tensor."""
    at: Sizes
    """In the part."""

    def clipped(self, dim: int, start: int, length: int) -> Piece:
        name, whole, size, offset, at = self
        low, high = max(at[dim], start), min(at[dim] + size[dim], start + length)
        if high <= low:
            return Piece(name, whole, _with(size, dim, 0), offset, _with(at, dim, 0))
        offset = _with(offset, dim, offset[dim] + low - at[dim])
        return Piece(name, whole, _with(size, dim, high - low), offset, _with(at, dim, low - start))


@dataclass(frozen=True, repr=False)
class Part:
    """What fills one tensor. Start from `source`; every method gives a new part."""

    shape: Sizes
    _pieces: tuple[Piece, ...]
    dtype: str | None = None
    """Set only where it cannot be the model's own: for FP8 weights and their scales."""

    @property
    def names(self) -> list[str]:
        """The trainer's tensors that it is made from, with those that other ranks take."""
        return list({piece.name: None for piece in self._pieces if piece.name is not None})

    def __repr__(self) -> str:
        return f"<{list(self.shape)} from {sample(self.names, str)}>"

    def _dim(self, dim: int) -> int:
        if not isinstance(dim, int) or not -len(self.shape) <= dim < len(self.shape):
            raise InvalidError(f"{self} has no dimension {dim!r}")
        return dim % len(self.shape)

    def narrow(self, dim: int, start: int, length: int) -> Part:
        """`length` indices of a dimension, from `start`."""
        dim = self._dim(dim)
        start, length = checked_integer("start", start, 0), checked_integer("length", length, 0)
        if start + length > self.shape[dim]:
            raise InvalidError(f"{self} does not have {start}:{start + length} in dimension {dim}")
        if length == self.shape[dim]:
            return self
        pieces = tuple(piece.clipped(dim, start, length) for piece in self._pieces)
        return Part(_with(self.shape, dim, length), pieces, self.dtype)

    def split(self, dim: int, rank: int, world_size: int, *, heads: int | None = None) -> Part:
        """This rank's equal share of a dimension.

        With `heads`, the dimension has that many units, which are never cut. If there are more
        ranks than heads, each head goes to `world_size // heads` neighbouring ranks.
        """
        size = self.shape[self._dim(dim)]
        shares = checked_integer("world_size", world_size, 1)
        if checked_integer("rank", rank, 0) >= shares:
            raise InvalidError(f"rank {rank} is not below world_size {world_size}")
        if heads is not None:
            if size % checked_integer("heads", heads, 1):
                raise InvalidError(f"dimension {dim} of {self} is not made of {heads} equal heads")
            if heads % world_size and world_size % heads:
                raise InvalidError(
                    f"the {heads} heads of {self} cannot be shared equally by {world_size} ranks"
                )
            shares = min(heads, world_size)
        if size % shares:
            raise InvalidError(
                f"dimension {dim} of {self} cannot be shared equally by {world_size} ranks"
            )
        length = size // shares
        return self.narrow(dim, rank // (world_size // shares) * length, length)

    def pad(self, dim: int, multiple: int) -> Part:
        """Adds zeros at the end of a dimension, up to the next multiple."""
        dim = self._dim(dim)
        extra = -self.shape[dim] % checked_integer("multiple", multiple, 1)
        if not extra:
            return self
        size, origin = _with(self.shape, dim, extra), (0,) * len(self.shape)
        return fuse([self, Part(size, (Piece(None, size, size, origin, origin),), self.dtype)], dim)


def source(name: str, shape: Iterable[int]) -> Part:
    """All of the trainer's tensor of this name and shape."""
    if not isinstance(name, str):
        raise InvalidError(f"a tensor's name must be a str, not {name!r}")
    whole = checked_sizes(f"the shape of {name!r}", shape)
    origin = (0,) * len(whole)
    return Part(whole, (Piece(name, whole, whole, origin, origin),))


def _checked_parts(verb: str, parts: Iterable[Part]) -> list[Part]:
    listed = list(parts) if isinstance(parts, Iterable) else []
    if not listed or not all(isinstance(part, Part) for part in listed):
        raise InvalidError(f"{verb} takes a list of one or more parts, such as source() gives")
    return listed


def fuse(parts: Iterable[Part], dim: int = 0) -> Part:
    """The parts one after another along a dimension, as `torch.cat` would put them."""
    listed = _checked_parts("fuse", parts)
    first = listed[0]
    dim = first._dim(dim)
    others = _with(first.shape, dim, 0)
    pieces: list[Piece] = []
    end = 0
    for part in listed:
        if len(part.shape) != len(others) or _with(part.shape, dim, 0) != others:
            raise InvalidError(f"{first} and {part} cannot be fused along dimension {dim}")
        pieces += [Piece(*p[:4], _with(p.at, dim, p.at[dim] + end)) for p in part._pieces]
        end += part.shape[dim]
    return Part(_with(first.shape, dim, end), tuple(pieces), first.dtype)


def stack(parts: Iterable[Part]) -> Part:
    """The parts along a new first dimension, as `torch.stack` would put them."""
    listed = _checked_parts("stack", parts)
    first = listed[0]
    pieces: list[Piece] = []
    for index, part in enumerate(listed):
        if part.shape != first.shape:
            raise InvalidError(f"{first} and {part} cannot be stacked, since their shapes differ")
        pieces += [
            Piece(name, whole, (1, *size), (0, *offset), (index, *at))
            for name, whole, size, offset, at in part._pieces
        ]
    return Part((len(listed), *first.shape), tuple(pieces), first.dtype)


def _in_blocks(sizes: Sizes) -> Sizes:
    return (*sizes[:-2], -(-sizes[-2] // FP8_BLOCK), -(-sizes[-1] // FP8_BLOCK))


def _check_blocks(target: str, piece: Piece) -> None:
    for dim, unit in ((-2, "rows"), (-1, "columns")):
        start, end = piece.offset[dim], piece.offset[dim] + piece.size[dim]
        taken = f"{unit} {start}:{end} of {piece.name!r}" if piece.name else f"{unit} of padding"
        if start % FP8_BLOCK or (end % FP8_BLOCK and end != piece.whole[dim]):
            problem = f"it takes {taken}, which cuts"
        elif piece.at[dim] % FP8_BLOCK:
            problem = f"it has {taken} at {piece.at[dim]}, which is inside"
        else:
            continue
        raise UnsupportedError(
            f"{target!r} cannot be FP8: {problem} a {FP8_BLOCK} x {FP8_BLOCK} block that has one "
            "scale; use fewer ranks or expert parallelism, or leave it out of fp8"
        )


def scales(target: str, part: Part) -> Part:
    """The scales of an FP8 part, which the engine calls `target`."""
    pieces = []
    for piece in part._pieces:
        name, whole, size, offset, at = piece
        if len(whole) < 2:
            raise InvalidError(f"{target!r} cannot be FP8, since {name!r} is not a matrix")
        if 0 not in size:
            _check_blocks(target, piece)
        scale_name = None if name is None else name + SCALE_SUFFIX
        pieces.append(Piece(scale_name, *map(_in_blocks, (whole, size, offset, at))))
    return Part(_in_blocks(part.shape), tuple(pieces), "float32")
