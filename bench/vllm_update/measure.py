"""Times the updates of one server, and measures its worker's memory."""

from __future__ import annotations

import cProfile
import statistics
import time
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import gpu_memory
from probe import profile_text
from senders import PAUSE, Send
from servers import Server
from trainer import Trainer

_PROMPT = [1, 2, 3]


def _medians(samples: Iterable[dict[str, float]]) -> dict[str, float]:
    samples = list(samples)
    keys = dict.fromkeys(key for each in samples for key in each)
    return {key: statistics.median(each.get(key, 0.0) for each in samples) for key in keys}


class Meter:
    """Memory is counted from before the server's first update, so what a backend keeps shows."""

    def __init__(self, server: Server, trainer: Trainer) -> None:
        self._server, self._trainer = server, trainer
        # Their kernels are loaded at first use, and are not the update's.
        self._check_graphs()
        server.probe("digests")
        self._idle_allocated = server.probe("trim")[0]["allocated"]
        self._idle_used = gpu_memory.used_by(server.pids[0])

    def _check_graphs(self) -> None:
        before = self._server.probe("counts")[0]["replay"]
        self._server.generate(_PROMPT)
        if self._server.probe("counts")[0]["replay"] == before:
            raise RuntimeError("the server generated without CUDA graphs")

    def _time_pause_and_resume(self) -> float:
        started = time.perf_counter()
        self._server.post(PAUSE)
        self._server.post("/resume")
        return time.perf_counter() - started

    def _update(self, send: Send, profile: cProfile.Profile | None = None) -> dict[str, Any]:
        version = self._trainer.step()
        pausing = self._time_pause_and_resume()
        self._server.probe("begin", "profiled" if profile else "plain")
        started = time.perf_counter()
        with profile or nullcontext():
            told = send(version)
        whole = time.perf_counter() - started
        (worker,) = self._server.probe("end")
        seconds = {"worker": worker["seconds"], "whole": whole, "pause_and_resume": pausing}
        seconds["added"] = whole - worker["seconds"] - pausing
        return {"seconds": seconds, "sender": told, "worker": worker}

    def _memory(self, send: Send) -> dict[str, int | None]:
        self._server.probe("trim")
        self._server.probe("begin")
        version = self._trainer.step()
        used = gpu_memory.most_used_during(lambda: send(version), self._server.pids[0])
        return {
            "extra_torch_bytes": self._server.probe("end")[0]["peak"] - self._idle_allocated,
            "extra_process_bytes": used - self._idle_used if used and self._idle_used else None,
        }

    def measure(self, send: Send, updates: int, is_profiled: bool) -> dict[str, Any]:
        first = self._update(send)
        self._trainer.verify(self._server)
        warm = [self._update(send) for _ in range(updates)]
        self._trainer.verify(self._server)
        row = warm[-1]["sender"] | {
            "first": first["seconds"],
            "first_steps": first["sender"]["steps"],
            "warm": _medians(each["seconds"] for each in warm),
            "steps": _medians(each["sender"]["steps"] for each in warm),
            "calls": _medians(each["worker"]["calls"] for each in warm),
            "worker_seconds": [each["seconds"]["worker"] for each in warm],
            **self._memory(send),
        }
        if is_profiled:
            profile = cProfile.Profile()
            worker = self._update(send, profile)["worker"]["profile"]
            row["profiles"] = {"worker": worker, "trainer": profile_text(profile)}
        self._check_graphs()
        return row
