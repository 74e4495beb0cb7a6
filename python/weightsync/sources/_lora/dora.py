"""Merges a DoRA, which adds a LoRA and then scales each output's weights to a trained length."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from weightsync._tensors.values import Tensor
from weightsync.sources._entries import Box, Lora
from weightsync.sources._lora.factors import sum_over_ranks

# The most elements of a sum that exist in float32 at once.
_STEP_ELEMENTS = 32 << 20


def _steps(box: Box) -> Iterator[tuple[slice, tuple[slice, slice]]]:
    """Some rows of the box at a time, and where they lie in the whole."""
    weight, (top, left) = box
    if not weight.numel():
        return
    height, width = weight.shape
    step = max(1, _STEP_ELEMENTS // width)
    for first in range(0, height, step):
        end = min(first + step, height)
        yield slice(first, end), (slice(top + first, top + end), slice(left, left + width))


def _sum(weight: Tensor, spans: tuple[slice, slice], lora: Lora, factors: list[Tensor]) -> Tensor:
    """In float32 at least. Autocast leaves a call alone that works in place."""
    torch = sys.modules["torch"]
    a, b, _ = factors
    left, right = (a.mT, b.mT) if lora.is_transposed else (b, a)
    total = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    return total.addmm_(left[spans[0]].to(total), right[:, spans[1]].to(total), alpha=lora.scaling)


def _has_whole_outputs(region: Any, output_dim: int) -> bool:
    """Whether it is a DTensor that is cut only between outputs. All ranks give the same answer."""
    placements = getattr(region, "placements", None)
    return placements is not None and all(
        each.is_replicate() or each.dim == output_dim for each in placements
    )


def scales_of(boxes: list[Box], region: Any, lora: Lora, factors: list[Tensor]) -> Tensor:
    """For each output that the boxes have a part of. Every rank that shares the weight calls it.

    The boxes are of the weight with no adapter, even if others are merged before this one.
    """
    torch = sys.modules["torch"]
    magnitudes, output_dim, first = factors[2], int(lora.is_transposed), boxes[0].tensor
    dtype = torch.promote_types(first.dtype, torch.float32)
    squares = first.new_zeros(magnitudes.shape, dtype=dtype)
    for box in boxes:
        for rows, spans in _steps(box):
            squares[spans[output_dim]] += (
                _sum(box.tensor[rows], spans, lora, factors).square_().sum(1 - output_dim)
            )
    if not _has_whole_outputs(region, output_dim):
        squares = sum_over_ranks(squares, region)
    return magnitudes.to(squares) / squares.sqrt()


def merge(box: Box, lora: Lora, factors: list[Tensor], scales: Tensor, out: Tensor) -> None:
    """It makes the sums a second time, so that it need neither keep them nor round twice."""
    for rows, spans in _steps(box):
        by = scales[spans[1]] if lora.is_transposed else scales[spans[0], None]
        out[rows] = _sum(box.tensor[rows], spans, lora, factors).mul_(by)
