"""Threads for a driver's steps. Unlike an executor's, they do not keep Python from exiting."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")

# Starting a thread costs more than some steps, so each waits this long for another.
_IDLE_SECONDS = 0.5

_idle: list[SimpleQueue[Callable[[], None]]] = []
"""The inbox of each thread that waits. Whoever removes one may use it."""
os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue
            return


def spawn(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        _idle.append(inbox)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(
            target=_serve, args=(inbox,), name="weightsync-driver", daemon=True
        ).start()
    inbox.put(run)
    return future


def call_while_repeating(
    work: Callable[[], Result], seconds: float, repeated: Callable[[], None]
) -> Result:
    """Calls `repeated` each time that `work` has taken that much longer, until either raises."""
    call = spawn(work)
    while not wait([call], seconds).done:
        repeated()
    return call.result()
