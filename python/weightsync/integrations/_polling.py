"""How an engine's worker gets the update that its request names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from weightsync._consumer.consumer import Consumer
from weightsync._consumer.update import Update
from weightsync._errors import MismatchError, TimeoutError


@contextmanager
def polled(
    consumer: Consumer, version: int | None, timeout: float | None = None
) -> Iterator[Update]:
    """Refuses another `version`, unless that is None. The producer hears of any error."""
    update = consumer.poll(timeout)
    if update is None:
        endpoint = consumer.setting("endpoint")
        raise TimeoutError(f"nothing was offered on {endpoint} within {timeout:g} s")
    try:
        if version not in (None, update.version):
            raise MismatchError(f"it expected version {version!r}, not {update.version}")
        yield update
    except Exception as error:
        update.abort(error)
        raise
