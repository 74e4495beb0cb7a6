"""The trainer's weights, which change with each version, and the check that a server holds them."""

from __future__ import annotations

import statistics
import time

import torch
from digests import digest
from models import Contents, Shape, allocate
from qwen import parts_of
from servers import Server

_COPIES = 9


class Trainer:
    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape = shape
        self._device = device
        self._synchronize = torch.get_device_module(device).synchronize
        self.weights = allocate(shape, device)
        self.bytes = sum(each.nbytes for each in self.weights.values())
        self.version = 0
        self._contents = Contents(shape, device)
        self.floor_seconds = self._time_one_copy()
        torch.cuda.empty_cache()
        # A server with default settings takes what memory is left, so we take ours first.
        self.step()
        digest(self.weights.values())

    def _time_one_copy(self) -> float:
        source = torch.empty(self.bytes // 2, dtype=torch.bfloat16, device=self._device).normal_()
        target = torch.empty_like(source)
        times = []
        for _ in range(_COPIES):
            self._synchronize()
            started = time.perf_counter()
            target.copy_(source)
            self._synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def step(self) -> int:
        self.version += 1
        self._contents.fill(self.weights, self.version)
        self._synchronize()
        return self.version

    def verify(self, server: Server) -> None:
        (parameters,) = server.probe("digests")
        compared = 0
        for name, found in parameters.items():
            parts = parts_of(name, self.weights, self.shape)
            if found["digest"] != digest(parts):
                raise RuntimeError(f"{name} does not hold version {self.version}")
            compared += len(parts)
        if compared != len(self.weights):
            raise RuntimeError(f"the parameters hold {compared} of {len(self.weights)} tensors")
