"""The metrics of a producer that no driver runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from weightsync._errors import Error, SupersededError
from weightsync._producer.delivery import Delivery
from weightsync._producer.producer import Producer
from weightsync._report import Report
from weightsync._status import Overview
from weightsync.integrations._driver.round import CONSUMER_FAULTS
from weightsync.metrics._tally import Sample, Tally


class ProducerTally(Tally):
    def __init__(self, producer: Producer) -> None:
        super().__init__(producer, ("trainer", "accept", "transfer"))
        self._pending: list[Delivery] = []

    def watch(self, publish: Callable[[], Report | Delivery]) -> Report | Delivery:
        started = time.perf_counter()
        try:
            outcome = publish()
        except BaseException as error:
            with self._lock:
                self._note_failure(error)
            raise
        finally:
            with self._lock:
                self._time("stall_seconds", seconds=time.perf_counter() - started)
        with self._lock:
            if isinstance(outcome, Delivery):
                self._pending.append(outcome)
            else:
                self._note_success(outcome, serves_late=False)
            self._note_deliveries()
        return outcome

    def _note_deliveries(self) -> None:
        """Nobody need wait for one, so each is looked at in every publish and every scrape."""
        for delivery in [each for each in self._pending if each.done]:
            self._pending.remove(delivery)
            try:
                self._note_success(delivery.wait(0), serves_late=True)
            except Error as error:
                self._note_failure(error)

    def _note_success(self, report: Report, serves_late: bool) -> None:
        self._note_result("degraded" if self._note_consumers(report, serves_late) else "ok")

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, SupersededError):
            self._note_result("superseded")
            return
        self._note_result("failed")
        report = error.report if isinstance(error, Error) else None
        if not isinstance(error, CONSUMER_FAULTS):
            self._count("failures_total", "trainer")
            self._count("wire_bytes_total", by=report.wire_bytes if report else 0)
        elif report and (report.failed or report.busy):
            self._note_consumers(report, serves_late=False)
        else:
            # Too few came.
            self._count("failures_total", "accept")

    def _own_samples(self, overview: Overview) -> Iterator[Sample]:
        self._note_deliveries()
        yield "consumers_required", (), overview.consumers_required
