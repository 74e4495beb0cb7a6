"""Ends a publish's wait for workers that will never accept it, by accepting in their place.

It would otherwise last for `accept_timeout`, with the other engines paused. A cancel would fail
those too, would reach only one of the trainer's ranks, and might come late and end the next update.

A stand-in holds no version and no GPU, so it has to refuse a partial update or a named GPU
transport. That ends the wait only if the lost workers are no longer connected.
"""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial as bind
from typing import Any

from weightsync._consumer import Consumer
from weightsync._errors import Error
from weightsync._producer import Producer
from weightsync.integrations._program import access_to, status_of
from weightsync.integrations._progress import Progress, spawn
from weightsync.integrations._report import EngineError
from weightsync.integrations._workers import count_answered, count_connected

_WATCH_SECONDS = 0.5
_POLL_SECONDS = 0.05


def _refuse(batch: object) -> None:
    raise EngineError("it only stood in for a failed engine's worker")


def _stand_in(producer: Producer, published: Future[None]) -> None:
    # The trainer's environment may say otherwise.
    alone = {"rank": 0, "world_size": 1, "device": "cpu", "apply": "in-place"}
    settings: dict[str, Any] = {"name": "driver", **alone, **access_to(producer)}
    with suppress(Error), Consumer(**settings) as consumer:
        while not published.done():
            if update := consumer.poll(_POLL_SECONDS):
                with update:
                    update.load(_refuse, borrow=True)
                    _refuse(None)


def _is_absent(progress: Progress, present: Counter[str]) -> bool:
    """A frozen host ends no request, but its workers fall silent."""
    return progress.is_connected and present[progress.engine.name] < progress.workers


def _count_lost(producer: Producer, engines: list[Progress], published: Future[None]) -> int:
    """Waits until only lost engines' workers are awaited, and gives their number; or else 0.

    A worker whose request has failed may accept all the same. Beside its stand-in it counts twice,
    which would end the wait for a healthy engine that had not answered yet.
    """
    while not wait([published], _WATCH_SECONDS).done:
        # A transfer that returns after the status is taken may have succeeded.
        returned = [each for each in engines if each.transfer is None or each.transfer.done()]
        with suppress(Error):
            status = status_of(producer)
            if status["activity"] == "sending":
                break
            present, answered = count_connected(status), count_answered(status)
            lost = [each for each in engines if each in returned or _is_absent(each, present)]
            alive = [each for each in engines if each not in lost]
            have_answered = all(answered[each.engine.name] >= each.workers for each in alive)
            if status["activity"] == "gathering" and lost and have_answered:
                return sum(each.workers for each in lost)
    return 0


def watch(producer: Producer, engines: list[Progress], published: Future[None]) -> None:
    """Stands in for those of `engines` that are lost while the producer gathers; ends with it."""
    workers = _count_lost(producer, engines, published) if engines else 1
    wait([spawn(bind(_stand_in, producer, published)) for _ in range(workers)])
