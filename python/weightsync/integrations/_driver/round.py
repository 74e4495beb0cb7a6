"""One update of several engines, from the check to the resume."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial as bind
from itertools import chain
from typing import NamedTuple

from weightsync import ConsumerStatus
from weightsync._errors import (
    CorruptError,
    MismatchError,
    PeerError,
    SupersededError,
    TimeoutError,
    TransportError,
    reason_for_peer,
)
from weightsync._producer.producer import Producer
from weightsync._report import Report
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.progress import Progress, side_by_side
from weightsync.integrations._driver.report import DriverReport, EngineError, combined
from weightsync.integrations._driver.snapshot import Snapshot
from weightsync.integrations._driver.threads import call_while_repeating, spawn
from weightsync.integrations._models import RESTARTED

_log = logging.getLogger("weightsync")

CONSUMER_FAULTS = (CorruptError, MismatchError, PeerError, TimeoutError, TransportError)
"""What a publish raises when too few consumers commit."""

# How long a request, or a worker's message, may take to arrive once its outcome is known.
LINGER_SECONDS = 2.0
_WAKE_SECONDS = 0.05


class Terms(NamedTuple):
    deadlines: Deadlines
    patience: float
    """How long workers that connect by themselves have to do so."""
    max_paused: int | None
    is_rank_0: bool


class Round:
    """The publishing thread calls `publish`, `offer` from within that, and then `conclude`."""

    _RECEIVING = "transfer"
    """The step in which the workers receive the weights."""

    def __init__(
        self, producer: Producer, engines: list[Progress], terms: Terms, invites_others: bool
    ) -> None:
        """The others are the consumers that are no engine's, such as `weightsync consume`."""
        self.engines = engines
        self.version: int | None = None
        self.transfer: Report | None = None
        self.base_transfer: Report | None = None
        self.stall = 0.0
        self.why_abandoned = ""
        self.is_over = False
        self._producer = producer
        self._terms = terms
        self._deadlines = terms.deadlines
        self._invites_others = invites_others
        self._is_published = threading.Event()
        self._dropping = threading.Lock()

    def part(self, engines: list[Progress], is_first: bool = False) -> Round:
        """A publish of their own for some of its engines."""
        part = type(self)(self._producer, engines, self._terms, is_first and self._invites_others)
        part.version = self.version
        return part

    @property
    def _alive(self) -> list[Progress]:
        return [each for each in self.engines if not each.failure]

    def _is_serving(self, progress: Progress) -> bool:
        return not progress.failure and progress.engine.name not in self._producer._paused_since

    def report(self) -> DriverReport:
        engines = [each.report(self.transfer) for each in self.engines]
        return DriverReport(
            version=self.version,
            stall_seconds=self.stall,
            transfer=self.transfer,
            updated=[each for each in engines if not each.step],
            failed=[each for each in engines if each.step],
            base_transfer=self.base_transfer,
        )

    # ---- Publishing ----

    def publish(self, publish: Callable[[], Report]) -> None:
        """If the trainer is at fault, it abandons the round and raises."""
        try:
            self.end_transfer(publish())
        except SupersededError:
            raise
        except BaseException as error:
            self.end_transfer(getattr(error, "report", None))
            # If the fault may be the engines', the report names them.
            told = self.transfer if isinstance(error, CONSUMER_FAULTS) else None
            if told is None or not (self._terms.is_rank_0 or told.committed or told.staged):
                self.abandon(f"the trainer failed: {reason_for_peer(error).decode()}")
                raise

    def _groups(self) -> list[list[Progress]]:
        """Those that are paused together. Engines that serve nothing anyway join the first."""
        serving = [each for each in self.engines if self._is_serving(each)]
        size = self._terms.max_paused or len(serving) or 1
        later = [serving[start : start + size] for start in range(size, len(serving), size)]
        return [[each for each in self.engines if each not in serving[size:]], *later]

    def send(self, snapshot: Snapshot) -> None:
        """The whole round, with an offer of the snapshot for each group of engines."""
        self.version, groups = snapshot.version, self._groups()
        for progress in self.engines:
            progress.engine.lora_name = snapshot.lora_name
        for number, group in enumerate(groups, 1):
            part, later = self.part(group, is_first=number == 1), groups[number:]
            invite = bind(part.offer, snapshot.version, False)
            try:
                part.publish(bind(snapshot.offer, invite, is_last=not later))
            finally:
                self.transfer = combined(self.transfer, part.transfer)
                if part.why_abandoned:
                    self.part(list(chain(*later))).abandon(part.why_abandoned)
                    self.why_abandoned, self.is_over = part.why_abandoned, True
            part.conclude()
        self.is_over = True

    def _pause(self, progress: Progress) -> None:
        if self._deadlines.pause is None or progress.failure or progress.paused_at is not None:
            return
        progress.paused_at = time.perf_counter()
        self._producer._mark_paused(progress.engine.name, True)
        progress.run("pause", self._deadlines.pause, progress.engine.pause)

    def pause(self) -> None:
        side_by_side(self._pause, (each for each in self._alive if each.paused_at is None))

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
        self._invite_others()

    def _invite_others(self) -> None:
        others = [row.id for row in self._producer.status() if not _workers.engine_of(row.name)]
        self._producer.invite(others if self._invites_others else [], awaited=False)

    def _count_workers(self, progress: Progress) -> None:
        """Workers that connect by themselves are all there once no more have come for a while."""

        def count(status: list[ConsumerStatus]) -> int:
            return len(_workers.connected(status, progress.engine.name))

        def has_more(status: list[ConsumerStatus]) -> bool:
            return count(status) > progress.workers

        seconds = self._terms.patience
        while has_more(status := _workers.watch(self._producer, seconds, has_more)):
            progress.workers, seconds = count(status), LINGER_SECONDS
        if not progress.workers:
            progress.fail(self._RECEIVING, "none of its workers connected")

    def _invite(self, progress: Progress) -> None:
        def rows_of(status: list[ConsumerStatus]) -> list[ConsumerStatus]:
            return _workers.connected(status, progress.engine.name)

        def have_left_last_update(status: list[ConsumerStatus]) -> bool:
            return not any(
                row.step == "none" and row.state == "updating" for row in rows_of(status)
            )

        # A request may overtake an abort, and the worker's poll would then give the aborted offer.
        rows = rows_of(_workers.watch(self._producer, LINGER_SECONDS, have_left_last_update))
        progress.workers = max(progress.workers, len(rows))
        progress.consumers = [row.id for row in rows]
        if len(rows) < progress.workers:
            progress.fail(
                self._RECEIVING, f"{len(rows)} of its {progress.workers} workers are connected"
            )
        else:
            self._producer.invite(progress.consumers)
            if progress.engine.relay:
                # A relay withdraws an offer of its own only once it has this one.
                _workers.watch(self._producer, LINGER_SECONDS, have_left_last_update)

    def _invite_newer(self, progress: Progress, deadline: Deadline) -> None:
        """A relay's word lags, so the invited may be the consumers that `connect` has replaced."""
        deadline.left()
        ids = [row.id for row in _workers.connected(self._producer.status(), progress.engine.name)]
        if len(ids) >= progress.workers and set(ids) != set(progress.consumers):
            progress.consumers = ids
            self._producer.invite(ids)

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
            call_while_repeating(
                bind(progress.engine.check, version, deadline),
                _WAKE_SECONDS,
                bind(self._invite_newer, progress, deadline),
            )
            rows = self._own(
                progress, _workers.watch(self._producer, LINGER_SECONDS, have_answered)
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
        if not self._is_published.wait(LINGER_SECONDS):
            rows = self._own(progress, self._producer.status())
            self._drop(progress, [row.id for row in rows if row.step in ("offered", "checked")])

    def end_transfer(self, report: Report | None) -> None:
        self.transfer = report
        with self._dropping:
            self._is_published.set()

    # ---- Ending ----

    def conclude(self) -> None:
        """Resumes each engine that holds the version, or still holds the one before."""
        self.is_over = True
        side_by_side(self._conclude, self.engines)

    def abandon(self, reason: str) -> None:
        self.why_abandoned = reason
        for progress in self.engines:
            progress.is_unharmed |= not (
                progress.failure or progress.paused_at or progress.transfer
            )
        self.conclude()
        if paused := ", ".join(each.engine.name for each in self.engines if each.is_paused):
            _log.warning(
                "engines %s stay paused until an update succeeds, since %s", paused, reason
            )

    def conclude_base(self) -> None:
        """Leaves each engine that has taken the base paused, and ready for another transfer."""

        def conclude(progress: Progress) -> None:
            self._await_transfer(progress)
            progress.run("finish", self._deadlines.finish, progress.engine.finish)
            if not progress.failure:
                progress.has_new_base, progress.transfer = True, None

        side_by_side(conclude, self.engines)

    def _shortfall(self, progress: Progress) -> str:
        if self.why_abandoned or self.transfer is None:
            return self.why_abandoned
        is_staged = self._RECEIVING == "stage"
        return _workers.shortfall(self.transfer, progress.engine.name, progress.workers, is_staged)

    def _await_transfer(self, progress: Progress) -> None:
        if shortfall := self._shortfall(progress):
            self._end_polls(progress, shortfall)
            progress.fail("transfer", shortfall)
        elif progress.transfer is not None:
            wait([progress.transfer])

    def _conclude(self, progress: Progress) -> None:
        self._await_transfer(progress)
        if not progress.failure:
            self._finish(progress)
        elif progress.failure[0] in ("check", "pause", "transfer") and progress.paused_at:
            self._resume_unwritten(progress)

    def _finish(self, progress: Progress) -> None:
        engine, deadlines = progress.engine, self._deadlines
        assert self.version is not None
        progress.run("finish", deadlines.finish, engine.finish)
        progress.run("reset_cache", deadlines.reset_cache, engine.reset_cache)
        name_version = bind(engine.set_version, self.version)
        unless_restarted = bind(self._unless_restarted, progress)
        progress.run("set_version", deadlines.set_version, bind(unless_restarted, name_version))
        progress.run("resume", deadlines.resume, bind(unless_restarted, engine.resume))
        if not progress.failure:
            self._note_resume(progress)

    def _unless_restarted(
        self, progress: Progress, step: Callable[[Deadline], None], deadline: Deadline
    ) -> None:
        """A new server would take the step too, and serve its own weights as this version."""
        engine, rows = progress.engine, self._own(progress, self._producer.status())
        has_lost_some = len(_workers.connected(rows, engine.name)) < len(progress.consumers)
        # Workers that connect by themselves may also leave by themselves.
        if has_lost_some and self._deadlines.connect is not None:
            if type(engine).has_restarted is Engine.has_restarted:
                raise EngineError("its workers were lost after the transfer, as in a restart")
            if engine.has_restarted(deadline):
                raise EngineError(RESTARTED)
        step(deadline)

    def _note_resume(self, progress: Progress) -> None:
        progress.is_held = False
        if self._deadlines.resume is not None:
            progress.resumed_at = time.perf_counter()
        # With that step off the caller resumes it, and the driver will never hear of that.
        self._producer._mark_paused(progress.engine.name, False)

    def _end_polls(self, progress: Progress, reason: str) -> None:
        """Workers whose request came after the offer's end would wait out `accept_timeout`."""
        end = time.monotonic() + LINGER_SECONDS
        while progress.transfer and time.monotonic() < end:
            if wait([progress.transfer], _WAKE_SECONDS).done:
                return
            self._producer.drop(progress.consumers, reason)

    def _is_unwritten(self, progress: Progress) -> bool:
        def rows_of(status: list[ConsumerStatus]) -> list[ConsumerStatus]:
            return _workers.connected(status, progress.engine.name)

        def is_settled(status: list[ConsumerStatus]) -> bool:
            return all(row.state != "updating" for row in rows_of(status))

        if progress.has_new_base or progress.is_held:
            return False
        rows = rows_of(_workers.watch(self._producer, LINGER_SECONDS, is_settled))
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
