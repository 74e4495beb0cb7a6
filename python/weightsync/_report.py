"""What `publish` tells about an update."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightsync._errors import Error, from_status

if TYPE_CHECKING:
    from weightsync._native import Outcome, RawReport

# As in wsync_outcome.
_COMMITTED, _FAILED, _BUSY, _STAGED = _OUTCOMES = 1, 2, 3, 4


@dataclass(frozen=True)
class ConsumerReport:
    """How one consumer fared."""

    name: str
    reason: str
    """Why it did not commit; empty if it did."""
    transport: str
    """Empty if it never accepted."""
    passed_over: str
    """Why each faster transport was not used; empty if there is none."""
    bytes: int
    """What it received, from all the producer's ranks."""
    why_full: str
    """With `delta`, why it got full data instead; otherwise empty."""
    loader_tensors: int = 0
    """How many tensors went through the engine's own loader instead of being copied into place."""
    why_loader: str = ""


@dataclass(frozen=True)
class Report:
    """One update, as the producer saw it."""

    version: int
    tensors: int
    bytes: int
    """Of the tensors as sent; tied names count once."""
    wire_bytes: int
    """Sent by all ranks; once for consumers that share a ring or a broadcast."""
    seconds: float
    """The whole call: the sum of the next three."""
    waiting_seconds: float
    """For consumers to connect, map and accept."""
    planning_seconds: float
    """Checking the tensors, building plans and allocating rings."""
    copying_seconds: float
    """From the first chunk to the last commit, with the time spent in an iterator."""
    committed: list[ConsumerReport]
    failed: list[ConsumerReport]
    busy: list[ConsumerReport]
    """Connected, but did not accept in time. They keep their version."""
    staged: list[ConsumerReport]
    """Have it whole in their spare copy (apply="atomic"). They count towards `consumers`."""


def make_report(raw: RawReport, checking_seconds: float) -> Report:
    """`checking_seconds` is what the call took before it reached the library."""
    version, tensors, size, wire_bytes, waiting, planning, copying, consumers = raw
    planning += checking_seconds
    by_outcome: dict[int, list[ConsumerReport]] = {outcome: [] for outcome in _OUTCOMES}
    for row in consumers:
        by_outcome[row[1]].append(ConsumerReport(row[0], *row[2:]))
    return Report(
        version=version,
        tensors=tensors,
        bytes=size,
        wire_bytes=wire_bytes,
        seconds=waiting + planning + copying,
        waiting_seconds=waiting,
        planning_seconds=planning,
        copying_seconds=copying,
        committed=by_outcome[_COMMITTED],
        failed=by_outcome[_FAILED],
        busy=by_outcome[_BUSY],
        staged=by_outcome[_STAGED],
    )


def _failure(status: int, message: str, report: Report | None) -> Error:
    error = from_status(status, message)
    error.report = report
    return error


def conclude(outcome: Outcome, checking_seconds: float) -> Report:
    status, message, raw = outcome
    report = make_report(raw, checking_seconds) if raw else None
    if status == 0 and report:
        return report
    # In a variable it would form a cycle with its traceback, which holds the caller's weights.
    raise _failure(status, message, report)
