"""Times methods between this process, the trainer, and an engine in another."""

from __future__ import annotations

import gc
import multiprocessing
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch
from methods import PATIENCE, Method
from models import (
    Contents,
    Shape,
    Weights,
    allocate,
    expandable_segments,
    give_back,
    sizes,
    take_again,
)
from peers import peer_methods

HEAD_START = 0.005
"""Seconds for the engine to begin waiting before a warm update is sent."""


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def release_cached_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


class Engine:
    """Its methods are the orders that the trainer can give."""

    def __init__(self, device: str, link: Connection) -> None:
        self._device, self._link = device, link
        self._target: Weights = {}

    def hold(self, shape: Shape) -> None:
        self._target.clear()
        release_cached_memory(self._device)
        self._target = allocate(shape, self._device)
        self._contents = Contents(shape, self._device)
        synchronize(self._device)

    def use(self, method: Method) -> None:
        self._method = method
        release_cached_memory(self._device)

    def receive(self) -> None:
        self._method.receive(self._target, self._link)

    def check(self, version: int) -> None:
        self._contents.check(self._target, version)
        release_cached_memory(self._device)

    def close(self) -> None:
        self._method.close()


def serve(device: str, has_peers: bool, orders: Connection, link: Connection) -> None:
    if has_peers:
        peer_methods()
    gc.freeze()
    engine = Engine(device, link)
    for order, arguments in iter(orders.recv, None):
        getattr(engine, order)(*arguments)
        orders.send(None)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Trainer:
    def __init__(self, device: str, has_peers: bool, updates: int) -> None:
        self._device, self._updates = device, updates
        context = multiprocessing.get_context("spawn")
        (self._orders, orders), (self._link, link) = context.Pipe(), context.Pipe()
        self._engine = context.Process(
            target=serve, args=(device, has_peers, orders, link), daemon=True
        )
        self._engine.start()
        self._weights: Weights = {}
        self._layout = ""
        self._version = 0
        gc.freeze()

    def close(self) -> None:
        self._orders.send(None)
        self._engine.join(PATIENCE)

    @contextmanager
    def _meanwhile(self, order: str, *arguments: object) -> Iterator[None]:
        self._orders.send((order, arguments))
        yield
        if not self._orders.poll(10 * PATIENCE):
            raise TimeoutError(f"the engine did not finish its {order}")
        self._orders.recv()

    def _order(self, order: str, *arguments: object) -> None:
        with self._meanwhile(order, *arguments):
            pass

    def take_model(self, shape: Shape) -> dict[str, Any]:
        """Gives its size, and the floor: one plain copy of as many bytes."""
        self._shape, self._layout = shape, ""
        self._weights.clear()
        release_cached_memory(self._device)
        self._order("hold", shape)
        self._contents = Contents(shape, self._device)
        size = 2 * sum(torch.Size(each).numel() for each in sizes(shape).values())
        source, target = torch.ones(2, size, dtype=torch.uint8, device=self._device)
        times = [
            seconds_of(lambda: (target.copy_(source), synchronize(self._device))) for _ in range(7)
        ]
        return {
            "model": shape.title,
            "tensors": len(sizes(shape)),
            "bytes": size,
            "floor_seconds": statistics.median(times),
        }

    def _update(self, method: Method, is_warm: bool) -> float:
        self._version += 1
        if method.offloads:
            give_back(self._weights)
            with expandable_segments():
                take_again(self._weights)
        self._contents.fill(self._weights, self._version)
        synchronize(self._device)
        with self._meanwhile("receive"):
            time.sleep(HEAD_START * is_warm)
            return seconds_of(lambda: method.send(self._weights, self._link))

    def _free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._device == "cuda" else 0

    def _least_free_memory(self, method: Method) -> int:
        """Sampled during one more update, which is not timed."""
        samples = [self._free_memory()]
        ended = threading.Event()

        def sample() -> None:
            while not ended.wait(0.002):
                samples.append(self._free_memory())

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        self._update(method, True)
        ended.set()
        sampler.join()
        return min(samples)

    def measure(self, method: Method) -> dict[str, Any]:
        if self._layout != method.layout:
            self._weights.clear()
            release_cached_memory(self._device)
            self._weights = allocate(self._shape, self._device, method.layout)
            self._contents.fill(self._weights, 0)
            self._layout = method.layout
        method.endpoint = f"compare-{uuid.uuid4().hex[:16]}"
        self._order("use", method)
        release_cached_memory(self._device)
        free_before = self._free_memory()
        method.listen()
        first = self._update(method, False)
        self._order("check", self._version)
        warm = [self._update(method, True) for _ in range(self._updates)]
        extra_memory = free_before - self._least_free_memory(method)
        self._order("check", self._version)
        self._order("close")
        method.close()
        return {
            "method": method.title,
            "first_seconds": first,
            "warm_seconds": statistics.median(warm),
            "each_warm_seconds": warm,
            "extra_gpu_bytes": extra_memory,
        }
