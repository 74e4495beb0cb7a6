"""An update that the workers take into spare copies while they generate, and then switch to."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial as bind

from weightsync import ConsumerStatus
from weightsync._consumer.update import TensorInfo
from weightsync._tensors.frameworks import DTYPE_NAMES
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.deadlines import Deadline
from weightsync.integrations._driver.progress import Progress, side_by_side
from weightsync.integrations._driver.report import EngineError
from weightsync.integrations._driver.round import LINGER_SECONDS, Round
from weightsync.integrations._driver.threads import spawn


class StagedRound(Round):
    """The publish needs nothing of the engines. Each is checked and paused only after it."""

    _RECEIVING = "stage"
    _timers: Sequence[Future[None]] = ()

    def _groups(self) -> list[list[Progress]]:
        return [self.engines]

    def offer(self, version: int, is_partial: bool, listing: int) -> None:
        side_by_side(self._count_workers, (each for each in self._alive if not each.workers))
        if unprepared := [each for each in self._alive if each.checked != (listing, is_partial)]:
            side_by_side(bind(self._prepare, self._tensors(), (listing, is_partial)), unprepared)
        for progress in self._alive:
            self._invite(progress)
        self._timers = [spawn(bind(self._time, each)) for each in self._alive]
        self._invite_others()

    def _tensors(self) -> list[TensorInfo] | None:
        if (rows := self._producer._native.offered_tensors()) is None:
            return None
        return [TensorInfo(name, DTYPE_NAMES[dtype], shape) for name, dtype, _, shape, *_ in rows]

    def _prepare(
        self, tensors: list[TensorInfo] | None, terms: tuple[int, bool], progress: Progress
    ) -> None:
        prepare = bind(progress.engine.prepare, tensors, terms[1])
        progress.run("check", self._deadlines.check, prepare)
        progress.checked = None if progress.failure else terms

    def _time(self, progress: Progress) -> None:
        progress.run("stage", self._deadlines.transfer, lambda _: self._is_published.wait())
        if progress.failure:
            self._drop(progress)

    def conclude(self) -> None:
        wait(self._timers)
        limit = self._terms.max_paused
        self._turns = threading.Semaphore(limit or len(self.engines))
        super().conclude()

    def _turn_of(self, progress: Progress) -> AbstractContextManager[object]:
        return self._turns if self._is_serving(progress) else nullcontext()

    def _conclude(self, progress: Progress) -> None:
        if shortfall := self._shortfall(progress):
            progress.fail("stage", shortfall)
        if not progress.failure:
            assert self.version is not None
            progress.run("check", self._deadlines.check, bind(progress.engine.check, self.version))
        with self._turn_of(progress):
            self._pause(progress)
            if not progress.failure:
                # After a failure here some workers may have switched, so the engine stays paused.
                progress.run("transfer", self._deadlines.transfer, bind(self._switch, progress))
                self._finish(progress)
            elif progress.paused_at:
                self._resume_unwritten(progress)
                # Its workers may still hold the spare, which only a new connection frees.
                progress.is_unharmed = False

    def _switch(self, progress: Progress, deadline: Deadline) -> None:
        def count(status: list[ConsumerStatus]) -> int:
            return sum(row.version == self.version for row in self._own(progress, status))

        assert self.version is not None
        progress.engine.transfer(self.version, deadline)
        if progress.engine.guards_weights:
            return
        workers = progress.workers
        status = _workers.watch(self._producer, LINGER_SECONDS, lambda s: count(s) >= workers)
        if count(status) < workers:
            raise EngineError(f"{count(status)} of its {workers} workers have switched")
