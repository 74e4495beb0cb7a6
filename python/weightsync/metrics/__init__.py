"""Prometheus metrics of a running producer, driver or relay. It needs prometheus-client."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weightsync._errors import InvalidError
from weightsync._producer.producer import Producer
from weightsync._relay import Relay
from weightsync.integrations._driver.driver import Driver
from weightsync.metrics._collector import collector_of
from weightsync.metrics._driver import DriverTally
from weightsync.metrics._producer import ProducerTally
from weightsync.metrics._relay import RelayTally

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

__all__ = ["export"]


def export(
    source: Producer | Driver | Relay,
    *,
    name: str | None = None,
    registry: CollectorRegistry | None = None,
) -> None:
    """Adds its metrics to `registry`, by default the client's own, from now until it is closed.

    It opens no port: serve the registry, as with `prometheus_client.start_http_server`. Each series
    has the label `endpoint`, which is `name` or else the producer's endpoint. Of a trainer's ranks
    above 0, it exports only the stall.
    """
    if not isinstance(source, Producer | Driver | Relay):
        kind = type(source).__name__
        raise InvalidError(f"expected a Producer, a Driver or a Relay, not a {kind}")
    if not (name is None or (isinstance(name, str) and name)):
        raise InvalidError(f"name must be some text, not {name!r}")
    if source._watcher is not None:
        raise InvalidError(f"this {type(source).__name__} is exported already")
    if (source.producer if isinstance(source, Driver) else source)._overview() is None:
        raise InvalidError(f"this {type(source).__name__} is closed")
    collector = collector_of(registry)
    if isinstance(source, Driver):
        of_driver = DriverTally(source)
        collector.add(name or source.producer.endpoint, of_driver)
        source._watcher = of_driver
    elif isinstance(source, Relay):
        of_relay = RelayTally(source)
        collector.add(name or source.endpoint, of_relay)
        source._watcher = of_relay
    else:
        of_producer = ProducerTally(source)
        collector.add(name or source.endpoint, of_producer)
        source._watcher = of_producer
