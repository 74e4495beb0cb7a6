"""The metrics of a relay."""

from __future__ import annotations

import weakref

from weightsync._errors import Error
from weightsync._relay import Relay
from weightsync._report import Report
from weightsync._status import Overview
from weightsync.metrics._tally import Sample, Tally


class RelayTally(Tally):
    def __init__(self, relay: Relay) -> None:
        super().__init__(relay, ("accept", "transfer"))
        self._relay = weakref.ref(relay)
        del self._histograms["stall_seconds", ()]
        # Those from before the export are not counted.
        relay._fetch_reports()

    def note_report(self, report: Report) -> None:
        with self._lock:
            has_failures = self._note_consumers(report, serves_late=True)
            if report.committed or report.staged:
                self._note_result("degraded" if has_failures else "ok")
            elif has_failures:
                self._note_result("failed")

    def _own_samples(self, overview: Overview) -> list[Sample]:
        return [("consumers_required", (), overview.consumers_required)]

    def samples(self) -> list[Sample]:
        if (relay := self._relay()) is None:
            return []
        try:
            relay._fetch_reports()
            version = relay.version
        except Error:
            # It has been closed, or has stopped, since the scrape began.
            return []
        held: list[Sample] = [] if version is None else [("relay_version", (), version)]
        return super().samples() + held
