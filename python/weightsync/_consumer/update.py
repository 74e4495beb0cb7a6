"""One offered version, and the ways to read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from numbers import Real
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, TypeVar

from weightsync import _native
from weightsync._checks import checked_integer, checked_numbers
from weightsync._consumer.receiver import Batch, BatchReader, Names, Receiver, TensorInfo
from weightsync._errors import CancelledError, InvalidError, reason_for_peer
from weightsync._tensors.frameworks import FrameworkName
from weightsync._tensors.weights import Weights, is_module

if TYPE_CHECKING:
    from weightsync._consumer.consumer import Consumer

__all__ = ["Batch", "TensorInfo", "Update"]

Result = TypeVar("Result")


def _check_has_run(result: object) -> None:
    """Otherwise the update would commit though nothing was loaded."""
    if isinstance(result, CoroutineType | GeneratorType | AsyncGeneratorType):
        if isinstance(result, CoroutineType):
            result.close()
        raise InvalidError(
            f"the callback gave a {type(result).__name__} object, which load does not run; "
            "pass a plain function, or loop over batches()"
        )


class Update:
    """A version on offer. Read it once, by `apply`, `load` or `batches`, before the next poll.

    Reading commits it, except after `begin` or `hold`, or inside `with update:`. Any failure ends
    it, tells the producer why, and leaves the consumer dirty if anything was written or handed
    over.
    """

    def __init__(self, consumer: Consumer, receiver: Receiver, version: int, partial: bool) -> None:
        self._consumer = consumer  # which would close if it were collected
        self._receiver = receiver
        self._turn = receiver.turn
        self._version = version
        self._partial = partial

    @property
    def version(self) -> int:
        return self._version

    @property
    def partial(self) -> bool:
        """Whether it has only some tensors, on top of the previous version."""
        return self._partial

    @property
    def tensors(self) -> list[TensorInfo] | None:
        """What it holds; None if the producer sends from an iterator with no list."""
        with self._receiver.native as native:
            self._check_current()
            listed = self._receiver.list_tensors() if native.has_manifest() else None
        return None if listed is None else list(listed)

    def _listing(self) -> tuple[TensorInfo, ...] | None:
        """`tensors` as one object for as long as updates have the same.

        With no list it gives what arrived, once the update has been read and awaits its commit.
        """
        with self._receiver.native:
            self._check_current()
            return self._receiver.list_tensors()

    def _check_current(self) -> None:
        if self._turn != self._receiver.turn:
            raise InvalidError(f"the update to version {self._version} ended at a later poll")

    def _step(self, work: Callable[[_native.Consumer], Result], touches: bool = True) -> Result:
        """Holds the consumer, and aborts the update if `work` raises.

        Unless the work `touches` the update, a poll may give it again afterwards.
        Not a context manager: Ctrl-C can strike inside one, and would leave the consumer held.
        """
        with self._receiver.native as native:
            self._check_current()
            if touches:
                self._receiver.untouched = None
            try:
                return work(native)
            except BaseException as error:
                self._receiver.untouched = None
                native.abort(reason_for_peer(error))
                raise

    def apply(
        self,
        target: Weights,
        *,
        only: Names = None,
        strict: bool = True,
        allow_missing: bool = False,
        allow_unexpected: bool = False,
        cast: bool = False,
    ) -> None:
        """Writes a module's or a mapping's tensors in place, after the work on the current stream.

        When it returns, every stream sees the new values. `only` takes a subset, by names or shell
        patterns. A tensor of the target that is not sent is an error unless `allow_missing`, and
        one that is sent but not in the target unless `allow_unexpected`; `strict=False` is both.
        `cast` converts floats, whatever the setting of that name is.
        """

        def write(_: _native.Consumer) -> None:
            options = only, strict, allow_missing, allow_unexpected, cast
            views = self._receiver.aim(target, *options, is_partial=self._partial)
            self._receiver.write(target, views, self._partial)

        self._step(write)

    def load(
        self,
        callback: Callable[[Batch], object],
        *,
        only: Names = None,
        borrow: bool = False,
        framework: FrameworkName | None = None,
    ) -> None:
        """Calls `callback` with lists of (name, tensor), in the producer's order.

        The tensors are whole, contiguous, on the consumer's device, and the callback's to keep.
        With `borrow` they are instead views of the transport's memory, which saves a copy: they
        may be strided, must not be written, and are valid only until the callback returns and the
        work that it queued on the current stream has run.
        """

        def hand_over(_: _native.Consumer) -> None:
            if not callable(callback):
                raise InvalidError(f"the callback is a {type(callback).__name__}, not callable")
            if is_module(callback):
                raise InvalidError("load takes a function; to write into a module, call apply")
            reader = BatchReader(self._receiver, only, borrow, framework)
            while (batch := reader.read()) is not None:
                _check_has_run(callback(batch))
                # The next batch can then have this one's memory.
                del batch

        self._step(hand_over)

    def batches(
        self, *, only: Names = None, borrow: bool = False, framework: FrameworkName | None = None
    ) -> Iterator[Batch]:
        """`load` as a loop. Borrowed tensors are valid until the next batch is asked for."""
        reader = self._step(lambda _: BatchReader(self._receiver, only, borrow, framework))

        def read(_: _native.Consumer) -> Batch | None:
            # The loop's body does not hold the consumer, so a close must wait.
            self._receiver.lend(borrow)
            return reader.read()

        try:
            yield from iter(lambda: self._step(read), None)
        except GeneratorExit:
            # If the update was begun, its commit or abort is still to come, with a better reason.
            if not self._receiver.is_begun:
                with suppress(InvalidError, CancelledError):
                    self.abort("the consumer stopped reading before the last batch")
            raise
        finally:
            if self._turn == self._receiver.turn:
                self._receiver.lend(False)

    def begin(self) -> None:
        """After this, reading does not commit, and any end but `commit` leaves it dirty."""

        def start(native: _native.Consumer) -> None:
            native.begin()
            self._receiver.is_begun = True

        self._step(start)

    def hold(self, seconds: float) -> None:
        """After this, reading does not commit, and `commit` or `abort` must follow.

        For `seconds` from now the producer is told that this consumer is at work, so `timeout`
        does not run. Unlike `begin`, it does not make the consumer dirty. It may be repeated.
        """

        def keep(native: _native.Consumer) -> None:
            if not isinstance(seconds, Real):
                raise InvalidError(f"seconds must be a number, not {seconds!r}")
            native.hold(float(seconds))
            self._receiver.is_begun = True

        self._step(keep, touches=False)

    def find_unused(self, unused: Iterable[int]) -> list[int]:
        """Takes the indices of the tensors that this rank does not use; gives those that none does.

        Every rank of a replica calls it, and it waits for them all. Call it before the update is
        read, or after that and before its commit. It writes nothing.
        """
        return self._step(
            lambda native: native.find_unused(checked_numbers("unused", unused)), touches=False
        )

    def report_loader(self, count: int, why: str) -> None:
        """Before the commit: tells the producer how many tensors the engine's own loader took."""

        def note(native: _native.Consumer) -> None:
            native.report_loader(checked_integer("count", count, 0), reason_for_peer(why))

        self._step(note, touches=False)

    def commit(self) -> None:
        """Ends an update that was begun or held, and read to its end."""

        def finish(native: _native.Consumer) -> None:
            self._receiver.is_begun = False
            native.commit()

        self._step(finish)

    def abort(self, reason: str | BaseException = "the consumer aborted the update") -> None:
        """Declines or ends the update, and tells the producer why. Does nothing if it has ended."""

        def give_up(native: _native.Consumer) -> None:
            self._receiver.is_begun = False
            native.abort(reason_for_peer(reason))

        if self._turn == self._receiver.turn:
            self._step(give_up)

    def __enter__(self) -> Update:
        self.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            # A closed consumer has aborted already, and must not hide the exception.
            with suppress(InvalidError, CancelledError):
                self.abort(error)
        elif self._receiver.is_begun or self._turn != self._receiver.turn:
            self.commit()

    def __repr__(self) -> str:
        return f"<weightsync.Update to version {self._version}{', partial' * self._partial}>"
