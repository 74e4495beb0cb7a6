"""What a registry asks at each scrape. It has one for all exports, since names must not repeat."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary

from weightsync._errors import InvalidError, UnsupportedError
from weightsync.metrics._families import FAMILIES
from weightsync.metrics._tally import Histogram, Tally

_lock = threading.Lock()
_collectors: WeakKeyDictionary[Any, Collector] = WeakKeyDictionary()


def _empty_families() -> dict[str, Any]:
    from prometheus_client import core

    kinds = {
        "gauge": core.GaugeMetricFamily,
        "counter": core.CounterMetricFamily,
        "histogram": core.HistogramMetricFamily,
    }
    return {
        name: kinds[kind](f"weightsync_{name}", f"{text}.", labels=["endpoint", *labels])
        for name, (kind, text, labels) in FAMILIES.items()
    }


class Collector:
    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}

    def _open_tallies(self) -> dict[str, Tally]:
        self._tallies = {name: each for name, each in self._tallies.items() if each.is_open()}
        return self._tallies

    def add(self, name: str, tally: Tally) -> None:
        # A path need not be UTF-8, and one such label would fail the whole scrape.
        label = name.encode(errors="backslashreplace").decode()
        with _lock:
            if label in self._open_tallies():
                raise InvalidError(f"this registry already has {label!r}; give another name=")
            self._tallies[label] = tally

    def describe(self) -> list[Any]:
        return list(_empty_families().values())

    def collect(self) -> list[Any]:
        with _lock:
            tallies = list(self._open_tallies().items())
        families = _empty_families()
        for label, tally in tallies:
            for name, labels, value in tally.samples():
                values = value.buckets_and_sum() if isinstance(value, Histogram) else (value,)
                families[name].add_metric([label, *labels], *values)
        return [family for family in families.values() if family.samples]


def collector_of(registry: Any) -> Collector:
    """None stands for the client's own registry."""
    try:
        import prometheus_client
    except ImportError:
        raise UnsupportedError("to export metrics, pip install prometheus-client") from None
    registry = prometheus_client.REGISTRY if registry is None else registry
    if not isinstance(registry, prometheus_client.CollectorRegistry):
        raise InvalidError(f"registry must be a CollectorRegistry, not a {type(registry).__name__}")
    with _lock:
        if registry not in _collectors:
            made: Any = Collector()
            registry.register(made)
            _collectors[registry] = made
        return _collectors[registry]
