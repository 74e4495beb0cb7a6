"""How long each step of an update may take."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass
from numbers import Real

from weightsync._errors import InvalidError, TimeoutError

_LONGEST = 365 * 86400


@dataclass(frozen=True)
class Deadlines:
    """The seconds that an engine has for each step. None turns a step off."""

    connect: float | None = 60
    pause: float | None = 60
    transfer: float | None = 600
    finish: float | None = 120
    reset_cache: float | None = 30
    set_version: float | None = 30
    resume: float | None = 30
    check: float | None = 300

    def __post_init__(self) -> None:
        for step, seconds in asdict(self).items():
            is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
            if not (seconds is None or (is_number and 0 < seconds <= _LONGEST)):
                raise InvalidError(
                    f"the deadline of {step} must be seconds, above 0 and up to a year, "
                    f"or None to turn it off; not {seconds!r}"
                )


class Deadline:
    """The time by which a step must end."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """The seconds that remain. Raises `TimeoutError` if there are none."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise self.missed()
        return left

    def missed(self) -> TimeoutError:
        return TimeoutError(f"it did not finish within {self.seconds:g} s")
