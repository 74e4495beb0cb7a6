"""Tells the library what a consumer wants, and takes batches from it."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from weightsync import _native
from weightsync._consumer.target_writes import count_write, counts_of, forget_casts
from weightsync._errors import Error, InvalidError
from weightsync._status import STATES
from weightsync._tensors import frameworks
from weightsync._tensors.frameworks import DTYPE_NAMES, FrameworkName
from weightsync._tensors.shards import FixedShards
from weightsync._tensors.streams import PINNED, Streams
from weightsync._tensors.values import Tensor
from weightsync._tensors.weight_changes import has_other_threads, without_published
from weightsync._tensors.weights import TensorTable, Weights, WeightsReader

if TYPE_CHECKING:
    from weightsync._native import Description

Batch = list[tuple[str, Tensor]]
Names = str | Iterable[str] | None


Allowed = tuple[bool, bool, bool]
"""Whether names may be missing, names may be unexpected, and floats may be converted."""


class TensorInfo(NamedTuple):
    """A tensor of an update, as the producer sends it."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Receiver:
    """What a consumer shares with its updates."""

    def __init__(
        self, native: _native.Consumer, streams: Streams, framework: FrameworkName | None
    ) -> None:
        self.native = native
        self.streams = streams
        self.framework = framework
        self.turn = 0
        """Tells the current update from those that a later poll has replaced."""
        self.untouched: tuple[int, bool] | None = None
        """The current offer, if it has not been begun or read: a poll may give it again."""
        self.is_begun = False
        """Whether it awaits a commit or an abort."""
        self.borrower: int | None = None
        """The thread whose loop has a borrowed batch."""
        self._targets = WeightsReader(writable=True)
        self._allowed = (False, False, False)
        self._bound: tuple[_native.Table, int, Allowed] | None = None
        self._counts: list[int] | None = None
        """Of changes to the target when the last apply ended, if that was of a partial update."""
        self._listing = 0
        self._tensors: tuple[TensorInfo, ...] = ()

    def note_offer(self, offer: tuple[int, bool] | None) -> None:
        if offer is None or offer != self.untouched:
            self.turn += 1
        self.untouched = offer
        self.is_begun = False
        self.borrower = None

    def lend(self, is_lent: bool) -> None:
        self.borrower = threading.get_ident() if is_lent else None
        self.native.lend(is_lent)

    def list_tensors(self) -> tuple[TensorInfo, ...] | None:
        """Those of the current update, as the same object for as long as they are the same."""
        listing = self.native.listing()
        if not listing:
            return None
        if listing != self._listing:
            tensors = tuple(
                TensorInfo(name, DTYPE_NAMES[dtype], shape)
                for name, dtype, _, shape, *_ in self.native.tensors()
            )
            if tensors != self._tensors:
                self._tensors = tensors
            self._listing = listing
        return self._tensors

    def bind(
        self, target: Weights, allowed: Allowed | None = None, *, is_partial: bool = False
    ) -> TensorTable:
        """By default, what was allowed before still is."""
        views = self._targets.read(target)
        if is_partial and not isinstance(target, FixedShards) and self._may_have_changed(views):
            # After a bind, the library compares the tensors that are left out with their digests.
            self._bound = None
        self._allowed = allowed or self._allowed
        bound = views.table, views.probe.renewals(), self._allowed
        if self._bound != bound:
            self._bound = None
            self.native.bind(views.table, *self._allowed)
            self._bound = bound
        return views

    def _may_have_changed(self, views: TensorTable) -> bool:
        return self._counts is None or -1 in self._counts or counts_of(views) != self._counts

    def select(self, only: Names) -> None:
        if only is None:
            self.native.select(())
            return
        patterns = (
            tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
        )
        if not patterns:
            raise InvalidError("only= names no tensor; leave it out to take them all")
        self.native.select(patterns)

    def aim(
        self,
        target: Weights,
        only: Names,
        strict: bool,
        missing: bool,
        unexpected: bool,
        cast: bool,
        is_partial: bool = False,
    ) -> TensorTable:
        """Selects and binds, by the arguments of `Update.apply`."""
        self.select(only)
        allowed = missing or not strict, unexpected or not strict, cast
        return self.bind(target, allowed, is_partial=is_partial)

    def write(self, target: Weights, views: TensorTable, is_partial: bool) -> None:
        """Applies the current update to the target, which has been bound as `views`."""
        is_fixed = isinstance(target, FixedShards)
        is_watched = has_other_threads() and not is_fixed
        # Fixed shards are aliases, with counts of their own that nothing reads.
        uncounted = [] if is_fixed else [without_published(views), views.wrappers]

        def count() -> None:
            while uncounted:
                count_write(uncounted.pop())

        def after_writes() -> None:
            count()
            self._counts = counts_of(views) if is_partial and not is_fixed else None
            if is_watched and self._targets.has_moved(target, views):
                raise InvalidError(
                    "a tensor of the target was replaced or given other memory during apply, so it "
                    "lacks the update; leave the target alone until apply returns"
                )

        try:
            self.native.apply(self.streams.after(views.place), after_writes)
        except BaseException:
            if self._may_have_written():
                count()
            raise
        finally:
            forget_casts()

    def _may_have_written(self) -> bool:
        try:
            return STATES[self.native.state()[0]] == "dirty"
        except Error:
            return True


class BatchReader:
    """Reads the current update, a batch at a time."""

    def __init__(
        self, receiver: Receiver, only: Names, borrow: bool, framework: FrameworkName | None
    ) -> None:
        receiver.select(only)
        self._receiver = receiver
        self._framework = frameworks.choose(framework or receiver.framework)
        self._borrow = borrow
        self._filling: dict[str, Tensor] = {}

    def _allocate(self, wanted: list[Description]) -> list[Tensor]:
        allocate = self._framework.allocate
        tensors = [allocate(description) for description in wanted]
        self._filling.update(zip([description[0] for description in wanted], tensors, strict=True))
        return tensors

    def read(self) -> Batch | None:
        # Wherever the tensors are, the caller may queue copies of them on its GPU.
        stream = self._receiver.streams.after(PINNED)
        native, cpu_only = self._receiver.native, self._framework.cpu_only
        if self._borrow:
            views = native.next_borrowed(stream, cpu_only)
            borrow = self._framework.borrow
            return None if views is None else [(view[0], borrow(view)) for view in views]
        names = native.next_owned(stream, cpu_only, self._allocate)
        return None if names is None else [(name, self._filling.pop(name)) for name in names]
