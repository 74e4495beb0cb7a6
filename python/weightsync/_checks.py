"""Checks of the numbers that callers give."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from numbers import Real

from weightsync._errors import InvalidError

Sizes = tuple[int, ...]


def checked_integer(what: str, value: int, least: int, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidError(f"{what} must be an integer, not {value!r}") from None
    if number < least:
        raise InvalidError(f"{what} must be at least {least}, not {number}")
    if number > most:
        raise InvalidError(f"{what} must be at most {most}, not {number}")
    return number


def checked_sizes(what: str, sizes: Iterable[int]) -> Sizes:
    try:
        numbers = tuple(map(operator.index, sizes))
    except TypeError:
        raise InvalidError(f"{what} must be a sequence of integers, not {sizes!r}") from None
    if numbers and not 0 <= min(numbers) <= max(numbers) < 2**63:
        raise InvalidError(f"{what} {list(numbers)} has a number that is negative or too large")
    return numbers


def checked_numbers(what: str, numbers: Iterable[int]) -> tuple[int, ...]:
    """For ids and indices, which the library takes as unsigned 64-bit integers."""
    try:
        checked = tuple(map(operator.index, numbers))
    except TypeError:
        raise InvalidError(
            f"{what} must be an iterable of integers, not {numbers!r:.200}"
        ) from None
    if checked and not 0 <= min(checked) <= max(checked) < 2**64:
        raise InvalidError(f"{what} has a number that is negative or too large")
    return checked


def checked_timeout(timeout: float | None, otherwise: float) -> float:
    if timeout is None:
        return otherwise
    if not (isinstance(timeout, Real) and timeout >= 0):
        raise InvalidError(f"timeout must be None or seconds from 0 up, not {timeout!r}")
    return float(timeout)
