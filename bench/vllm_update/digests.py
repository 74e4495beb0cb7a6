"""A digest that depends on each element's position, and is computed where the tensor lies."""

from __future__ import annotations

from collections.abc import Iterable

import torch

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The temporaries must fit beside a KV cache that has taken nearly all of the GPU.
_WORDS_AT_ONCE = 1 << 21
_MULTIPLIER = 0x2545F4914F6CDD1D


def digest(parts: Iterable[torch.Tensor]) -> int:
    """Of the parts' elements laid end to end, so a fused matrix need not be built."""
    position, sums = 1, []
    for part in parts:
        for words in part.detach().reshape(-1).view(_WORDS[part.itemsize]).split(_WORDS_AT_ONCE):
            factors = torch.arange(position, position + len(words), device=words.device)
            factors *= _MULTIPLIER
            # Factors that grew evenly would give many permutations the same sum.
            factors ^= factors >> 29
            factors |= 1
            sums.append(factors.mul_(words).sum())
            position += len(words)
    return int(torch.stack(sums).sum())
