"""One update of several engines, from the check to the resume."""

from __future__ import annotations

import threading
import time
from concurrent.futures import wait
from functools import partial as bind

from weightsync import ConsumerStatus
from weightsync._producer.producer import Producer
from weightsync._report import Report
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.progress import Progress, side_by_side
from weightsync.integrations._driver.report import EngineError
from weightsync.integrations._driver.threads import spawn

# How long a request, or a worker's message, may take to arrive once its outcome is known.
_LINGER_SECONDS = 2.0
_WAKE_SECONDS = 0.05


class Round:
    """The publishing thread calls `offer` from within the publish, and then `end_transfer`."""

    def __init__(
        self, producer: Producer, engines: list[Progress], deadlines: Deadlines, patience: float
    ) -> None:
        """`patience` is how long workers that connect by themselves have to do so."""
        self.engines = engines
        self.version: int | None = None
        self.transfer: Report | None = None
        self.base_transfer: Report | None = None
        self.stall = 0.0
        self.why_abandoned = ""
        self._producer = producer
        self._deadlines = deadlines
        self._patience = patience
        self._is_for_base = False
        self._is_published = threading.Event()
        self._dropping = threading.Lock()

    def for_base(self, engines: list[Progress]) -> Round:
        """The part of this round in which some of its engines take the base under an adapter."""
        part = Round(self._producer, engines, self._deadlines, self._patience)
        part.version, part._is_for_base = self.version, True
        return part

    @property
    def _alive(self) -> list[Progress]:
        return [each for each in self.engines if not each.failure]

    def pause(self) -> None:
        def pause(progress: Progress) -> None:
            progress.paused_at = time.perf_counter()
            self._producer._mark_paused(progress.engine.name, True)
            progress.run("pause", self._deadlines.pause, progress.engine.pause)

        if self._deadlines.pause is not None:
            side_by_side(pause, (each for each in self._alive if each.paused_at is None))

    def check(self, version: int, is_partial: bool, listing: int) -> None:
        """`listing` identifies the list of tensors, and is 0 if there is none."""
        if listing and self._deadlines.check is not None:
            unchecked = (each for each in self._alive if each.checked != (listing, is_partial))
            side_by_side(bind(self._check, version, (listing, is_partial)), unchecked)

    def offer(self, version: int, is_partial: bool, listing: int) -> None:
        self.check(version, is_partial, listing)
        self.pause()
        side_by_side(self._count_workers, (each for each in self._alive if not each.workers))
        for progress in self._alive:
            self._invite(progress)
        for progress in self.engines:
            if progress.failure:
                self._drop(progress)
            elif self._deadlines.transfer is not None:
                progress.transfer = spawn(bind(self._request_transfer, version, progress))
        # Such as `weightsync consume`.
        others = [row.id for row in self._producer.status() if not _workers.engine_of(row.name)]
        self._producer.invite([] if self._is_for_base else others, awaited=False)

    def _count_workers(self, progress: Progress) -> None:
        """Workers that connect by themselves are all there once no more have come for a while."""

        def count(status: list[ConsumerStatus]) -> int:
            return len(_workers.connected(status, progress.engine.name))

        def has_more(status: list[ConsumerStatus]) -> bool:
            return count(status) > progress.workers

        seconds = self._patience
        while has_more(status := _workers.watch(self._producer, seconds, has_more)):
            progress.workers, seconds = count(status), _LINGER_SECONDS
        if not progress.workers:
            progress.fail("transfer", "none of its workers connected")

    def _invite(self, progress: Progress) -> None:
        def rows_of(status: list[ConsumerStatus]) -> list[ConsumerStatus]:
            return _workers.connected(status, progress.engine.name)

        def have_left_last_update(status: list[ConsumerStatus]) -> bool:
            return not any(
                row.step == "none" and row.state == "updating" for row in rows_of(status)
            )

        # A request may overtake an abort, and the worker's poll would then give the aborted offer.
        rows = rows_of(_workers.watch(self._producer, _LINGER_SECONDS, have_left_last_update))
        progress.workers = max(progress.workers, len(rows))
        progress.consumers = [row.id for row in rows]
        if len(rows) < progress.workers:
            progress.fail(
                "transfer", f"{len(rows)} of its {progress.workers} workers are connected"
            )
        else:
            self._producer.invite(progress.consumers)
            if progress.engine.relay:
                # A relay withdraws an offer of its own only once it has this one.
                _workers.watch(self._producer, _LINGER_SECONDS, have_left_last_update)

    def _drop(self, progress: Progress, consumers: list[int] | None = None) -> None:
        """A thread that is late must not take them out of the next update."""
        reason = progress.failure[1] if progress.failure else "its engine did not make it accept"
        with self._dropping:
            if not self._is_published.is_set():
                self._producer.drop(progress.consumers if consumers is None else consumers, reason)

    def _own(self, progress: Progress, status: list[ConsumerStatus]) -> list[ConsumerStatus]:
        return [row for row in status if row.id in progress.consumers]

    def _check(self, version: int, terms: object, progress: Progress) -> None:
        def have_answered(status: list[ConsumerStatus]) -> bool:
            return all(row.step != "offered" for row in self._own(progress, status))

        def check(deadline: Deadline) -> None:
            progress.engine.check(version, deadline)
            rows = self._own(
                progress, _workers.watch(self._producer, _LINGER_SECONDS, have_answered)
            )
            if refusals := [(row.name, row.error) for row in rows if row.step == "failed"]:
                progress.is_unharmed = all(row.connection == "connected" for row in rows)
                raise EngineError("; ".join(_workers.explain(refusals)))

        if type(progress.engine).check is not Engine.check:
            if not progress.workers:
                self._count_workers(progress)
            self._invite(progress)
            progress.run("check", self._deadlines.check, check)
            progress.checked = None if progress.failure else terms

    def _request_transfer(self, version: int, progress: Progress) -> None:
        seconds = self._deadlines.transfer
        progress.run("transfer", seconds, bind(progress.engine.transfer, version))
        if progress.failure:
            self._drop(progress)
        else:
            spawn(bind(self._drop_idle, progress))

    def _drop_idle(self, progress: Progress) -> None:
        """The engine has answered, so a worker that has not accepted by now never will."""
        if not self._is_published.wait(_LINGER_SECONDS):
            rows = self._own(progress, self._producer.status())
            self._drop(progress, [row.id for row in rows if row.step in ("offered", "checked")])

    def end_transfer(self, report: Report | None) -> None:
        self.transfer = report
        with self._dropping:
            self._is_published.set()

    def conclude(self, why_abandoned: str = "") -> None:
        """Resumes each engine that holds the version, or still holds the one before."""
        self.why_abandoned = why_abandoned
        side_by_side(bind(self._conclude, why_abandoned), self.engines)

    def conclude_base(self) -> None:
        """Leaves each engine that has taken the base paused, and ready for another transfer."""

        def conclude(progress: Progress) -> None:
            self._await_transfer("", progress)
            progress.run("finish", self._deadlines.finish, progress.engine.finish)
            if not progress.failure:
                progress.has_new_base, progress.transfer = True, None

        side_by_side(conclude, self.engines)

    def _await_transfer(self, why_abandoned: str, progress: Progress) -> None:
        engine, shortfall = progress.engine, why_abandoned
        if not shortfall and self.transfer is not None:
            shortfall = _workers.shortfall(self.transfer, engine.name, progress.workers) or ""
        if shortfall:
            self._end_polls(progress, shortfall)
            progress.fail("transfer", shortfall)
        elif progress.transfer is not None:
            wait([progress.transfer])

    def _conclude(self, why_abandoned: str, progress: Progress) -> None:
        engine, deadlines = progress.engine, self._deadlines
        self._await_transfer(why_abandoned, progress)
        if progress.failure:
            if progress.failure[0] in ("check", "pause", "transfer") and progress.paused_at:
                self._resume_unwritten(progress)
            return
        assert self.version is not None
        progress.run("finish", deadlines.finish, engine.finish)
        progress.run("reset_cache", deadlines.reset_cache, engine.reset_cache)
        progress.run("set_version", deadlines.set_version, bind(engine.set_version, self.version))
        progress.run("resume", deadlines.resume, engine.resume)
        if not progress.failure:
            self._note_resume(progress)

    def _note_resume(self, progress: Progress) -> None:
        if self._deadlines.resume is not None:
            progress.resumed_at = time.perf_counter()
        # With that step off the caller resumes it, and the driver will never hear of that.
        self._producer._mark_paused(progress.engine.name, False)

    def _end_polls(self, progress: Progress, reason: str) -> None:
        """Workers whose request came after the offer's end would wait out `accept_timeout`."""
        end = time.monotonic() + _LINGER_SECONDS
        while progress.transfer and time.monotonic() < end:
            if wait([progress.transfer], _WAKE_SECONDS).done:
                return
            self._producer.drop(progress.consumers, reason)

    def _is_unwritten(self, progress: Progress) -> bool:
        def rows_of(status: list[ConsumerStatus]) -> list[ConsumerStatus]:
            return _workers.connected(status, progress.engine.name)

        def is_settled(status: list[ConsumerStatus]) -> bool:
            return all(row.state != "updating" for row in rows_of(status))

        if progress.has_new_base:
            return False
        rows = rows_of(_workers.watch(self._producer, _LINGER_SECONDS, is_settled))
        # A commit may have taken effect though the producer never heard of it.
        if progress.transfer and any(row.version == self.version for row in rows):
            return False
        # A new consumer is empty, whatever an earlier one did to the weights.
        clean = ("ready", "empty") if progress.engine.guards_weights else ("ready",)
        return len(rows) >= max(progress.workers, 1) and all(row.state in clean for row in rows)

    def _resume_unwritten(self, progress: Progress) -> None:
        engine, deadlines = progress.engine, self._deadlines
        progress.is_unharmed = False
        if (progress.transfer and not progress.transfer.done()) or not self._is_unwritten(progress):
            return
        if (progress.transfer or engine.guards_weights) and (
            deadlines.finish is None or progress.attempt("cancel", deadlines.finish, engine.cancel)
        ):
            return
        progress.is_unharmed = not progress.attempt("resume", deadlines.resume, engine.resume)
        if progress.is_unharmed:
            self._note_resume(progress)
