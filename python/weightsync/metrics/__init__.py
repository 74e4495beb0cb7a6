"""Prometheus metrics of a running producer or driver. It needs the package prometheus-client."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weightsync._errors import InvalidError
from weightsync._producer.producer import Producer
from weightsync.integrations._driver.driver import Driver
from weightsync.metrics._collector import collector_of
from weightsync.metrics._driver import DriverTally
from weightsync.metrics._producer import ProducerTally

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

__all__ = ["export"]


def export(
    source: Producer | Driver, *, name: str | None = None, registry: CollectorRegistry | None = None
) -> None:
    """Adds its metrics to `registry`, by default the client's own, from now until it is closed.

    It opens no port: serve the registry, as with `prometheus_client.start_http_server`. Each series
    has the label `endpoint`, which is `name` or else the producer's endpoint. Of a trainer's ranks
    above 0, it exports only the stall.
    """
    if not isinstance(source, Producer | Driver):
        raise InvalidError(f"expected a Producer or a Driver, not a {type(source).__name__}")
    if not (name is None or (isinstance(name, str) and name)):
        raise InvalidError(f"name must be some text, not {name!r}")
    if source._watcher is not None:
        raise InvalidError(f"this {type(source).__name__} is exported already")
    collector = collector_of(registry)
    if isinstance(source, Driver):
        of_driver = DriverTally(source)
        collector.add(name or source.producer.endpoint, of_driver)
        source._watcher = of_driver
    else:
        of_producer = ProducerTally(source)
        collector.add(name or source.endpoint, of_producer)
        source._watcher = of_producer
