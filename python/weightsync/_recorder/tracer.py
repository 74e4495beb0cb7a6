"""Watches PyTorch's operations during a dry run, and keeps them from writing to what exists."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from weightsync._checks import Sizes
from weightsync._recorder.filling import Filling
from weightsync._recorder.guesses import Guesses
from weightsync._recorder.origins import Copy, NotCopiesError, Origin, Part, copies_of
from weightsync._recorder.strides import View, storage_of, view_of

_aten = torch.ops.aten
# Smaller inputs, such as a table of experts, may steer the loader, so they are really read.
_MOST_BYTES_READ = 1 << 20

Effect = tuple[Any, ...]
"""Something that a loader does besides copying: a phrase, and then what tells it from others."""


@dataclass
class Trace:
    """What one run of a loader would have done."""

    copies: list[Copy] = field(default_factory=list)
    fills: list[tuple[View, Any]] = field(default_factory=list)
    computed: list[tuple[View, Origin]] = field(default_factory=list)
    """The other writes to the model's weights."""
    reasons: dict[str, str] = field(default_factory=dict)
    """What the loader does with each tensor that it does not merely copy."""
    ends: set[str] = field(default_factory=set)
    """Those of them whose last element it uses."""
    consulted: set[int] = field(default_factory=set)
    """The storages outside the checkpoint whose values it reads, such as a table of experts."""
    rests_on_guess: bool = False
    """With real values, the loader might make other copies."""
    writers: dict[int, set[str]] = field(default_factory=dict)
    """For each storage, the tensors that go into it, even if this worker's part is empty."""
    effects: Counter[Effect] = field(default_factory=Counter)
    causes: dict[Effect, Iterable[int]] = field(default_factory=dict)
    """The storages whose loading may be what brings each effect about."""

    def note(self, effect: Effect, causes: Iterable[int]) -> None:
        self.effects[effect] += 1
        self.causes[effect] = causes


@cache
def _is_composite(operation: Any) -> bool:
    """Under inference mode these arrive whole, and `reshape` may be a view or a copy."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key))


@cache
def _is_view(operation: Any) -> bool:
    """A `reshape` that copies ends with `_unsafe_view`, which does not declare what it is."""
    is_undeclared = operation is _aten._unsafe_view.default
    return bool(operation.is_view or is_undeclared or torch.Tag.inplace_view in operation.tags)


@cache
def _reads_no_values(operation: Any) -> bool:
    name = operation.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_") or name == "lift_fresh")


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _written_by(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | keywords
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    return list(tensors_in([given.get(name) for name in names]))


def _without_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """`weights` are the storages of the model."""

    def __init__(self, weights: set[int], guesses: Guesses | None = None) -> None:
        super().__init__()
        self.trace = Trace()
        self.guesses = guesses or Guesses()
        self._weights = weights
        self._filling = Filling()
        self._origins: dict[int, Origin] = {}
        self._last_read: Origin | None = None
        """Of the number that `item` has given for the present tensor, if it has."""
        # The references keep a storage's number from being used again.
        self._temporaries: dict[int, StorageWeakRef] = {}

    def placeholder(self, name: str, dtype: Any, shape: Sizes) -> Any:
        """Stands for a tensor of the checkpoint."""
        self._last_read = None
        names, extent = frozenset([name]), prod(shape) * dtype.itemsize
        return self._make(Origin(names, shape=shape, dtype=dtype, ends=names, extent=extent))

    def _make(self, origin: Origin) -> Any:
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(origin.shape, dtype=origin.dtype, device="meta")
        self._adopt(tensor, origin)
        return tensor

    def _adopt(self, made: Any, origin: Origin | None, operation: Any = None) -> None:
        for tensor in tensors_in(made):
            storage = storage_of(tensor)
            if operation is None:
                self._filling.note_filled(storage)
            else:
                self._filling.note_made(operation, tensor)
            self._temporaries[storage] = StorageWeakRef(tensor.untyped_storage())
            if origin is not None:
                self._origins[storage] = origin

    def _read(self, tensors: Iterable[Any], how: str) -> Origin:
        """The origin of what is computed from them."""
        names: frozenset[str] = frozenset()
        ends: frozenset[str] = frozenset()
        reads: frozenset[int] = frozenset()
        has_gap = False
        for view in map(view_of, tensors):
            if origin := self._origins.get(view.storage):
                names, reads = names | origin.names, reads | origin.reads
                ends, has_gap = ends | origin.ends_in(view), has_gap or origin.has_gap
            elif view.storage in self._weights:
                reads |= {view.storage}
                self.trace.note(("reads it back", view), [view.storage])
        return Origin(names, reads, how, ends=ends, has_gap=has_gap)

    def _need_loader(self, origin: Origin, why: str) -> None:
        self.trace.ends |= origin.ends
        for name in origin.names:
            self.trace.reasons.setdefault(name, why)

    def keep(self, value: Any, how: str) -> Origin:
        """The loader hands these tensors to something that cannot be watched."""
        origin = self._read(tensors_in(value), how)
        self._need_loader(origin, how)
        return origin

    def note_kept(self) -> None:
        """After the loader has returned: whatever is still alive, it has put somewhere."""

        def alive() -> list[Origin]:
            named = ((key, each) for key, each in self._origins.items() if each.names)
            return [each for key, each in named if not self._temporaries[key].expired()]

        if any(each.names - self.trace.reasons.keys() for each in alive()):
            gc.collect()
            for origin in alive():
                self._need_loader(origin, "keeps it")

    def skip_kernel(self, arguments: Any) -> None:
        """In place of a launch that PyTorch does not see. Any temporary may be its output."""
        origin = self.keep(arguments, "runs a kernel on it")
        for tensor in tensors_in(arguments):
            if storage_of(tensor) in self._temporaries:
                self._adopt(tensor, origin)

    def replace(self, weight: Any, value: Any) -> None:
        """The loader puts `value` in the place of the weight's memory."""
        self._write(weight, self._read([value], "keeps it"))

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if _is_composite(operation):
            with self:
                return operation.decompose(*arguments, **keywords)
        if _reads_no_values(operation):
            made = operation(*arguments, **keywords)
            self._adopt(made, None, operation)
            return made
        if _is_view(operation):
            return operation(*arguments, **keywords)
        if operation is _aten.copy_.default and self._copy(*arguments[:2]):
            return arguments[0]
        if operation in (_aten.fill_.Scalar, _aten.zero_.default) and self._fill(*arguments):
            return arguments[0]
        if operation in (_aten._to_copy.default, _aten.clone.default):
            made = self._join([arguments[0]], 0, keywords.get("dtype"))
        else:
            made = self._join(*arguments) if operation is _aten.cat.default else None
        return self._compute(operation, arguments, keywords) if made is None else made

    def _copy(self, target: Any, source: Any) -> bool:
        """False unless it goes from the checkpoint to a weight."""
        into, origin = view_of(target), self._origins.get(storage_of(source))
        if into.storage not in self._weights or origin is None or origin.computed:
            return False
        try:
            expanded = source if source.shape == target.shape else source.expand(target.shape)
            self.trace.copies += copies_of(view_of(expanded), origin, into)
            self.trace.writers.setdefault(into.storage, set()).update(origin.names)
        except NotCopiesError as error:
            self._write(target, self._read([source], str(error)))
        return True

    def _fill(self, target: Any, value: Any = 0) -> bool:
        into = view_of(target)
        if into.storage in self._weights and self._last_read and into.count == value == 1:
            # Loaders copy a single number as `fill_(tensor.item())`.
            self._write(target, self._last_read)
            self._last_read = None
            self.guesses.numbers -= 1
        elif into.storage in self._weights and into.count:
            self.trace.fills.append((into, value))
        return into.storage in self._weights

    def _join(self, tensors: list[Any], dim: int = 0, dtype: Any = None) -> Any:
        """A copy of the tensors in a row, or None unless all are copies from the checkpoint."""
        parts: list[Part] = []
        shape = list(tensors[0].shape)
        reached = [0] * len(shape)
        for view in map(view_of, tensors):
            origin = self._origins.get(view.storage)
            if origin is None or origin.computed or view.dtype != tensors[0].dtype:
                return None
            parts.append(Part(tuple(reached), view, origin))
            if len(tensors) > 1:
                shape[dim] = view.shape[dim]
                if tuple(shape) != view.shape:
                    return None
                shape[dim] = reached[dim] = reached[dim] + view.shape[dim]
        names = frozenset().union(*(part.origin.names for part in parts))
        kind = dtype or tensors[0].dtype
        ends = frozenset().union(*(part.origin.ends_in(part.view) for part in parts))
        joined = Origin(names, shape=tuple(shape), dtype=kind, parts=tuple(parts), ends=ends)
        return self._make(replace(joined, extent=prod(shape) * kind.itemsize * (len(parts) == 1)))

    def _write(self, target: Any, origin: Origin) -> None:
        into = view_of(target)
        if into.storage in self._temporaries:
            self._origins[into.storage] = origin | self._origins.get(into.storage, origin)
            return
        self._need_loader(origin, origin.computed)
        self.trace.note(("computes other tensors from it", into), origin.reads | {into.storage})
        if into.storage in self._weights:
            self.trace.computed.append((into, origin))
            if origin.names:
                self.trace.writers.setdefault(into.storage, set()).update(origin.names)

    def _compute(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inputs = list(tensors_in((arguments, keywords)))
        written = _written_by(operation, arguments, keywords)
        is_copy = operation is _aten.copy_.default
        how = f"applies {operation.overloadpacket.__name__}"
        if is_copy:
            source = self._origins.get(storage_of(inputs[1]))
            how = (source and source.computed) or "pads or rebuilds it"
        origin = self._read(inputs[1:] if is_copy else inputs, how)
        sources = (each for each in inputs if not any(each is target for target in written))
        if any(self._filling.has_gap(view_of(each)) for each in sources):
            origin = replace(origin, has_gap=True)
        is_real = (
            not origin.names
            and not any(tensor.is_meta for tensor in inputs)
            and all(storage_of(tensor) in self._temporaries for tensor in written)
            and (not origin.reads or sum(tensor.nbytes for tensor in inputs) <= _MOST_BYTES_READ)
        )
        if is_real:
            made = operation(*arguments, **keywords)
            self.trace.consulted |= set(map(storage_of, inputs)) - self._temporaries.keys()
        elif operation in (_aten._local_scalar_dense.default, _aten.equal.default):
            self._need_loader(origin, "reads its values")
            if operation is _aten.equal.default or inputs[0].dtype == torch.bool:
                return self.guesses.test(True if operation is _aten.equal.default else None)
            self._last_read = replace(origin, computed="reads its values")
            return self.guesses.number()
        else:
            if is_copy:
                arguments[1].expand(arguments[0].shape)
            made = operation(
                *tree_map(_without_data, arguments), **tree_map(_without_data, keywords)
            )
        is_constant = is_real and not (origin.names or origin.reads)
        if not written:
            if torch.Tag.pointwise in operation.tags and isinstance(made, torch.Tensor):
                origin = replace(origin, extent=view_of(made).end)
            self._adopt(made, None if is_constant else origin, operation)
            return made
        for tensor in written:
            is_whole = self._filling.note_write(operation, tensor, inputs)
            if not is_constant:
                has_gap = not is_whole and storage_of(tensor) in self._weights
                self._write(tensor, replace(origin, has_gap=True) if has_gap else origin)
        return None if made is None else written[0] if len(written) == 1 else tuple(written)
