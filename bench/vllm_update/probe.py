"""Looks inside a vLLM worker. It is the worker's extension, which `/collective_rpc` reaches.

vLLM turns an answer into text unless it is a dict or a list.
"""

from __future__ import annotations

import cProfile
import functools
import io
import os
import pstats
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from digests import digest

_UPDATE_CALLS = ("start_weight_update", "update_weights", "finish_weight_update")
_PROFILE_LINES = 35


def profile_text(profile: cProfile.Profile) -> str:
    text = io.StringIO()
    pstats.Stats(profile, stream=text).strip_dirs().sort_stats("cumtime").print_stats(
        _PROFILE_LINES
    )
    return text.getvalue()


def _count_calls(owner: object, name: str, counts: Counter[str]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


class _Watch:
    """What happens in the worker during one update."""

    def __init__(self, is_profiled: bool = False) -> None:
        self.spans: dict[str, tuple[float, float]] = {}
        self.profile = cProfile.Profile() if is_profiled else None
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()

    def run(self, name: str, call: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        with self.profile or nullcontext():
            result = call()
        if name == _UPDATE_CALLS[-1] and torch.cuda.is_available():
            torch.cuda.synchronize()
        self.spans[name] = started, time.perf_counter()
        return result


class Probe:
    """Its names share the worker's namespace, hence the prefix."""

    def probe_install(self) -> dict[str, int]:
        self._probe_counts: Counter[str] = Counter(replay=0, load_weights=0)
        self._probe_watch = _Watch()
        _count_calls(torch.cuda.CUDAGraph, "replay", self._probe_counts)
        _count_calls(self.get_model(), "load_weights", self._probe_counts)
        for name in _UPDATE_CALLS:
            setattr(self, name, functools.partial(self._probe_call, name, getattr(self, name)))
        return {"pid": os.getpid()}

    def _probe_call(self, name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._probe_watch.run(name, functools.partial(call, *args, **kwargs))

    def probe_counts(self) -> dict[str, int]:
        """The replays of CUDA graphs, and the runs of the model's loader."""
        return dict(self._probe_counts)

    def probe_digests(self) -> dict[str, dict[str, int]]:
        return {
            name: {"elements": parameter.numel(), "digest": digest([parameter])}
            for name, parameter in self.get_model().named_parameters()
        }

    def probe_trim(self) -> dict[str, int]:
        """Gives back PyTorch's cached memory, in which an update's own could otherwise hide."""
        torch.cuda.empty_cache()
        return {"allocated": torch.cuda.memory_allocated()}

    def probe_begin(self, mode: str = "plain") -> None:
        self._probe_watch = _Watch(is_profiled=mode == "profiled")

    def probe_end(self) -> dict[str, Any]:
        watch = self._probe_watch
        return {
            "seconds": watch.spans[_UPDATE_CALLS[-1]][1] - watch.spans[_UPDATE_CALLS[0]][0],
            "calls": {name: end - start for name, (start, end) in watch.spans.items()},
            "peak": torch.cuda.max_memory_allocated(),
            "profile": profile_text(watch.profile) if watch.profile else "",
        }
