"""A sync's figures, in the metrics that verl logs, and for Prometheus."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, wraps
from typing import Any

from weightsync._errors import SettingsError
from weightsync._producer.producer import Producer
from weightsync._report import Report
from weightsync.integrations._driver.driver import Driver
from weightsync.metrics import export

PAUSE = "weightsync/pause_seconds"

_unlogged: dict[str, float] = {}


def metrics_of(report: Report) -> dict[str, float]:
    fields = ("bytes", "wire_bytes", "seconds", "waiting_seconds")
    return {f"weightsync/{field}": getattr(report, field) for field in fields}


def serve_metrics(source: Driver | Producer, address: tuple[str, int] | None) -> None:
    """A job's own code does not run in the Ray actor that has the source, so it cannot do this."""
    if address is None:
        return
    from prometheus_client import CollectorRegistry, start_http_server

    registry, (host, port) = CollectorRegistry(), address
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise SettingsError(
            f"cannot serve metrics on {host}:{port} ({error.strerror}); give as metrics_address a "
            "free port, and 0.0.0.0 or an address of the node that has the trainer's rank 0"
        ) from None
    # The endpoint changes with each run.
    export(source, name="verl", registry=registry)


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
