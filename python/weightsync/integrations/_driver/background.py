"""The thread that takes the engines through the updates that the trainer does not wait for.

Between those, it brings engines that are behind up to date from the last snapshot.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial as bind
from multiprocessing.util import Finalize

from weightsync._checks import checked_timeout
from weightsync._errors import Error, InvalidError, PendingError, SupersededError
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.fleet import Fleet
from weightsync.integrations._driver.report import DriverReport
from weightsync.integrations._driver.snapshot import Snapshot

_log = logging.getLogger("weightsync")

_HEALING_SECONDS = 0.25


class PendingUpdate:
    """An update on its way to the engines. Dropping it does not stop that.

    Any thread may use it, also after the driver is closed.
    """

    def __init__(self, version: int, stall_seconds: float) -> None:
        self.version = version
        self.stall_seconds = stall_seconds
        """How long the trainer spent in `update`."""
        self._outcome: Future[DriverReport] = Future()

    @property
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._outcome.done()

    def wait(self, timeout: float | None = None) -> DriverReport:
        """Returns or raises what an update that waits would have.

        It raises `SupersededError` if a newer version came before this one's turn, and
        `PendingError`, a `TimeoutError`, if there is no outcome within `timeout` seconds.
        """
        seconds = min(checked_timeout(timeout, math.inf), threading.TIMEOUT_MAX)
        if not wait([self._outcome], seconds).done:
            raise PendingError(f"version {self.version} is still on its way to the engines")
        return self._outcome.result()

    def __repr__(self) -> str:
        state = "done" if self.done else "pending"
        return f"<weightsync.PendingUpdate to version {self.version}, {state}>"


class Background:
    """The thread starts with the first snapshot. It has the fleet unless it is suspended."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._process = os.getpid()
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._queue: deque[tuple[Snapshot, PendingUpdate]] = deque()
        self._last: Snapshot | None = None
        self._is_busy = self._is_suspended = self._is_stopped = False

    # ---- For the trainer's thread ----

    def submit(self, snapshot: Snapshot, update: PendingUpdate) -> None:
        with self._changed:
            self._queue.append((snapshot, update))
            self._changed.notify_all()
        if self._thread is None:
            # A script that ends after its last update must not leave the engines paused.
            atexit.register(self.close)
            # A process that `multiprocessing` has forked runs only these at its end.
            self._finalizer = Finalize(None, self.close, exitpriority=0)
            self._thread = threading.Thread(target=self._run, name="weightsync-update", daemon=True)
            self._thread.start()

    def suspend(self, seconds: float | None = None) -> None:
        """Waits, for at most `seconds`, until every update has ended.

        No engine is healed until `proceed`.
        """
        with self._changed:
            self._is_suspended = True
            self._changed.wait_for(lambda: not (self._queue or self._is_busy), seconds)

    def proceed(self) -> None:
        self._is_suspended = False

    def forget_snapshot(self) -> None:
        """While it is suspended."""
        self._last = None

    def stop(self) -> None:
        """The updates that have been submitted still go on. Any thread may call it."""
        self._is_stopped = True
        self._fleet.stop_watching()

    def close(self) -> None:
        """Stops, and waits for them."""
        self.stop()
        if self._thread is not None and self._process == os.getpid():
            with self._changed:
                self._changed.notify_all()
            self._thread.join()

    # ---- On the thread ----

    def _run(self) -> None:
        while work := self._await_work():
            work()
        atexit.unregister(self.close)
        self._finalizer.cancel()

    def _await_work(self) -> Callable[[], None] | None:
        with self._changed:
            self._is_busy = False
            self._changed.notify_all()
            while not (self._queue or self._is_stopped):
                is_idle = not self._changed.wait(_HEALING_SECONDS) and not self._queue
                if is_idle and self._last and not (self._is_suspended or self._is_stopped):
                    self._is_busy = True
                    return bind(self._heal, self._last)
            self._is_busy = bool(self._queue)
            return bind(self._update, *self._queue.popleft()) if self._queue else None

    def _update(self, snapshot: Snapshot, update: PendingUpdate) -> None:
        try:
            update._outcome.set_result(self._send(snapshot, update.stall_seconds))
        except BaseException as error:
            snapshot.decline()
            if not isinstance(error, SupersededError):
                _log.warning("the update to version %d failed: %s", update.version, error)
            elif self._fleet.watcher:
                self._fleet.watcher.note_unsent(update.version, update.stall_seconds, "superseded")
            update._outcome.set_exception(error)

    def _send(self, snapshot: Snapshot, stall_seconds: float) -> DriverReport:
        fleet, self._last = self._fleet, None
        # One that has been overwritten needs no engine, and its offer only gives the reason.
        current = fleet.begin([] if snapshot.has_ended else None, has_snapshot=True)
        current.stall = stall_seconds
        try:
            current.send(snapshot)
        finally:
            if current.is_over:
                fleet.note_update(current)
        self._last, report = snapshot, current.report()
        fleet.demand(current.engines, f"took version {current.version}", report)
        return report

    def _heal(self, snapshot: Snapshot) -> None:
        try:
            if engines := self._fleet.behind():
                self._send_again(snapshot, engines)
        except InvalidError:
            # The trainer may be changing the list of engines. An update raises if it stays bad.
            pass
        except Exception as error:
            _log.warning("no engine can catch up until the next update: %s", error)
            self._last = None

    def _send_again(self, snapshot: Snapshot, engines: list[Engine]) -> None:
        current = self._fleet.begin(engines, has_snapshot=True)
        current.version = snapshot.version
        try:
            if not all(each.failure for each in current.engines):
                current.send(snapshot)
        except SupersededError:
            self._last = None
            return
        except Error as error:
            _log.warning("version %d could not be sent again: %s", snapshot.version, error)
        finally:
            snapshot.decline()
        self._fleet.note_healing(current)
