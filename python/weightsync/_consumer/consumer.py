"""The inference worker's side."""

from __future__ import annotations

import threading
from contextlib import suppress

from weightsync import _native
from weightsync._checks import checked_timeout
from weightsync._consumer.receiver import Names, Receiver
from weightsync._consumer.update import Update
from weightsync._errors import CancelledError, CorruptError, InvalidError
from weightsync._handle import Handle, Path
from weightsync._status import STATES, State
from weightsync._tensors import frameworks
from weightsync._tensors.frameworks import FrameworkName
from weightsync._tensors.weights import Weights

_ACCEPT_TIMEOUT = -1.0


class Consumer(Handle[_native.Consumer]):
    """Connects to a producer, which may start before or after, and takes its updates.

    Every setting is a keyword argument, and `config` names a YAML or INI file of them. `framework`
    is the default for `Update.load`. One thread at a time may use a consumer and its updates; any
    may read `state`, `version` and `dirty`.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        config: Path | None = None,
        framework: FrameworkName | None = None,
        **settings: object,
    ) -> None:
        frameworks.check_name(framework)
        super().__init__(_native.Consumer, config, {"endpoint": endpoint, **settings})
        self._receiver = Receiver(self._native, self._streams, framework)
        self._at_close: tuple[State, int] | None = None

    def _read_state(self) -> tuple[State, int]:
        if self._at_close is not None:
            return self._at_close
        state, version = self._native.state()
        return STATES[state], version

    @property
    def state(self) -> State:
        return self._read_state()[0]

    @property
    def version(self) -> int | None:
        """The version that is held whole; None in any state but "ready"."""
        state, version = self._read_state()
        return version if state == "ready" else None

    @property
    def dirty(self) -> bool:
        """True if the weights are partly overwritten: do not serve until a full update commits."""
        return self.state == "dirty"

    @property
    def transport(self) -> str | None:
        """That of the last accepted update."""
        return self._native.transport() or None

    def bind(
        self,
        target: Weights,
        *,
        only: Names = None,
        strict: bool = True,
        allow_missing: bool = False,
        allow_unexpected: bool = False,
        cast: bool = False,
    ) -> None:
        """Says ahead of time what `Update.apply` will be given; the arguments are the same.

        With apply="atomic" the spare copy then mirrors the target from the first version on,
        instead of holding whole tensors. An empty mapping goes back to those.
        """
        with self._native:
            self._receiver.aim(target, only, strict, allow_missing, allow_unexpected, cast)

    def poll(self, timeout: float | None = None) -> Update | None:
        """The update on offer, or None if there is none within `timeout` seconds.

        With no `timeout` it waits for `accept_timeout`, and then raises `TimeoutError`. Nothing is
        accepted or written yet. An earlier update that was begun but not finished is aborted.
        """
        seconds = checked_timeout(timeout, _ACCEPT_TIMEOUT)
        with self._native as native:
            offer = None
            try:
                offer = native.poll(seconds)
            finally:
                self._receiver.note_offer(offer)
            return Update(self, self._receiver, *offer) if offer else None

    def verify(self, target: Weights) -> None:
        """Rereads the target of the last `apply`, and checks that it still holds what was sent.

        If not, it raises `CorruptError`, whose `names` are the tensors that differ, and the
        consumer becomes dirty.
        """
        names: list[str] = []
        with self._native as native:
            views = self._receiver.bind(target)
            try:
                native.verify(self._streams.after(views.place), names)
            except CorruptError as error:
                error.names = tuple(names)
                raise

    def release(self) -> None:
        """Frees the scratch memory and plans that updates took, and the spare copy if it is idle.

        The next update makes new ones.
        """
        with self._native as native:
            native.release()

    def close(self) -> None:
        # It is already closed, or was inherited through a fork.
        with suppress(InvalidError, CancelledError):
            state, version = self._read_state()
            self._at_close = "dirty" if state == "updating" else state, version
            if self._receiver.borrower == threading.get_ident():
                # The rest waits for the loop to end, and the producer need not.
                with self._native as native:
                    native.abort(b"the consumer was closed")
        super().close()

    def __repr__(self) -> str:
        return f"<weightsync.Consumer on {self.setting('endpoint')!r}>"
