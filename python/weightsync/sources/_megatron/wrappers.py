"""Recognises Megatron's models, and finds them inside their wrappers."""

from __future__ import annotations

import sys
from typing import Any

from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.weights import is_module


def wrapped_modules(chunk: Any) -> list[Any]:
    """The wrappers from the outside in, such as DDP and Float16Module, and then the model."""
    found = [chunk]
    while found[-1]._modules.keys() in ({"module"}, {"_orig_mod"}):
        found += found[-1].children()
    return found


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
