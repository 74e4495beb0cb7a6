"""Lists a model's tensors under the names that they would have with no wrapper around anything."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightsync import _native
from weightsync._errors import UnsupportedError
from weightsync._tensors.weights import hooks_made, only_reshards
from weightsync.sources import _flat, _gathered, _wrappers
from weightsync.sources._entries import Entry
from weightsync.sources._lora import peft


class Submodel(NamedTuple):
    """A model of transformers that lies in no other."""

    prefix: str
    models: list[tuple[str, Any]]
    """Itself and those in it, by their names within it."""
    entries: range


class Listing(NamedTuple):
    entries: list[Entry]
    submodels: list[Submodel]
    values: list[Any]


def _outermost_models(module: Any) -> Iterator[Any]:
    if _wrappers.is_transformers_model(module):
        yield module
        return
    for child in module.children():
        yield from _outermost_models(child)


def _saved_by(module: Any) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    return {key: each for key, each in state.items() if key.rpartition(".")[2] != "_extra_state"}


class Tree:
    """Gives the values of a model's tensors for as long as the model keeps its structure.

    It keeps no module and no tensor alive.
    """

    def __init__(self) -> None:
        self.peft_configs: dict[str, Any] = {}
        self.peft_layers: list[tuple[weakref.ref[Any], object]] = []
        self.has_merged_lora = False
        """Whether PEFT itself has added one to the weights."""
        self.lora_layers: list[Entry] = []
        """All tensors of the layers that have a LoRA, whether or not it is active."""
        self._cache = _native.ModuleCache()
        self._hooks_made = hooks_made()
        self._reshards: list[weakref.ref[Any]] = []
        self._fsdp2_modules: list[weakref.ref[Any]] = []
        self._fsdp1_handles: list[weakref.ref[Any]] = []
        """Those whose shards are read."""
        self._fsdp1_gathered: list[tuple[weakref.ref[Any], bool]] = []
        self._zero3_gathered: list[tuple[int, bool]] = []
        """By position among the values."""
        self._savers: list[tuple[weakref.ref[Any], list[str]]] = []
        self._types: list[type] = []

    def _reshard(self) -> None:
        for reference in self._fsdp2_modules:
            if (module := reference()) is not None:
                _gathered.check_fsdp2(module)
        for reference in self._reshards:
            if hook := reference():
                hook()

    def values(self, root: Any) -> list[Any] | None:
        """None once the entries no longer hold."""
        made = hooks_made()
        checks_hooks = bool(self._savers) or made != self._hooks_made
        values = self._cache.tensors(root, checks_hooks)
        if values is None:
            # FSDP2 may have left gathered copies in the place of its shards.
            self._reshard()
            values = self._cache.tensors(root, checks_hooks)
        if values is None or any(peft.state_of(ref()) != old for ref, old in self.peft_layers):
            return None
        if any(_gathered.by_fsdp1(ref()) != old for ref, old in self._fsdp1_gathered):
            return None
        self._hooks_made = made
        values += [_flat.fsdp1_shard(handle()) for handle in self._fsdp1_handles]
        for saver, keys in self._savers:
            saved = _saved_by(saver())
            if list(saved) != keys:
                return None
            values += saved.values()
        if list(map(type, values)) != self._types:
            return None
        is_same = all(_gathered.by_zero3(values[at]) == old for at, old in self._zero3_gathered)
        return values if is_same else None


class _Walk:
    """Fills a tree. Its values are the modules' own, then FSDP1's, then those of `state_dict`s."""

    def __init__(self, tree: Tree, root: Any) -> None:
        self._tree = tree
        self._own: dict[Any, dict[str, Entry] | None] = {}
        """None for a module that keeps its tensors in some other way, as a scripted one does."""
        self._values: list[Any] = []
        self._submodels: list[Submodel] = []
        self._open: Submodel | None = None
        modules = list(root.modules())
        hooks = {id(h): h for each in modules for h in each._state_dict_pre_hooks.values()}
        tree._reshards = [weakref.ref(hook) for hook in hooks.values() if only_reshards(hook)]
        tree._fsdp2_modules = list(map(weakref.ref, filter(_wrappers.is_fsdp2, modules)))
        tree._reshard()
        self._add_to_cache(root)
        for module in filter(_wrappers.is_fsdp1, modules):
            self._add_flat(module._handle)
        # Beside a value head, the one that generates is what the engine has a checkpoint of.
        generating = [each for each in _outermost_models(root) if each.can_generate()]
        self._policy = generating[0] if len(generating) == 1 else None
        entries: list[Entry] = []
        self._name(root, "", entries)
        tree._types = list(map(type, self._values))
        tree._zero3_gathered = [
            (position, _gathered.by_zero3(value))
            for position, value in enumerate(self._values)
            if hasattr(value, "ds_tensor")
        ]
        self.listing = Listing(entries, self._submodels, self._values)

    def _entry(self, key: str, value: Any) -> Entry:
        self._values.append(value)
        return Entry(key, len(self._values) - 1)

    def _add_to_cache(self, module: Any) -> None:
        if module in self._own:
            return
        members = self._tree._cache.add(module)
        if members is None:
            self._own[module] = None
            return
        keys, children = members
        tensors = dict(module._parameters.items()) | module._buffers
        self._own[module] = {key: self._entry(key, tensors[key]) for key in keys}
        for key in children:
            self._add_to_cache(module._modules[key])

    def _add_flat(self, handle: Any) -> None:
        if handle is None:
            return
        is_gathered = _gathered.by_fsdp1(handle)
        self._tree._fsdp1_gathered.append((weakref.ref(handle), is_gathered))
        if is_gathered:
            return
        self._tree._fsdp1_handles.append(weakref.ref(handle))
        shard = self._entry("", _flat.fsdp1_shard(handle))
        for module, key, held in _flat.fsdp1_ranges(handle):
            own = self._own[module]
            if own is not None:
                own[key] = shard._replace(name=key, flat=held)

    def _named(self, prefix: str, entry: Entry) -> Entry:
        name = prefix + entry.name
        held = entry.flat or _flat.zero3_range(name, self._values[entry.position])
        return entry._replace(name=name, flat=held)

    def _name(self, module: Any, prefix: str, entries: list[Entry]) -> None:
        self._tree.peft_configs |= peft.configs_of(module)
        if not _wrappers.is_transformers_model(module):
            self._name_members(module, prefix, entries)
        elif self._open is not None:
            self._open.models.append((prefix.removeprefix(self._open.prefix)[:-1], module))
            self._name_members(module, prefix, entries)
        else:
            prefix, first = "" if module is self._policy else prefix, len(entries)
            self._open = opened = Submodel(prefix, [("", module)], range(0))
            self._name_members(module, prefix, entries)
            self._submodels.append(opened._replace(entries=range(first, len(entries))))
            self._open = None

    def _name_members(self, module: Any, prefix: str, entries: list[Entry]) -> None:
        own = self._own[module]
        if peft.is_layer(module):
            self._name_peft_layer(module, prefix, entries)
        elif own is None or (_wrappers.saves_itself(module) and not self._holds_policy(module)):
            self._name_saved(module, prefix, entries)
        else:
            entries += [self._named(prefix, own[key]) for key in own if key != "_flat_param"]
            wrapped = _wrappers.wrapped_key(module)
            for key, child in module._modules.items():
                if child is not None:
                    self._name(child, prefix if key == wrapped else f"{prefix}{key}.", entries)

    def _holds_policy(self, module: Any) -> bool:
        return self._open is None and self._policy in module.modules()

    def _name_saved(self, module: Any, prefix: str, entries: list[Entry]) -> None:
        if any(_wrappers.is_fsdp1(each) or peft.is_layer(each) for each in module.modules()):
            raise UnsupportedError(
                f"the module {prefix[:-1] or type(module).__name__!r} has a state_dict or a hook "
                "of its own around layers of FSDP1 or PEFT, so its checkpoint's names are not "
                "known; remove that, or pass a mapping of the tensors"
            )
        saved = _saved_by(module)
        self._tree._savers.append((weakref.ref(module), list(saved)))
        for key, value in saved.items():
            name = ".".join(part for part in key.split(".") if part != "_orig_mod")
            entries.append(self._named(prefix, self._entry(name, value)))

    def _name_peft_layer(self, layer: Any, prefix: str, entries: list[Entry]) -> None:
        def entries_of(key: str) -> dict[str, Entry]:
            found: list[Entry] = []
            self._name(layer._modules[key], f"{prefix}{key}.", found)
            self._tree.lora_layers += found
            return {each.name.removeprefix(f"{prefix}{key}."): each for each in found}

        self._tree.peft_layers.append((weakref.ref(layer), peft.state_of(layer)))
        if "AuxiliaryTrainingWrapper" in _wrappers.class_names(layer):
            self._name(peft.active_copy(prefix[:-1], layer), prefix, entries)
            return
        self._tree.has_merged_lora |= bool(layer.merged_adapters)
        loras, first = peft.loras_of(prefix[:-1], layer, entries_of), len(entries)
        self._name(layer._modules["base_layer"], prefix, entries)
        self._tree.lora_layers += entries[first:]
        rows = {entries[row].name: row for row in range(first, len(entries))}
        for attribute, lora in loras:
            if (row := rows.get(prefix + attribute)) is None:
                raise UnsupportedError(
                    f"the LoRA of {prefix[:-1]!r} changes its {attribute}, but the layer has none, "
                    "so no checkpoint can hold the result; train without lora_bias"
                )
            entries[row] = entries[row]._replace(loras=(*entries[row].loras, lora))


def walk(root: Any) -> tuple[Tree, Listing]:
    """It makes no collective call."""
    tree = Tree()
    return tree, _Walk(tree, root).listing
