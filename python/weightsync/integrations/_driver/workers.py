"""What a producer knows about an engine's workers, whose consumers are named ENGINE/PLACE."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from weightsync import ConsumerStatus
from weightsync._producer.producer import Producer
from weightsync._report import Report

_RETRY_SECONDS = 0.002


def engine_of(consumer: str) -> str:
    """Empty for a consumer that is no engine's worker."""
    return consumer.rpartition("/")[0]


def connected(status: Iterable[ConsumerStatus], engine: str) -> list[ConsumerStatus]:
    """Of a worker that has opened a new consumer, only that one."""
    rows = (
        row for row in status if row.connection == "connected" and engine_of(row.name) == engine
    )
    return list({row.name: row for row in rows}.values())


def are_all_lost(status: Iterable[ConsumerStatus], engine: str) -> bool:
    """As after a restart, or the death of its relay."""
    return all(row.connection == "lost" for row in status if engine_of(row.name) == engine)


def watch(
    producer: Producer, seconds: float, is_over: Callable[[list[ConsumerStatus]], bool]
) -> list[ConsumerStatus]:
    """Gives the producer's status once `is_over` is true of it, or else after `seconds`."""
    end = time.monotonic() + seconds
    while not is_over(status := producer.status()) and time.monotonic() < end:
        time.sleep(_RETRY_SECONDS)
    return status


def explain(reasons: Iterable[tuple[str, str]]) -> list[str]:
    """From each worker's name and reason. Most only repeat why another rank of theirs failed."""
    listed = sorted(reasons, key=lambda pair: (len(pair[1]), pair[0]))
    told: list[tuple[str, str]] = []
    for name, reason in listed:
        if not any(earlier[-80:] in reason for _, earlier in told):
            told.append((name, reason))
    return [f"{name}: {reason}" for name, reason in sorted(told)]


def shortfall(report: Report, engine: str, workers: int, is_staged: bool) -> str:
    """Why the engine does not have the version; empty if all its workers have."""
    rows, outcome = (report.staged, "staged it") if is_staged else (report.committed, "committed")
    committed = {each.name for each in rows if engine_of(each.name) == engine}
    reasons = explain(
        (each.name, each.reason)
        for each in report.failed + report.busy
        if engine_of(each.name) == engine and each.name not in committed
    )
    if len(committed) >= workers and not reasons:
        return ""
    return "; ".join([f"{len(committed)} of its {workers} workers {outcome}", *reasons])


def use_of_loader(report: Report | None, engine: str) -> tuple[int, str]:
    workers = (
        each for each in (report.committed if report else []) if engine_of(each.name) == engine
    )
    return max(((each.loader_tensors, each.why_loader) for each in workers), default=(0, ""))
