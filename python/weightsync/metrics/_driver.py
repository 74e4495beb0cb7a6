"""The metrics of a driver and its engines."""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

from weightsync._errors import Error
from weightsync._status import ConsumerStatus, Overview
from weightsync.integrations._driver.deadlines import Deadlines
from weightsync.integrations._driver.driver import Driver
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.progress import Progress
from weightsync.integrations._driver.round import Round
from weightsync.integrations._driver.workers import engine_of
from weightsync.metrics._tally import Histogram, Sample, Tally

_STEPS = (*(each.name for each in fields(Deadlines)), "stage")
_STATES = ("ready", "empty", "updating", "paused", "dirty", "down")


@dataclass
class _History:
    """Of one engine. The producer forgets the workers of one that has died, and this does not."""

    workers: int = 0
    """0 until the driver has tried to reach it."""
    failures: int = 0
    missed: int = 0
    last_missed: int | None = None
    behind_since: float = 0.0

    def note_update(self, version: int, has_taken: bool) -> None:
        if has_taken:
            self.missed, self.last_missed = 0, None
        elif version != self.last_missed:
            self.behind_since = self.behind_since if self.missed else time.monotonic()
            self.missed, self.last_missed = self.missed + 1, version


def _state_of(rows: list[ConsumerStatus], workers: int, is_paused: bool) -> str:
    states = {row.state for row in rows}
    if len(rows) < workers or any(row.connection != "connected" for row in rows):
        return "down"
    if "dirty" in states:
        return "dirty"
    if is_paused:
        return "paused"
    if "updating" in states:
        return "updating"
    return "ready" if states == {"ready"} else "empty"


class DriverTally(Tally):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.producer, ("trainer", *_STEPS))
        self._driver = weakref.ref(driver)
        self._histograms["pause_seconds", ()] = Histogram()
        self._histograms |= {("step_seconds", (step,)): Histogram() for step in (*_STEPS, "cancel")}
        self._engines = {
            each.engine.name: _History(max(each.workers, 1))
            for each in driver._fleet.last_progress()
        }

    def _names(self) -> list[str]:
        driver = self._driver()
        engines = list(driver.engines) if driver else []
        return list(dict.fromkeys(each.name for each in engines if isinstance(each, Engine)))

    def _history_of(self, engine: str) -> _History:
        return self._engines.setdefault(engine, _History(1))

    def _note_engines(self, engines: Iterable[Progress], trainer_failure: str = "") -> None:
        """It forgets those that the driver no longer has."""
        for name in self._engines.keys() - self._names():
            del self._engines[name]
        for progress in engines:
            report = progress.report()
            history = self._history_of(report.name)
            history.workers = progress.workers or history.workers
            if report.step and not (trainer_failure and report.reason == trainer_failure):
                history.failures += 1
                self._count("failures_total", report.step)
            if progress.paused_at is not None:
                self._time("pause_seconds", seconds=report.pause_seconds)
            for step, seconds in report.seconds.items():
                self._time("step_seconds", step, seconds=seconds)

    def note_connect(self, engines: list[Progress]) -> None:
        with self._lock:
            self._note_engines(engines)

    def _note_versions(self, ended: Round, version: int) -> None:
        for progress in ended.engines:
            history = self._history_of(progress.engine.name)
            history.note_update(version, has_taken=not progress.failure)

    def note_hold(self, engine: str, version: int) -> None:
        with self._lock:
            history = self._history_of(engine)
            if not history.missed:
                history.note_update(version, has_taken=False)

    def note_healing(self, ended: Round) -> None:
        """It is no update of the trainer's, so only the engines and the bytes count."""
        assert ended.version is not None
        with self._lock:
            self._note_engines(ended.engines, ended.why_abandoned)
            self._count("wire_bytes_total", by=ended.transfer.wire_bytes if ended.transfer else 0)
            self._note_versions(ended, ended.version)

    def note_unsent(self, version: int, stall_seconds: float, result: str) -> None:
        """A snapshot has failed, or a newer one has taken its place."""
        with self._lock:
            self._time("stall_seconds", seconds=stall_seconds)
            self._note_result(result)
            self._count("failures_total", "trainer", by=result == "failed")
            for history in self._engines.values():
                history.note_update(version, has_taken=False)

    def note_round(self, ended: Round, required: int) -> None:
        with self._lock:
            self._note_engines(ended.engines, ended.why_abandoned)
            self._time("stall_seconds", seconds=ended.stall)
            if ended.version is None:
                return
            for report in filter(None, (ended.base_transfer, ended.transfer)):
                self._note_transfer(report)
            self._note_versions(ended, ended.version)
            passed = sum(not each.failure for each in ended.engines)
            if ended.why_abandoned:
                self._count("failures_total", "trainer")
            # With required=0 the call succeeds even so, but nothing has been updated.
            if ended.why_abandoned or passed < max(required, bool(ended.engines)):
                self._note_result("failed")
            else:
                self._note_result("ok" if passed == len(ended.engines) else "degraded")

    def _own_samples(self, overview: Overview) -> Iterator[Sample]:
        if (driver := self._driver()) is None:
            return
        try:
            status = driver.producer.status()
        except Error:
            # It has been closed since the scrape began.
            return
        rows: dict[str, list[ConsumerStatus]] = defaultdict(list)
        # Of a worker that has opened a new consumer, only that one.
        for row in {row.name: row for row in status}.values():
            rows[engine_of(row.name)].append(row)
        for name in self._names():
            history = self._engines.get(name) or _History()
            paused_since = driver.producer._paused_since.get(name)
            yield from _engine_samples(name, rows[name], history, paused_since)


def _engine_samples(
    name: str, rows: list[ConsumerStatus], history: _History, paused_since: float | None
) -> Iterator[Sample]:
    state, now = _state_of(rows, history.workers, paused_since is not None), time.monotonic()
    for each in _STATES:
        yield "engine_state", (name, each), int(each == state)
    versions = {row.version for row in rows}
    if state != "down" and len(versions) == 1 and (version := versions.pop()) is not None:
        yield "engine_version", (name,), version
    yield "engine_lag_versions", (name,), history.missed
    yield "engine_lag_seconds", (name,), now - history.behind_since if history.missed else 0
    paused = now - paused_since if paused_since is not None and state != "down" else 0
    yield "engine_paused_seconds", (name,), paused
    yield "engine_failures_total", (name,), history.failures
