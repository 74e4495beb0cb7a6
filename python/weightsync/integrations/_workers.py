"""What a producer knows about an engine's workers, whose consumers are named ENGINE/PLACE."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from weightsync._producer import Producer
from weightsync._report import Report
from weightsync.integrations._deadlines import Deadline
from weightsync.integrations._program import status_of
from weightsync.integrations._report import EngineError

_RETRY_SECONDS = 0.1


def _engine_of(consumer: str) -> str:
    return consumer.rpartition("/")[0]


def count_connected(status: Mapping[str, Any]) -> Counter[str]:
    """By engine. A worker that has opened a new consumer counts once."""
    rows = status["consumers"]
    names = {row["name"] for row in rows if row["connection"] == "connected"}
    return Counter(map(_engine_of, names))


def count_answered(status: Mapping[str, Any]) -> Counter[str]:
    """By engine: the workers that have accepted or refused the update under way."""
    names = {row["name"] for row in status["consumers"] if row["answered"]}
    return Counter(map(_engine_of, names))


def await_workers(
    producer: Producer, engine: str, workers: int, endpoint: str, deadline: Deadline
) -> None:
    """So that an engine which cannot be updated is not paused."""
    # Ending a little early gives this reason in place of a bare timeout.
    end = time.monotonic() + 0.8 * deadline.left()
    while (connected := count_connected(status_of(producer))[engine]) < workers:
        if time.monotonic() >= end:
            raise EngineError(
                f"{connected} of its {workers} workers reached endpoint {endpoint}; "
                "check that they can, that they have the trainer's key, and the engine's log"
            )
        time.sleep(_RETRY_SECONDS)


def shortfall(report: Report, engine: str, workers: int) -> str | None:
    """Why the engine does not hold the version, or None if all its workers committed."""
    committed = {each.name for each in report.committed if _engine_of(each.name) == engine}
    # The report may also name a worker's earlier consumer, which is gone.
    reasons = [
        f"{each.name}: {each.reason}"
        for each in report.failed + report.busy
        if _engine_of(each.name) == engine and each.name not in committed
    ]
    if len(committed) >= workers and not reasons:
        return None
    return "; ".join([f"{len(committed)} of its {workers} workers committed", *reasons])
