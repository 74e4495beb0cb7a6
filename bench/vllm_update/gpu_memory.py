"""A process's GPU memory by the NVIDIA driver's count, which is not limited to PyTorch's."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Event

import pynvml

_SAMPLE_SECONDS = 0.001


@cache
def _cards() -> list[object]:
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetHandleByIndex(each) for each in range(pynvml.nvmlDeviceGetCount())]


def used_by(pid: int) -> int | None:
    """None if the driver does not list the process, as in most containers."""
    found = [
        process.usedGpuMemory or 0
        for card in _cards()
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        if process.pid == pid
    ]
    return sum(found) or None


def most_used_during(work: Callable[[], object], pid: int) -> int | None:
    """It samples, so it can miss a short peak, and it slows `work`."""
    done = Event()

    def sample() -> int | None:
        most = 0
        while not done.wait(_SAMPLE_SECONDS):
            most = max(most, used_by(pid) or 0)
        return max(most, used_by(pid) or 0) or None

    with ThreadPoolExecutor(1) as thread:
        most = thread.submit(sample)
        try:
            work()
        finally:
            done.set()
    return most.result()
