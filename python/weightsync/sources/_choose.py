"""The public calls, which check their arguments and choose a source."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from weightsync._errors import InvalidError
from weightsync._tensors.weights import is_module
from weightsync.layouts._layout import Patterns, _matcher
from weightsync.sources._checkpoint import current
from weightsync.sources._lora.adapter import AdapterSource
from weightsync.sources._lora.merge import MergedSource
from weightsync.sources._megatron import is_megatron, megatron
from weightsync.sources._megatron.source import MegatronSource
from weightsync.sources._model import ModelSource


def _checked(model: Any, ignore: Patterns) -> tuple[str, ...]:
    if not is_module(model):
        raise InvalidError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    listed = ignore.split(",") if isinstance(ignore, str) else ignore
    patterns = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    if not all(isinstance(each, str) for each in patterns):
        raise InvalidError(f"ignore must be names or shell patterns, not {ignore!r}")
    return tuple(filter(None, map(str.strip, patterns)))


def _check_all_match(model: Any, patterns: tuple[str, ...]) -> None:
    for pattern in patterns:
        if not any(map(_matcher([pattern]), current(model, patterns)[0].all_names)):
            raise InvalidError(
                f"{pattern!r} in ignore= matches none of this rank's tensors; correct or remove "
                'it. A pattern must match a whole name, as "v_head.*" does'
            )


def is_model(value: object) -> bool:
    """A module, or the list of a rank's virtual pipeline stages of Megatron's."""
    return is_module(value) or is_megatron(value)


def check_rounding(weights: object, setting: Callable[[str], str]) -> None:
    """A producer's check of a source, for a caller that needs it earlier or passes an iterator."""
    if isinstance(weights, ModelSource | MergedSource | MegatronSource):
        weights._check_producer(setting)


def source_without(model: Any, patterns: tuple[str, ...]) -> ModelSource | MergedSource:
    """As `from_model`, for patterns that are not the user's, and so need not match anything."""
    checkpoint, _ = current(model, patterns)
    return (MergedSource if checkpoint.tree.peft_layers else ModelSource)(model, patterns)


def from_model(
    model: Any, *, ignore: Patterns = (), config: Any = None
) -> ModelSource | MergedSource | MegatronSource:
    """This rank's part of a model under its checkpoint's names, with any LoRA merged.

    `publish`, `register` and a driver take the result, which follows the model as it changes.
    `ignore` has names or shell patterns of tensors to leave out, such as "v_head.*". A model of
    Megatron's goes to `megatron`, and needs the checkpoint's `config`, which it does not know.
    """
    if is_megatron(model):
        if config is None or ignore:
            raise InvalidError(
                "a Megatron model does not know its checkpoint; pass sources.megatron(model, "
                "config) with that one's config of transformers, and leave tensors out with rules="
            )
        return megatron(model, config)
    patterns = _checked(model, ignore)
    _check_all_match(model, patterns)
    return source_without(model, patterns)


def lora_adapter(model: Any, name: str, *, ignore: Patterns = ()) -> AdapterSource:
    """Only the active LoRA of a PEFT model. A driver has the engines serve it as `name`.

    `ignore` has names or shell patterns of other trained tensors that the engines do without.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidError(f"an adapter's name is printable text, not {name!r}")
    patterns = _checked(model, ignore)
    _check_all_match(model, patterns)
    return AdapterSource(model, name, patterns)
