"""The metrics of a relay."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Mapping

from weightsync._errors import Error
from weightsync._relay import Relay
from weightsync._status import Overview, Totals
from weightsync.metrics._tally import Histogram, Sample, Tally


class RelayTally(Tally):
    """The library does the counting, since no Python runs when a relay sends."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay, ())
        self._relay = weakref.ref(relay)
        del self._histograms["stall_seconds", ()]

    def _copy(self, totals: Totals) -> None:
        labelled: dict[str, Mapping[str, float]] = {
            "updates_total": totals.updates,
            "failures_total": totals.failures,
            "sync_phase_seconds_total": totals.sync_phase_seconds,
        }
        for name, values in labelled.items():
            self._counters |= {(name, (label,)): value for label, value in values.items()}
        self._counters["tensor_bytes_total", ()] = totals.tensor_bytes
        self._counters["wire_bytes_total", ()] = totals.wire_bytes
        self._histograms["sync_seconds", ()] = Histogram(
            tuple(memoryview(totals.sync_buckets).cast("Q")),
            sum(totals.sync_phase_seconds.values()),
        )
        self._updated_at = time.time() - totals.seconds_since_update

    def _own_samples(self, overview: Overview) -> Iterator[Sample]:
        self._copy(overview.totals)
        yield "consumers_required", (), overview.consumers_required

    def samples(self) -> list[Sample]:
        if (relay := self._relay()) is None:
            return []
        try:
            version = relay.version
        except Error:
            # It has been closed, or has stopped, since the scrape began.
            return []
        held: list[Sample] = [] if version is None else [("relay_version", (), version)]
        return super().samples() + held
