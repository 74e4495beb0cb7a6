"""Recognises Megatron's models, and finds them inside their wrappers."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.weights import is_module

_HOOK = "DistributedDataParallel._make_forward_pre_hook."


def wrapped_modules(chunk: Any) -> list[Any]:
    """The wrappers from the outside in, such as DDP and Float16Module, and then the model."""
    found = [chunk]
    while found[-1]._modules.keys() in ({"module"}, {"_orig_mod"}):
        found += found[-1].children()
    return found


def data_parallel_wrapper(chunk: Any) -> Any:
    """Megatron's DistributedDataParallel around the model, or None."""
    modules = wrapped_modules(chunk)
    for module in modules:
        if hasattr(module, "expert_parallel_bucket_groups"):
            return module
    # The caller may have unwrapped the model, and then only this hook leads back.
    for hook in modules[-1]._forward_pre_hooks.values():
        if getattr(hook, "__qualname__", "").startswith(_HOOK):
            return inspect.getclosurevars(hook).nonlocals["self"]
    return None


def buffer_addresses(chunk: Any) -> set[int]:
    """Of the storages in which that wrapper keeps the parameters for a distributed optimiser."""
    wrapper = data_parallel_wrapper(chunk)
    buffers = [] if wrapper is None else [*wrapper.buffers, *wrapper.expert_parallel_buffers]
    flat = (each.param_data for each in buffers if each.param_data is not None)
    return {each.untyped_storage().data_ptr() for each in flat}


def _listed(model: Any) -> list[Any]:
    """With virtual pipeline stages, a rank's model is a list of chunks."""
    return list(model) if isinstance(model, list | tuple) else [model]


def is_megatron(model: object) -> bool:
    """Whether it is a module of Megatron's or a list of them, with or without wrappers."""
    defined = sys.modules.get("megatron.core.transformer.module")
    if defined is None or not (chunks := _listed(model)):
        return False
    return all(
        is_module(chunk) and isinstance(wrapped_modules(chunk)[-1], defined.MegatronModule)
        for chunk in chunks
    )


def checked_chunks(model: Any) -> list[Any]:
    if not is_megatron(model):
        raise InvalidError(
            "expected a model of Megatron Core, such as a GPTModel, or the list of a rank's "
            f"virtual pipeline stages, not a {type(model).__name__}"
        )
    chunks = _listed(model)
    for module in (each for chunk in chunks for each in wrapped_modules(chunk)):
        kind = type(module).__name__
        if "FullySharded" in kind or "FSDP" in kind:
            raise UnsupportedError(
                f"the model is inside a {kind}, whose shards Megatron describes only by gathering "
                "them; use Megatron's DistributedDataParallel with the distributed optimizer"
            )
    return chunks
