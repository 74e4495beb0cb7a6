"""The source of a model with a LoRA, which it merges into copies of one tensor at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from weightsync import _native
from weightsync._checks import Sizes
from weightsync._errors import UnsupportedError
from weightsync._tensors.shards import address_of
from weightsync._tensors.values import Tensor, torch_dtypes
from weightsync._tensors.weight_changes import StepCheck, has_other_threads
from weightsync._tensors.weights import ComputedWeights
from weightsync.sources._checkpoint import Checkpoint, current
from weightsync.sources._entries import Box, Entry, Lora
from weightsync.sources._lora import dora
from weightsync.sources._lora.factors import check_all_agree, check_all_take_part, whole_factors

# The most elements of a product that exist in float32 at once.
_STEP_ELEMENTS = 32 << 20


class _Addition(NamedTuple):
    """One adapter of a weight, with its whole factors."""

    lora: Lora
    factors: list[Tensor]
    scales: Tensor | None
    """Of a DoRA."""


def _check_mergeable(entry: Entry, values: list[Any]) -> None:
    dtype = values[entry.position].dtype
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise UnsupportedError(
            f"{entry.name!r} is quantised, as {dtype}, so its LoRA cannot be merged into it; send "
            "only the adapter, with sources.lora_adapter"
        )


def _operands(lora: Lora, factors: list[Tensor], whole: Sizes) -> tuple[Tensor, Tensor]:
    """Two matrices, or stacks of them, whose product has the weight's shape."""
    a, b = factors
    if lora.form == "experts":
        a, b = a.unflatten(0, (whole[0], -1)), b.unflatten(1, (-1, whole[0])).permute(2, 0, 1)
    return (a.mT, b.mT) if lora.is_transposed else (b, a)


def _add_product(weight: Tensor, left: Tensor, right: Tensor, scaling: float, out: Tensor) -> None:
    """It rounds once. Autocast leaves these calls alone, since they have an `out`."""
    torch = sys.modules["torch"]
    if left.dtype == right.dtype == weight.dtype:
        add = torch.addmm if weight.ndim == 2 else torch.baddbmm
        add(weight, left, right, alpha=scaling, out=out)
        return
    if weight.numel() <= _STEP_ELEMENTS or len(weight) == 1:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        product = left.new_empty(weight.shape, dtype=dtype)
        torch.matmul(left.to(dtype), right.to(dtype), out=product)
        torch.add(weight, product, alpha=scaling, out=out)
        return
    step = max(1, _STEP_ELEMENTS // prod(weight.shape[1:]))
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        own = right if weight.ndim == 2 else right[rows]
        _add_product(weight[rows], left[rows], own, scaling, out[rows])


def _merged(box: Box, whole: Sizes, additions: list[_Addition]) -> Box:
    weight, start = box
    if not weight.numel():
        return box
    out = weight.new_empty(weight.shape)
    spans = [slice(at, at + size) for at, size in zip(start, weight.shape, strict=True)]
    for lora, factors, scales in additions:
        if scales is not None:
            dora.merge(Box(weight, start), lora, factors, scales, out)
        elif lora.form == "bias":
            bias = factors[0][spans[0]].to(out.device)
            sys.modules["torch"].add(weight, bias, alpha=lora.scaling, out=out)
        else:
            left, right = _operands(lora, factors, whole)
            left, right = left[tuple(spans[:-1])], right[(*spans[:-2], slice(None), spans[-1])]
            _add_product(weight, left.to(out.device), right.to(out.device), lora.scaling, out)
        weight = out
    return Box(out, start)


def _unmerged_rows(
    checkpoint: Checkpoint, values: list[Any]
) -> Iterator[tuple[list[Box], Sizes, list[_Addition]]]:
    """It makes all of a merge's collective calls."""
    factors = whole_factors(checkpoint.factors, checkpoint.factor_memory, values)
    rows = checkpoint.memory.rows(values)
    for row, entry in enumerate(checkpoint.entries):
        boxes = checkpoint.memory.boxes(rows, row)
        additions = []
        for lora in entry.loras:
            own = [next(factors) for _ in lora.factors]
            scales = dora.scales_of(boxes, rows.regions[row], lora, own) if lora.is_dora else None
            additions.append(_Addition(lora, own, scales))
        yield boxes, entry.shape(values), additions


def _merged_rows(checkpoint: Checkpoint, values: list[Any]) -> Iterator[list[Box]]:
    rows = _unmerged_rows(checkpoint, values)
    try:
        for boxes, whole, additions in rows:
            yield [_merged(box, whole, additions) for box in boxes] if additions else boxes
    except Exception:
        # Such as a lack of memory. The other ranks would wait in the remaining collective calls.
        for _ in rows:
            pass
        raise


def _merged_items(checkpoint: Checkpoint, values: list[Any]) -> Iterator[tuple[str, Any]]:
    """A producer sees only the copies, so it cannot tell if another thread has taken a step."""
    factors = checkpoint.factor_memory.own_values(values)
    names = [factor.name for factor in checkpoint.factors]
    torch_dtypes()  # The extension counts a tensor's changes only once it knows PyTorch.
    counts = _native.change_counts(factors)
    steps = StepCheck() if has_other_threads() else None
    yield from checkpoint.items(values, _merged_rows(checkpoint, values))
    for name, before, now in zip(names, counts, _native.change_counts(factors), strict=True):
        if now != before:
            _native.refuse_change(name)
    if steps:
        steps.check(lambda: dict(zip(map(address_of, factors), names, strict=True)))


class MergedSource(ComputedWeights):
    """Gives the checkpoint's names and tensors, or lists of shards, anew for each update."""

    def __init__(self, model: Any, ignore: tuple[str, ...]) -> None:
        self._model = model
        self._ignore = ignore

    def _current(self) -> tuple[Checkpoint, list[Any]]:
        checkpoint, values = current(self._model, self._ignore)
        for entry in checkpoint.entries:
            if entry.loras:
                _check_mergeable(entry, values)
        return checkpoint, values

    def _includes_lora(self) -> bool:
        checkpoint, _ = self._current()
        return checkpoint.tree.has_merged_lora or any(entry.loras for entry in checkpoint.entries)

    def _check_ranks(self, world_size: int) -> None:
        checkpoint, values = self._current()
        check_all_take_part(checkpoint.lora_layer_memory.rows(values).regions, world_size)

    def _float32_names(self, dtype: str) -> list[str]:
        checkpoint, values = self._current()
        return checkpoint.float32_names(values, dtype)

    @property
    def tensors(self) -> list[tuple[Any, ...]]:
        checkpoint, values = self._current()
        return checkpoint.listed(values)

    def __len__(self) -> int:
        return len(self._current()[0].rows_by_name)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        checkpoint, values = self._current()
        # Here, and not at the first tensor, so that it fails before an engine is paused.
        active = [(e.name, a.adapter, a.scaling) for e in checkpoint.entries for a in e.loras]
        state = repr((active, checkpoint.tree.has_merged_lora))
        check_all_agree(checkpoint.lora_layer_memory.rows(values).regions, state)
        return _merged_items(checkpoint, values)

    def __repr__(self) -> str:
        return f"<weightsync source of a {type(self._model).__name__}, with its LoRA merged>"
