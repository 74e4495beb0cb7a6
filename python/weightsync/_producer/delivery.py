"""What `publish` gives when it does not wait."""

from __future__ import annotations

import math
import time

from weightsync import _native
from weightsync._checks import checked_timeout
from weightsync._errors import PendingError, from_status
from weightsync._report import Report, conclude

# Between two of these, Ctrl-C is heard.
_SLICE = 0.05


class Delivery:
    """A snapshot on its way to the consumers. Dropping it does not stop that.

    Any thread may use it, also after the producer is closed.
    """

    def __init__(self, native: _native.Delivery, version: int) -> None:
        self._native = native
        self._version = version

    @property
    def version(self) -> int:
        return self._version

    @property
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._native.done()

    def wait(self, timeout: float | None = None) -> Report:
        """Returns or raises what a `publish` that waits would have.

        It raises `SupersededError` if a newer version came before enough consumers had accepted,
        and `PendingError`, a `TimeoutError`, if there is no outcome within `timeout` seconds.
        """
        deadline = time.monotonic() + checked_timeout(timeout, math.inf)
        while True:
            left = max(deadline - time.monotonic(), 0.0)
            outcome = self._native.wait(min(left, _SLICE))
            if left <= _SLICE or not isinstance(from_status(*outcome[:2]), PendingError):
                return conclude(outcome, 0.0)

    def __repr__(self) -> str:
        state = "done" if self.done else "pending"
        return f"<weightsync.Delivery of version {self._version}, {state}>"
