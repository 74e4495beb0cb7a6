"""Knows the modules that only wrap another. It goes by names, so that it imports none of them."""

from __future__ import annotations

from functools import cache
from typing import Any

from weightsync._tensors.weights import only_renames, only_reshards, overrides_saving

# Each class, and the child whose tensors it passes on.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}


@cache
def _names_of(kind: type) -> frozenset[str]:
    return frozenset(ancestor.__name__ for ancestor in kind.__mro__)


def class_names(module: Any) -> frozenset[str]:
    """Of its class, and of all that this derives from."""
    kind: type = type(module)
    return _names_of(kind)


def own_class(module: Any) -> type:
    """FSDP2 and `replicate` give a module a class that they derive from its own."""
    added = {"FSDPModule", "DDP"}
    ancestors = (kind for kind in type(module).__mro__ if added.isdisjoint(_names_of(kind)))
    return next(kind for kind in ancestors if "Module" in _names_of(kind))


def wrapped_key(module: Any) -> str | None:
    """The child that it wraps, if it is a wrapper."""
    return next((_WRAPPERS[name] for name in class_names(module) & _WRAPPERS.keys()), None)


def is_fsdp1(module: Any) -> bool:
    return "FullyShardedDataParallel" in class_names(module)


def is_fsdp2(module: Any) -> bool:
    return "FSDPModule" in class_names(module)


def is_transformers_model(module: Any) -> bool:
    return "PreTrainedModel" in class_names(module)


def saves_itself(module: Any) -> bool:
    """Whether only its `state_dict` can tell what its checkpoint has."""
    return wrapped_key(module) is None and (
        overrides_saving(module)
        or not all(map(only_reshards, module._state_dict_pre_hooks.values()))
        or not all(map(only_renames, module._state_dict_hooks.values()))
    )
