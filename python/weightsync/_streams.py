"""Finds the CUDA stream that a call must be ordered after."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from weightsync import _native

# A place is a GPU's number, or one of these. The GPU reaches only pinned host memory behind the
# host's back, so only that needs ordering.
PINNED = -1
PAGEABLE = -2

# To the library, 0 means that no GPU is involved. This is cudaStreamLegacy.
_DEFAULT_STREAM = 1


def torch_with_cuda() -> Any:
    """PyTorch, if this process has used a GPU through it; otherwise None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


@cache
def _stream_getter() -> Callable[[int], int]:
    torch = sys.modules["torch"]
    # The public way builds a Stream object, which takes longer than sending a small tensor.
    quick: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def current_stream(gpu: int) -> int:
    """PyTorch's current stream on a GPU, or else the default one. Never 0."""
    return (_stream_getter()(gpu) if torch_with_cuda() else 0) or _DEFAULT_STREAM


class Streams:
    """The streams of one handle, which works with at most one GPU."""

    def __init__(self, handle: _native.Handle) -> None:
        _, _, number = handle.setting("device").partition(":")
        self._gpu = int(number) if number else None

    def after(self, place: int) -> int:
        """The stream whose work may still touch memory in `place`, or 0 if there is none."""
        if place == PAGEABLE:
            return 0
        if place != PINNED:
            if self._gpu is None:
                self._gpu = place
            return current_stream(place)
        torch = torch_with_cuda()
        if torch is None:
            return 0
        if not _native.sees_gpu():
            torch.cuda.current_stream().synchronize()
            return 0
        return self.after(torch.cuda.current_device() if self._gpu is None else self._gpu)
