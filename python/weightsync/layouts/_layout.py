"""A rank's tensors as parts of the trainer's, and the shards that this makes of its memory."""

from __future__ import annotations

import fnmatch
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from weightsync import _native
from weightsync._checks import Sizes
from weightsync._errors import InvalidError, MismatchError
from weightsync._tensors.shards import Rows, Shard, ShardMapping, is_sharded, unwrap
from weightsync._tensors.values import Tensor, admit
from weightsync._tensors.weights import Weights, WeightsReader
from weightsync.layouts._parts import SCALE_SUFFIX, Part, Piece, sample, scales

Patterns = str | Iterable[str]


def _matcher(patterns: Patterns) -> Callable[[str], bool]:
    """As in the settings: names or shell patterns, in a list or with commas between them."""
    listed = patterns.split(",") if isinstance(patterns, str) else patterns
    if not isinstance(listed, Iterable):
        raise InvalidError(f"expected names or shell patterns, not {patterns!r}")
    exact = {str(pattern).strip() for pattern in listed}
    expression = re.compile("|".join(map(fnmatch.translate, exact)) or "(?!)")
    return lambda name: name in exact or expression.match(name) is not None


class Layout(Mapping[str, Part]):
    """Maps the names of one rank's tensors to the parts that fill them.

    `tied` maps further names to those whose values they have. The engine may lack such a name,
    share the memory, or keep a copy.
    """

    tied: dict[str, str]

    def __init__(self, parts: Mapping[str, Part], *, tied: Mapping[str, str] | None = None) -> None:
        self._parts = dict(parts)
        self.tied = dict(tied or {})
        for name, part in self._parts.items():
            if not isinstance(part, Part):
                raise InvalidError(
                    f"{name!r} is a {type(part).__name__}, not a part such as source() gives"
                )
        for name, holder in self.tied.items():
            if name in self._parts or holder not in self._parts:
                raise InvalidError(
                    f"to tie {name!r} to {holder!r}, the layout must have only the second"
                )

    def __getitem__(self, name: str) -> Part:
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return f"<weightsync.layouts.Layout of {len(self)} tensors>"

    @property
    def shapes(self) -> dict[str, Sizes]:
        """Of the engine's tensors, without the tied names."""
        return {name: part.shape for name, part in self._parts.items()}

    def renamed(self, rename: Callable[[str], str]) -> Layout:
        """The same for an engine that calls each tensor `rename(name)`."""
        parts: dict[str, Part] = {}
        for name, part in self._parts.items():
            if (new_name := rename(name)) in parts:
                raise InvalidError(f"two tensors, one of them {name!r}, are renamed {new_name!r}")
            parts[new_name] = part
        return Layout(parts, tied={rename(a): rename(b) for a, b in self.tied.items()})

    def with_fp8(self, patterns: Patterns) -> Layout:
        """The same for a producer whose `fp8` setting is `patterns`, which match its own names.

        Each tensor that is made of such ones is FP8, and has its scales in NAME_scale_inv.
        """
        is_fp8 = _matcher(patterns)
        parts = {}
        for name, part in self._parts.items():
            chosen = [source for source in part.names if is_fp8(source)]
            if not chosen or part.dtype is not None:
                parts[name] = part
                continue
            if others := [source for source in part.names if not is_fp8(source)]:
                raise InvalidError(
                    f"{name!r} has one dtype, but fp8 matches {sample(chosen)} and not "
                    f"{sample(others)}"
                )
            parts[name] = replace(part, dtype="float8_e4m3fn")
            parts[name + SCALE_SUFFIX] = scales(name, part)
        if len(parts) == len(self._parts):
            raise InvalidError(f"fp8 = {patterns!r} matches none of the trainer's tensors")
        tied = {
            name + suffix: holder + suffix
            for name, holder in self.tied.items()
            for suffix in ("", SCALE_SUFFIX)
            if holder + suffix in parts
        }
        return Layout(parts, tied=tied)

    def allocate(self, dtype: Any, device: Any = None) -> dict[str, Tensor]:
        """Uninitialised PyTorch tensors. FP8 ones and their scales have their own dtypes."""
        torch = importlib.import_module("torch")
        tensors = {
            name: torch.empty(
                part.shape, dtype=getattr(torch, part.dtype) if part.dtype else dtype, device=device
            )
            for name, part in self._parts.items()
        }
        return tensors | {name: tensors[holder] for name, holder in self.tied.items()}

    def bind(self, engine: Weights, *, ignore: Patterns = ()) -> Targets:
        """What `Update.apply` takes to write a module's or a mapping's tensors. Keep and reuse it.

        Each of the engine's tensors must be in the layout, or match `ignore`.
        """
        return Targets(self, engine, _matcher(ignore))


def _is_same(name: str, a: Tensor, b: Tensor) -> bool:
    """Whether they are known to be the same elements. A DLPack array never is."""
    first, second = ([admit(name, tensor, False)[0]] for tensor in (a, b))
    return a is b or _native.Table([name], first, [None], False).matches([name], second)


def _pair_up(
    layout: Layout, engine: dict[str, Tensor], ignored: Callable[[str], bool]
) -> list[tuple[Tensor, Part]]:
    missing = [name for name in layout if name not in engine]
    unwritten = [n for n in engine if n not in layout and n not in layout.tied and not ignored(n)]
    problems = [f"the engine has no {sample(missing)}"] * bool(missing)
    problems += [
        f"the layout leaves the engine's {sample(unwritten)} unwritten (list in ignore= whatever "
        "is not a weight)"
    ] * bool(unwritten)
    if problems:
        raise MismatchError("; ".join(problems))
    parts = dict(layout) | {
        name: layout[holder]
        for name, holder in layout.tied.items()
        if name in engine and not _is_same(name, engine[name], engine[holder])
    }
    for name, part in parts.items():
        if is_sharded(engine[name]):
            raise InvalidError(f"the engine's {name!r} must be a plain tensor, not a shard")
        if tuple(engine[name].shape) != part.shape:
            raise MismatchError(
                f"the engine's {name!r} is {list(engine[name].shape)}, but the layout has {part}"
            )
    return [(_detached(engine[name]), part) for name, part in parts.items()]


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if hasattr(tensor, "detach") else tensor


def _view(tensor: Tensor, piece: Piece) -> Tensor:
    stacked = len(piece.size) - len(piece.whole)
    box = (
        slice(at, at + n) for at, n in zip(piece.at[stacked:], piece.size[stacked:], strict=True)
    )
    # With the ellipsis, NumPy gives a view even of one element.
    return tensor[(*piece.at[:stacked], *box, ...)]


class Targets(ShardMapping):
    """Maps the trainer's names to shards that are views of the engine's tensors.

    A name that only other ranks want has an empty shard. So it is neither sent nor unexpected, and
    a name that no rank knows is still an error.
    """

    def __init__(self, layout: Layout, engine: Weights, ignored: Callable[[str], bool]) -> None:
        self._layout = layout
        self._engine = engine
        self._ignored = ignored
        self._reader = WeightsReader(writable=True)
        self._table: _native.Table | None = None
        self._shards: dict[str, list[Shard]] = {}
        self._padding: list[Tensor] = []
        self._rows = Rows([], [], [])
        self._names: set[str] = set()
        self._current_rows(writable=True)

    def _current_rows(self, writable: bool) -> Rows:
        self._follow_engine()
        if writable:
            # Every time: an engine that sleeps gets other memory at the same address.
            torch = sys.modules.get("torch")
            with torch.inference_mode() if torch else nullcontext():
                for padding in self._padding:
                    padding[...] = 0
        return self._rows

    def _follow_engine(self) -> None:
        """Views of a tensor that the engine has replaced would be written to no effect."""
        engine = dict(zip(*self._reader.listing(self._engine), strict=True))
        layout = self._layout
        used = {name: engine[name] for name in engine if name in layout or name in layout.tied}
        views = self._reader.read(used)
        if views.table is not self._table or engine.keys() != self._names:
            self._cut(_pair_up(layout, engine, self._ignored))
            self._table, self._names = views.table, set(engine)

    def _cut(self, pairs: list[tuple[Tensor, Part]]) -> None:
        shards: dict[str, list[Shard]] = {}
        elsewhere: dict[str, Shard] = {}
        padding = []
        for tensor, part in pairs:
            nothing: dict[int, Tensor] = {}
            for piece in part._pieces:
                ndim = len(piece.whole)
                if piece.name is None:
                    padding += [] if 0 in piece.size else [_view(tensor, piece)]
                elif 0 not in piece.size:
                    offset = piece.offset[len(piece.offset) - ndim :]
                    shard = Shard(_view(tensor, piece), piece.whole, offset)
                    shards.setdefault(piece.name, []).append(shard)
                elif ndim:
                    zeros = (0,) * ndim
                    if ndim not in nothing:
                        nothing[ndim] = tensor[(slice(0),) * tensor.ndim].reshape(zeros)
                    elsewhere[piece.name] = Shard(nothing[ndim], piece.whole, zeros)
        self._shards = shards | {n: [s] for n, s in elsewhere.items() if n not in shards}
        self._padding = padding
        self._rows = unwrap(list(self._shards), list(self._shards.values()))

    def __getitem__(self, name: str) -> list[Shard]:
        return self._shards[name]

    def __iter__(self) -> Iterator[str]:
        self._follow_engine()
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def __repr__(self) -> str:
        return f"<weightsync.layouts.Targets for {len(self)} of the trainer's tensors>"
