"""The trainer's stall with wait=False, at a size for which there is no time to start a server.

Its engine is a process that holds such weights and takes each version, but generates nothing.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from models import Contents, Shape, allocate
from trainer import Trainer

from weightsync import Consumer
from weightsync.integrations import Deadline, Driver, Engine

_UPDATES = 9


def _work(driver: Connection, shape: Shape, device: str) -> None:
    settings = driver.recv()
    weights, contents = allocate(shape, device), Contents(shape, device)
    with Consumer(**settings | {"name": f"{settings['name']}/0"}) as consumer:
        consumer.bind(weights)
        driver.send(None)
        while (version := driver.recv()) is not None:
            consumer.poll().apply(weights)
            contents.check(weights, version)
            driver.send(None)


class IdleEngine(Engine):
    """Its worker starts at once, and takes its memory when it is connected."""

    def __init__(self, shape: Shape, device: str) -> None:
        # No request is made.
        super().__init__("http://127.0.0.1", name="idle")
        context = multiprocessing.get_context("spawn")
        self._worker, driver = context.Pipe()
        self._process = context.Process(target=_work, args=(driver, shape, device), daemon=True)
        self._process.start()
        driver.close()

    def _ask(self, request: object) -> None:
        self._worker.send(request)
        self._worker.recv()

    def connect(self, settings: Mapping[str, Any], deadline: Deadline) -> int:
        self._ask(dict(settings))
        return 1

    def transfer(self, version: int, deadline: Deadline) -> None:
        self._ask(version)

    def pause(self, deadline: Deadline) -> None:
        pass

    reset_cache = resume = pause

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def measure_stall(engine: IdleEngine, shape: Shape, device: str) -> dict[str, Any]:
    trainer, stalls = Trainer(shape, device), []
    with Driver([engine], snapshot_device=device) as driver:
        driver.register(trainer.weights)
        driver.connect()
        trainer.step()
        for _ in range(1 + _UPDATES):
            started = time.perf_counter()
            pending = driver.update(version=trainer.version, wait=False)
            stalls.append(time.perf_counter() - started)
            # The engine must get the snapshot, and not these newer values.
            trainer.step()
            pending.wait()
    return {
        "title": shape.title,
        "floor_seconds": trainer.floor_seconds,
        "first_seconds": stalls[0],
        "seconds": statistics.median(stalls[1:]),
        "all_seconds": stalls[1:],
    }
