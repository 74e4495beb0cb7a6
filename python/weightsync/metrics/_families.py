"""Every metric. Its name follows `weightsync_`, and its labels follow `endpoint`.

Those that `weightsync status --prometheus` also prints mean the same there. No label holds a
reason, a version or an id, since each new value would be a new series.
"""

from __future__ import annotations

from typing import Literal, NamedTuple


class Family(NamedTuple):
    kind: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()


_CONSUMER, _ENGINE = ("consumer",), ("engine",)

FAMILIES = {
    "updates_total": Family("counter", "Updates, by how they ended", ("result",)),
    "failures_total": Family("counter", "Failures, by the step that failed", ("step",)),
    "last_update_timestamp_seconds": Family(
        "gauge", "When an update last succeeded, or before that when the export began"
    ),
    "sync_seconds": Family("histogram", "The transfer of each update that reached a consumer"),
    "sync_phase_seconds_total": Family("counter", "The parts of those transfers", ("phase",)),
    "stall_seconds": Family("histogram", "The trainer's time in each update"),
    "tensor_bytes_total": Family("counter", "The size of the updates that reached a consumer"),
    "wire_bytes_total": Family("counter", "Bytes sent, also in updates that failed"),
    "version": Family("gauge", "The newest version published"),
    "versions_published": Family("gauge", "Versions since the producer started"),
    "consumers_required": Family("gauge", "Commits that an update needs"),
    "consumers": Family("gauge", "How many the producer serves itself", ("connection",)),
    "consumer_info": Family(
        "gauge", "How it stands", (*_CONSUMER, "connection", "state", "transport", "replica")
    ),
    "consumer_version": Family(
        "gauge", "The version that it serves; absent unless it is ready", _CONSUMER
    ),
    "consumer_lag_versions": Family("gauge", "Versions published since its own", _CONSUMER),
    "consumer_lag_seconds": Family(
        "gauge", "Time since the first version that it lacks", _CONSUMER
    ),
    "relay_version": Family("gauge", "The version that it holds whole; absent if there is none"),
    "pause_seconds": Family("histogram", "Each engine's pause in each update"),
    "step_seconds": Family("histogram", "Each engine's time in each step", ("step",)),
    "engine_state": Family("gauge", "1 for the state that it is in", (*_ENGINE, "state")),
    "engine_version": Family(
        "gauge", "The version that all its workers hold; absent if there is none", _ENGINE
    ),
    "engine_lag_versions": Family("gauge", "Versions that it has missed in a row", _ENGINE),
    "engine_lag_seconds": Family("gauge", "Time since it missed the first of them", _ENGINE),
    "engine_paused_seconds": Family("gauge", "Time since it was paused, or 0", _ENGINE),
    "engine_failures_total": Family("counter", "Its failures at any step", _ENGINE),
}
