"""Lists the tensors of a module or a mapping, quickly if nothing has changed since last time."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightsync import _native
from weightsync._errors import InvalidError
from weightsync._tensors import dtensor, fsdp
from weightsync._tensors.shards import FixedShards, Rows, ShardMapping, resolve, unwrap
from weightsync._tensors.source import Source
from weightsync._tensors.streams import PAGEABLE
from weightsync._tensors.values import Tensor, admit

Weights = Any
"""A `torch.nn.Module`, or a mapping from names to tensors, shards or lists of shards."""

Listing = tuple[list[str], list[Tensor]]


class ComputedWeights(Source, ABC):
    """Weights that exist only one at a time, as an iterator's, but can be sent again and again.

    Iterating may make collective calls, so `_check_producer` raises all that a rank finds alone.
    """

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[str, Any]]: ...

    @property
    @abstractmethod
    def tensors(self) -> list[tuple[Any, ...]]:
        """What this rank will give, as the argument of `publish` that has this name."""


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_listable(value: object) -> bool:
    return isinstance(value, Mapping) or is_module(value)


def overrides_saving(module: Any) -> bool:
    base = sys.modules["torch"].nn.Module
    return bool(
        not vars(module).keys().isdisjoint(("state_dict", "_save_to_state_dict"))
        or type(module).state_dict is not base.state_dict
        or type(module)._save_to_state_dict is not base._save_to_state_dict
    )


def only_renames(hook: Any) -> bool:
    """Activation checkpointing takes its wrapper out of the names. Any other hook may compute."""
    return (
        getattr(hook, "__module__", None)
        == "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
    )


def hooks_made() -> int:
    """It rises whenever a hook of any kind is registered."""
    return int(sys.modules["torch"].utils.hooks.RemovableHandle.next_id)


def _saved_tensors(module: Any, writable: bool) -> Listing:
    """What `state_dict` gives, without extra state."""
    state = {
        name: value
        for name, value in module.state_dict(keep_vars=True).items()
        if name.rpartition(".")[2] != "_extra_state"
    }
    if writable:
        _check_own_memory(module, state)
    return list(state), list(state.values())


def _storage_address(tensor: Tensor) -> int:
    local = tensor.to_local() if isinstance(tensor, dtensor.loaded_type()) else tensor
    return int(local.untyped_storage().data_ptr())


def _check_own_memory(module: Any, state: Mapping[str, Tensor]) -> None:
    """Writing to a copy that a hook made would succeed, and change nothing in the module."""
    own = [*module.parameters(), *module.buffers()]
    identities = set(map(id, own))
    others = {name: value for name, value in state.items() if id(value) not in identities}
    if not others:
        return
    storages = set(map(_storage_address, own))
    for name, value in others.items():
        if not hasattr(value, "untyped_storage") or _storage_address(value) not in storages:
            raise InvalidError(
                f"the module's state_dict gives a copy for {name!r}, which cannot be written in "
                "place; use load, or pass a mapping of the real tensors"
            )


def only_reshards(hook: Any) -> bool:
    """FSDP2 may leave gathered copies in a module after a forward pass. This hook of its own puts
    the shards back, with no collective call, and ignores its arguments."""
    return getattr(hook, "__name__", "") == "to_sharded_hook" and hook.__module__.startswith(
        "torch.distributed."
    )


class _ModuleTree:
    """The names of a module's tensors, as `state_dict` has them, for as long as they are valid."""

    def __init__(self, root: Any, writable: bool) -> None:
        self._root = weakref.ref(root)
        self._cache = _native.ModuleCache()
        self._names: list[str] = []
        self._picks: list[int] | None = None
        self._is_watched = True
        self._has_hooks = False
        self._hooks_made = hooks_made()
        hooks = {id(h): h for m in root.modules() for h in m._state_dict_pre_hooks.values()}
        self._reshards = [weakref.ref(hook) for hook in hooks.values() if only_reshards(hook)]
        self._reshard()
        self._walk(root, "")
        if self._is_watched and self._has_hooks:
            self._follow_renaming(root, writable)

    def _reshard(self) -> None:
        for reference in self._reshards:
            if hook := reference():
                hook()

    def _walk(self, module: Any, prefix: str) -> None:
        members = self._cache.add(module)
        if (
            members is None
            or overrides_saving(module)
            or not all(map(only_reshards, module._state_dict_pre_hooks.values()))
            or not all(map(only_renames, module._state_dict_hooks.values()))
        ):
            self._is_watched = False
            return
        self._has_hooks = self._has_hooks or bool(module._state_dict_hooks)
        tensors, children = members
        self._names += [prefix + key for key in tensors]
        for key in children:
            self._walk(module._modules[key], f"{prefix}{key}.")

    def _follow_renaming(self, root: Any, writable: bool) -> None:
        names, saved = _saved_tensors(root, writable)
        tensors = self._cache.tensors(root, False) or []
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        self._is_watched = all(id(tensor) in positions for tensor in saved)
        if self._is_watched:
            self._names, self._picks = names, [positions[id(tensor)] for tensor in saved]

    def listing(self, root: Any) -> Listing | None:
        """None if this is not, or is no longer, the tree under `root`."""
        if not self._is_watched or self._root() is not root:
            return None
        self._reshard()
        made = hooks_made()
        tensors = self._cache.tensors(root, self._has_hooks or made != self._hooks_made)
        if tensors is None:
            return None
        self._hooks_made = made
        return self._names, tensors if self._picks is None else [tensors[i] for i in self._picks]


class TensorTable(NamedTuple):
    """Some weights as the library sees them. Keep it for as long as the table is used."""

    table: _native.Table
    probe: _native.Table
    """Of `rows`. `table` may have several views of each, under other names."""
    rows: Rows
    owners: list[Any]
    """They keep the memory alive, even if a tensor is given other memory."""
    place: int
    wrappers: list[Any]
    """The values as they were given, if any is not a plain tensor."""


class _LastRead(NamedTuple):
    table: _native.Table
    probe: _native.Table
    regions: list[Any] | None
    """None if every value is a plain tensor."""
    place: int


class WeightsReader:
    """Remembers the views of the weights that it last read, but keeps none of them alive."""

    def __init__(self, *, writable: bool, alone: bool = False) -> None:
        """`alone` says that no other rank gives the rest of a DTensor, though it is needed."""
        self._writable = writable
        self._alone = alone
        self._tree: _ModuleTree | None = None
        self._keys: list[str] = []
        """Of the last mapping."""
        self._last: _LastRead | None = None
        self._fsdp_modules: tuple[_native.Table, list[Any]] | None = None

    def listing(self, weights: Weights) -> Listing:
        if isinstance(weights, Mapping):
            values = _native.values_by_names(weights, self._keys) if type(weights) is dict else None
            if values is None:
                self._keys, values = list(weights), list(weights.values())
            return self._keys, values
        if not is_module(weights):
            raise InvalidError(
                "expected a torch.nn.Module or a mapping from names to tensors, "
                f"not a {type(weights).__name__}; give the module itself, or its state_dict()"
            )
        found = self._tree.listing(weights) if self._tree else None
        if found is None:
            self._tree = _ModuleTree(weights, self._writable)
            found = self._tree.listing(weights)
        return found or _saved_tensors(weights, self._writable)

    def read(self, weights: Weights, *, is_kept: bool = False) -> TensorTable:
        """Gives the same table as last time if no tensor has moved.

        If the caller says that the last table's memory `is_kept`, that table comes with no owners.
        """
        if isinstance(weights, FixedShards) and self._writable:
            views: TensorTable = weights._views or self._read_rows(weights._current_rows(True), [])
            weights._views = views
            return views
        if isinstance(weights, ShardMapping):
            return self._read_rows(*weights._rows_and_wrappers(self._writable), is_kept)
        if isinstance(weights, ComputedWeights):
            # They can be registered, but have no memory that a consumer could map.
            return self._read_rows(Rows([], [], []), [], is_kept)
        names, values = self.listing(weights)
        if self._last and self._last.regions is None:
            found = self._repeat(Rows(names, values, []), [], is_kept)
            if found:
                return found
        views = self._read_rows(unwrap(names, values), values, is_kept)
        if self._writable and views.wrappers and isinstance(weights, Mapping):
            self._reshard(views)
        return views

    def _reshard(self, views: TensorTable) -> None:
        """Otherwise FSDP2 would go on computing with what it has gathered of the old values."""
        if self._fsdp_modules is None or self._fsdp_modules[0] is not views.table:
            self._fsdp_modules = views.table, fsdp.modules_of(views.rows.tensors)
        fsdp.reshard(self._fsdp_modules[1])

    def has_moved(self, weights: Weights, views: TensorTable) -> bool:
        """Whether a tensor has been replaced, or given other memory, since `views` were read."""
        if isinstance(weights, ShardMapping):
            names, tensors, _ = weights._current_rows(False)
        else:
            names, tensors = self.listing(weights)
            if views.wrappers:
                names, tensors, _ = unwrap(names, tensors)
        if views.probe.matches(names, tensors):
            return False
        admitted = [admit(name, each, False)[0] for name, each in zip(names, tensors, strict=True)]
        return views.probe.hold(names, admitted) is None

    def _repeat(self, rows: Rows, wrappers: list[Any], is_kept: bool) -> TensorTable | None:
        assert self._last
        table, probe, _, place = self._last
        if is_kept:
            owners: list[Any] | None = [] if probe.matches(rows.names, rows.tensors) else None
        else:
            owners = probe.hold(rows.names, rows.tensors)
        return None if owners is None else TensorTable(table, probe, rows, owners, place, wrappers)

    def _read_rows(self, rows: Rows, values: list[Any], is_kept: bool = False) -> TensorTable:
        names, tensors, regions = rows
        if self._last and self._last.regions == regions:
            found = self._repeat(rows, values, is_kept)
            if found:
                return found
        pairs = zip(names, tensors, strict=True)
        admitted = [admit(name, tensor, self._writable) for name, tensor in pairs]
        tensors = [tensor for tensor, _ in admitted]
        place = max((place for _, place in admitted), default=PAGEABLE)
        no_regions: list[Any] = [None] * len(names)
        table = probe = _native.Table(names, tensors, no_regions, self._writable)
        is_plain = regions == no_regions
        if not is_plain:
            shards = resolve(Rows(names, tensors, regions), self._alone)
            table = _native.Table(shards.names, shards.tensors, shards.regions, self._writable)
        self._last = _LastRead(table, probe, None if is_plain else regions, place)
        found = self._repeat(Rows(names, tensors, regions), [] if is_plain else values, False)
        if found is None:
            raise InvalidError("another thread gave a tensor other memory while it was being read")
        return found
