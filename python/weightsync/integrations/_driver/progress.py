"""One engine's way through one update."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial as bind

from weightsync._errors import reason_for_peer
from weightsync._report import Report
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.deadlines import Deadline
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.report import EngineReport
from weightsync.integrations._driver.threads import spawn

SECONDS_AFTER_CTRL_C = 3.0
"""How long the steps that are under way may still take, so that their engines resume."""


def side_by_side(work: Callable[[Progress], None], engines: Iterable[Progress]) -> None:
    """Each engine gets a thread, so that Ctrl-C cannot stop one between its pause and resume."""
    calls: list[Future[None]] = []
    try:
        calls.extend(spawn(bind(work, each)) for each in engines)
        wait(calls)
    except BaseException:
        wait(calls, SECONDS_AFTER_CTRL_C)
        raise
    for call in calls:
        call.result()


class Progress:
    """Runs an engine's steps until one fails, and times them."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.workers = 0
        self.consumers: list[int] = []
        """The ids of its workers' consumers, once they have been invited."""
        self.checked: object = None
        """What its workers last approved: a list of tensors, and whether as a partial update."""
        self.transfer: Future[None] | None = None
        self.failure: tuple[str, str] | None = None
        """The step and the reason."""
        self.has_timed_out = False
        """In the last step that it began."""
        self.is_unharmed = False
        """It has failed, but is known to hold what it held before."""
        self.has_new_base = False
        """It has taken a base in this update, so its old adapter must not be served."""
        self.is_held = False
        """It has been taken out of service, and must stay so until it has taken a version."""
        self.paused_at: float | None = None
        self.resumed_at: float | None = None
        self._seconds: dict[str, float] = {}

    def fail(self, step: str, reason: str) -> None:
        self.failure = self.failure or (step, reason)

    def run(self, step: str, seconds: float | None, work: Callable[[Deadline], object]) -> None:
        """Does nothing if the step is turned off or an earlier one has failed."""
        if not self.failure and (reason := self.attempt(step, seconds, work)):
            self.fail(step, reason)

    def attempt(self, step: str, seconds: float | None, work: Callable[[Deadline], object]) -> str:
        """Gives why it failed, if it did."""
        if seconds is None:
            return ""
        started = time.perf_counter()
        deadline = Deadline(seconds)
        # A socket's timeout bounds neither a name lookup nor an answer that trickles in.
        call = spawn(lambda: work(deadline))
        error = call.exception() if wait([call], seconds).done else deadline.missed()
        self._seconds[step] = time.perf_counter() - started
        self.has_timed_out = isinstance(error, TimeoutError)
        return "" if error is None else reason_for_peer(error).decode() or type(error).__name__

    @property
    def is_paused(self) -> bool:
        return self.is_held or (self.paused_at is not None and self.resumed_at is None)

    def report(self, transfer: Report | None = None) -> EngineReport:
        end = self.resumed_at or time.perf_counter()
        step, reason = self.failure or ("", "")
        # A staged version is loaded only after the producer has made its report.
        has_switched = "stage" in self._seconds and not self.failure
        loader = _workers.use_of_loader(transfer, self.engine.name)
        return EngineReport(
            self.engine.name,
            step,
            reason,
            end - self.paused_at if self.paused_at else 0.0,
            dict(self._seconds),
            self.is_paused,
            *(self.engine._use_of_loader if has_switched else loader),
        )
