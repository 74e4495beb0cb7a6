"""A sync's figures, in the metrics that verl logs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, wraps
from typing import Any

from weightsync._report import Report

PAUSE = "weightsync/pause_seconds"

_unlogged: dict[str, float] = {}


def metrics_of(report: Report) -> dict[str, float]:
    fields = ("bytes", "wire_bytes", "seconds", "waiting_seconds")
    return {f"weightsync/{field}": getattr(report, field) for field in fields}


def log_with_next_step(metrics: Mapping[str, float]) -> None:
    """Most of verl's trainers throw away what a sync returns, and its logger has no hook."""
    _extend_logger()
    _unlogged.update(metrics)


@cache
def _extend_logger() -> None:
    from verl.utils.tracking import Tracking

    original = Tracking.log

    @wraps(original)
    def log(tracking: Any, data: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        merged = {**_unlogged, **data}
        _unlogged.clear()
        original(tracking, merged, *args, **kwargs)

    Tracking.log = log
