"""Answers a loader's questions about values, which a dry run does not have."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

Site = tuple[CodeType, int]
"""The instruction of the loader that asks."""

_OWN_PACKAGES = ("torch.", "weightsync._recorder.")


def _asker() -> Site:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_OWN_PACKAGES):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


class Guesses:
    """Every test is answered with `truth`, except at `flipped`. Every number is 1."""

    def __init__(self, truth: bool = False, flipped: Site | None = None) -> None:
        self.truth = truth
        self.tests: set[Site] = set()
        self.numbers = 0
        """How many the loader has read, less those that it has only stored in a weight."""
        self._flipped = flipped

    def test(self, likely: bool | None = None) -> bool:
        site = _asker()
        self.tests.add(site)
        return (self.truth if likely is None else likely) != (site == self._flipped)

    def number(self) -> int:
        self.numbers += 1
        return 1
