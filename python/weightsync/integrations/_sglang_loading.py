"""Feeds an update to an SGLang model's loader, and finds out whether that took it.

SGLang's loaders pass over names that they do not know, and do not tell what they loaded. The old
weights would then be served as the new version.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from weightsync._errors import MismatchError
from weightsync._update import Update

_PACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
# Exact in every dtype. One FP8 or integer weight may well have this value, but not eight in a row.
_MARK = 96
_MARK_LENGTH = 8

_NO_NORMS = (
    "SGLang's loader found none of the model's norms, such as {}; "
    "send the checkpoint's names, or declare the update partial"
)
_NO_EXPERTS = (
    "SGLang's loader found none of the model's experts, such as {}; "
    "set unpack_experts=True if its checkpoints have tensors for each expert, and only then"
)


def _start_of(parameter: Any) -> Any:
    return parameter.data[(0,) * (parameter.ndim - 1)][:_MARK_LENGTH]


@contextmanager
def _expecting_any(parameters: Mapping[str, Any], complaint: str) -> Iterator[None]:
    """Raises unless the block loads one of them. They are marked to find out."""
    originals = {name: _start_of(each).clone() for name, each in parameters.items()}
    for each in parameters.values():
        _start_of(each).fill_(_MARK)
    try:
        yield
    finally:
        left = [name for name in originals if _start_of(parameters[name]).float().eq(_MARK).all()]
        for name in left:
            _start_of(parameters[name]).copy_(originals[name])
    if left and len(left) == len(parameters):
        raise MismatchError(complaint.format(left[0]))


def _parameters(model: Any, word: str, ndim: int) -> dict[str, Any]:
    found = model.named_parameters()
    return {
        name: each for name, each in found if word in name and each.ndim == ndim and each.numel()
    }


def _unpacked(packed: re.Match[str], tensor: Any) -> Iterator[tuple[str, Any]]:
    prefix, kind, suffix = packed.groups("")
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    if tensor.ndim != 3 or tensor.shape[1] % len(parts):
        raise MismatchError(f"{packed.string} {list(tensor.shape)} cannot be cut into experts")
    for number, expert in enumerate(tensor):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{prefix}.{number}.{part}.weight{suffix}", matrix


def _each_tensor(update: Update) -> Iterator[tuple[str, Any]]:
    is_empty = True
    # Not borrowed: some loaders hold a tensor until its partner comes, or copy on other threads.
    for batch in update.batches():
        is_empty = False
        yield from batch
        # The next batch can then have this one's memory.
        del batch
    if is_empty:
        raise MismatchError(f"version {update.version} has no tensors")


def load_update(model: Any, update: Update, unpack_experts: bool) -> None:
    def tensors(checks: ExitStack) -> Iterator[tuple[str, Any]]:
        expects_experts = False
        for name, tensor in _each_tensor(update):
            packed = _PACKED_EXPERTS.fullmatch(name)
            if packed and not expects_experts:
                expects_experts = True
                checks.enter_context(_expecting_any(_parameters(model, "experts", 3), _NO_EXPERTS))
            yield from _unpacked(packed, tensor) if packed and unpack_experts else [(name, tensor)]
            del tensor

    with ExitStack() as checks:
        if not update.partial:
            checks.enter_context(_expecting_any(_parameters(model, "norm", 1), _NO_NORMS))
        # In one call, as from a checkpoint: a loader may fuse tensors only within a call.
        model.load_weights(tensors(checks))
