"""The words in which an update is refused."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from weightsync._consumer.update import TensorInfo
from weightsync._errors import MismatchError, reason_for_peer

if TYPE_CHECKING:
    from weightsync._recorder.model_state import Weight

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|^module|^base_model)\."
)
_ADAPTERS = re.compile(r"\.(base_layer|lora_\w+)\.")
_PACKED_EXPERTS = re.compile(r"\.experts\.(gate_up_proj|down_proj)$")
_LAYER = re.compile(r"\.layers\.\d+\.")
_OTHER_MODEL = (
    "check that the engine runs the trainer's model, and send the names, shapes and dtypes of its "
    "checkpoint"
)
_LONGEST_QUOTE = 200
_MOST_NAMES = 3


def some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _nearest(name: str, others: Sequence[str]) -> str | None:
    # Comparing is slow, and those with the same numbers are of the same layer and expert.
    numbers = re.findall(r"\.\d+\.", name)
    related = [other for other in others if re.findall(r"\.\d+\.", other) == numbers]
    return next(iter(difflib.get_close_matches(name, related or others[:500], 1, 0.5)), None)


def _remedy_for_name(name: str) -> str | None:
    if _ADAPTERS.search(name):
        return "merge the LoRA adapter into the weights, and send them under the checkpoint's names"
    if wrapper := _WRAPPERS.search(name):
        return f'"{wrapper[1]}" comes from a wrapper, so send the names without it'
    if _PACKED_EXPERTS.search(name):
        return "send each expert as its checkpoints have it, or for SGLang set unpack_experts=True"
    if name.endswith("_scale_inv"):
        return "fp8= on the trainer needs an engine with block FP8 in that layer"
    return None


def _advice_on(name: str, weights: Sequence[str], otherwise: str) -> str:
    nearest = _nearest(name, weights)
    hint = f"the engine's nearest name is {nearest}; " if nearest and nearest != name else ""
    return hint + (_remedy_for_name(name) or otherwise)


def loader_failure(
    last: TensorInfo | None,
    tensors: Sequence[TensorInfo],
    error: Exception,
    weights: Sequence[Weight],
) -> MismatchError:
    """Loaders mostly fail by a bare assertion that names no tensor, or list every name.

    `last` is the one of `tensors` that the loader took last.
    """
    shapes = {weight.name: list(weight.tensor.shape) for weight in weights}
    reason = reason_for_peer(error).decode()
    if len(reason) > _LONGEST_QUOTE:
        reason = reason[:_LONGEST_QUOTE] + "..."
    remedy = _OTHER_MODEL
    if re.search(r"\bmeta\b", reason):
        remedy = "a loader that needs values, as for numpy() or a mask, cannot be recorded"
    elif last and last.name in shapes:
        remedy = f"this worker holds it as {shapes[last.name]}; {remedy}"
    elif last and last != tensors[0] and not _LAYER.search(last.name):
        # The tensors before it have loaded, so it may be a further head on the same model.
        remedy += ", or leave it out if the engine lacks that part"
    if last is None:
        return MismatchError(
            f"the engine's loader fails after the last tensor ({reason}); {remedy}"
        )
    return MismatchError(
        f"the engine's loader fails at {last.name} {list(last.shape)} ({reason}); "
        + _advice_on(last.name, list(shapes), remedy)
    )


def gaps(
    unwritten: Sequence[str], missing: Sequence[str], unused: Sequence[str], uses_any: bool
) -> str:
    """`unwritten` are the engine's names, and `missing` some of the checkpoint's, if known."""
    if not missing:
        return (
            f"the update fills only a part of the engine's {some(unwritten)}; "
            "check that the trainer and the engine have the same configuration"
        )
    nearest = _nearest(missing[0], unused)
    remedy = (
        "check that the engine runs the trainer's model, and then send every tensor of the "
        "checkpoint, buffers too, or list in ignore= the engine's weights that should stay as "
        "they are"
        if uses_any
        else _OTHER_MODEL
    )
    if nearest and nearest != missing[0]:
        remedy = f"the nearest name that this worker does not use is {nearest}; " + (
            _remedy_for_name(nearest) or remedy
        )
    lacking = ", ".join(missing[:_MOST_NAMES]) + (" and more" if missing[_MOST_NAMES:] else "")
    return (
        f"the update lacks {lacking}, so the engine's {some(unwritten)} would not be "
        f"written whole; {remedy}"
    )


def unused(names: Sequence[str], is_cut: bool, weights: Sequence[str]) -> MismatchError:
    if is_cut:
        return MismatchError(
            f"the engine reads only a part of {some(names)}; "
            "check that the trainer and the engine have the same configuration"
        )
    remedy = "leave it out, or list it in spare= if the engine computes the same without it"
    return MismatchError(
        f"the engine has no use for {some(names)}; {_advice_on(names[0], weights, remedy)}"
    )


def spoilt(names: Sequence[str]) -> MismatchError:
    return MismatchError(
        f"ignore= leaves out {some(names)}, which an update that failed may have overwritten; "
        "send that once, or let the engine load its checkpoint again"
    )


def untied(name: str, other: str) -> MismatchError:
    return MismatchError(
        f"the engine ties {name} to {other}, but the update has different values for them; "
        "tie them in the trainer, or set tie_word_embeddings to false in the engine's config.json"
    )
