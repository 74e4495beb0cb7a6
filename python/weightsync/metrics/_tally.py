"""What is counted of every kind of source. The trainer's thread adds, and a scrape's reads."""

from __future__ import annotations

import threading
import time
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from weightsync._producer.producer import Producer
from weightsync._relay import Relay
from weightsync._report import Report
from weightsync._status import Overview, Row

# The same as status_sync_bounds in the library.
_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)
_RESULTS = ("ok", "degraded", "failed", "superseded")
_PHASES = ("waiting", "planning", "copying")
# Consumers choose their own names, so only this many get series.
MOST_CONSUMERS = 1000


class Histogram(NamedTuple):
    """Of seconds. It never changes, so a scrape may read it without the lock."""

    counts: tuple[int, ...] = (0,) * (len(_BOUNDS) + 1)
    total: float = 0.0

    def plus(self, seconds: float) -> Histogram:
        counts = list(self.counts)
        counts[bisect_left(_BOUNDS, seconds)] += 1
        return Histogram(tuple(counts), self.total + seconds)

    def buckets_and_sum(self) -> tuple[list[tuple[str, int]], float]:
        bounds = [*(str(float(each)) for each in _BOUNDS), "+Inf"]
        return list(zip(bounds, accumulate(self.counts), strict=True)), self.total


Sample = tuple[str, tuple[str, ...], float | Histogram]
"""A name in `FAMILIES`, the values of its labels, and its own."""


def _health(row: Row) -> tuple[bool, bool, int]:
    return row.connection == "connected", row.state != "dirty", -row.lag_versions


def _consumer_samples(rows: list[Row]) -> Iterator[Sample]:
    # Those behind a relay do not count towards `consumers_required`.
    connections = Counter(row.connection for row in rows if not row.relay)
    for connection in ("connected", "silent", "lost"):
        yield "consumers", (connection,), connections[connection]
    # Of those that share a name, and of too many, an alert must see the worst.
    worst: dict[str, Row] = {}
    for row in sorted(rows, key=_health):
        worst.setdefault(row.name, row)
    for name, row in list(worst.items())[:MOST_CONSUMERS]:
        yield "consumer_info", (name, row.connection, row.state, row.transport, row.replica), 1
        if row.state == "ready":
            yield "consumer_version", (name,), row.version
        yield "consumer_lag_versions", (name,), row.lag_versions
        yield "consumer_lag_seconds", (name,), row.lag_seconds


class Tally:
    """It does not keep its source alive. A subclass adds only while it holds `_lock`."""

    def __init__(self, producer: Producer | Relay, steps: Iterable[str]) -> None:
        self._producer = weakref.ref(producer)
        self._is_rank_0 = producer.setting("rank") in ("0", "auto")
        self._lock = threading.RLock()
        # A counter that first appeared at 1 would show Prometheus no increase.
        self._counters: dict[tuple[str, tuple[str, ...]], float] = dict.fromkeys(
            [
                *(("updates_total", (result,)) for result in _RESULTS),
                *(("failures_total", (step,)) for step in steps),
                *(("sync_phase_seconds_total", (phase,)) for phase in _PHASES),
                ("tensor_bytes_total", ()),
                ("wire_bytes_total", ()),
            ],
            0,
        )
        self._histograms: dict[tuple[str, tuple[str, ...]], Histogram] = {
            ("sync_seconds", ()): Histogram(),
            ("stall_seconds", ()): Histogram(),
        }
        self._updated_at = time.time()

    def _count(self, name: str, *labels: str, by: float = 1) -> None:
        self._counters[name, labels] = self._counters.get((name, labels), 0) + by

    def _time(self, name: str, *labels: str, seconds: float) -> None:
        self._histograms[name, labels] = self._histograms.get((name, labels), Histogram()).plus(
            seconds
        )

    def _note_result(self, result: str) -> None:
        self._count("updates_total", result)
        if result in ("ok", "degraded"):
            self._updated_at = time.time()

    def _note_transfer(self, report: Report) -> None:
        self._count("wire_bytes_total", by=report.wire_bytes)
        if report.committed or report.staged:
            self._count("tensor_bytes_total", by=report.bytes)
            self._time("sync_seconds", seconds=report.seconds)
            for phase in _PHASES:
                seconds = getattr(report, f"{phase}_seconds")
                self._count("sync_phase_seconds_total", phase, by=seconds)

    def _note_consumers(self, report: Report, serves_late: bool) -> bool:
        """Gives whether any failed. A busy one has not, if it will be offered the version again."""
        self._note_transfer(report)
        failed = report.failed + ([] if serves_late else report.busy)
        for each in failed:
            self._count("failures_total", "transfer" if each.transport else "accept")
        return bool(failed)

    def _overview(self) -> Overview | None:
        producer = self._producer()
        return producer._overview() if producer else None

    def is_open(self) -> bool:
        return self._overview() is not None

    def _own_samples(self, overview: Overview) -> Iterable[Sample]:
        """Those of only this kind of source. The lock is held."""
        return ()

    def samples(self) -> list[Sample]:
        with self._lock:
            # Under the lock, so that of two scrapes the later never sets a counter back.
            if (overview := self._overview()) is None:
                return []
            found = list(self._own_samples(overview))
            found += [(*key, value) for key, value in self._counters.items()]
            found += [(*key, value) for key, value in self._histograms.items()]
            found.append(("last_update_timestamp_seconds", (), self._updated_at))
        if not self._is_rank_0:
            # Every rank gets the same report, so a sum over them would count it again.
            return [each for each in found if each[0] == "stall_seconds"]
        found.append(("versions_published", (), overview.versions_published))
        if overview.versions_published:
            found.append(("version", (), overview.version))
        return found + list(_consumer_samples(overview.rows))
