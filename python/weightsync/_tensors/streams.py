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
    return (_stream_getter()(gpu) if torch_with_cuda() else 0) or _native.DEFAULT_STREAM


class Streams:
    """The streams of one handle, which works with at most one GPU."""

    def __init__(self, handle: _native.Handle) -> None:
        _, _, number = handle.setting("device").partition(":")
        self.known_gpu = int(number) if number else None

    def gpu(self) -> int:
        """The one that the handle works with, or else the current one."""
        if self.known_gpu is not None:
            return self.known_gpu
        torch = torch_with_cuda()
        return 0 if torch is None else int(torch.cuda.current_device())

    def after(self, place: int) -> int:
        """The stream whose work may still touch memory in `place`, or 0 if there is none."""
        if place == PAGEABLE:
            return 0
        if place != PINNED:
            if self.known_gpu is None:
                self.known_gpu = place
            return current_stream(place)
        torch = torch_with_cuda()
        if torch is None:
            return 0
        if not _native.sees_gpu():
            torch.cuda.current_stream().synchronize()
            return 0
        return self.after(self.gpu())
