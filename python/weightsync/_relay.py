"""One process for a site or a host, which passes each version on."""

from __future__ import annotations

import time
from collections.abc import Mapping

from weightsync import _native
from weightsync._errors import InvalidError
from weightsync._handle import Handle, Path, _path_of, _texts_of
from weightsync._report import Report, make_report
from weightsync._status import ConsumerStatus, Overview, make_overview, make_status

_WAKE_SECONDS = 0.05


class Relay(Handle[_native.Relay]):
    """Receives each version from `upstream` once, and serves it on `endpoint` until it is closed.

    A thread of the library's does the work, and any thread may make any call. The settings are for
    both sides, and `upstream_settings` take their place towards `upstream`.
    """

    def __init__(
        self,
        upstream: str,
        endpoint: str | None = None,
        *,
        upstream_settings: Mapping[str, object] | None = None,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        if not isinstance(upstream, str):
            raise InvalidError(f"upstream is an endpoint, not a {type(upstream).__name__}")
        if not isinstance(upstream_settings, Mapping | None):
            kind = type(upstream_settings).__name__
            raise InvalidError(f"upstream_settings must be a mapping, not a {kind}")
        own = _texts_of(settings) | _texts_of({**(upstream_settings or {}), "endpoint": upstream})
        self._watcher: object = None
        """See `metrics.export`."""
        super().__init__(_native.Relay, config, {"endpoint": endpoint, **settings})
        try:
            with self._native:
                self._endpoint = self._native.start(_path_of(config), own)
        except BaseException:
            self.close()
            raise

    @property
    def endpoint(self) -> str:
        """What consumers should connect to, with the real port if 0 was asked for."""
        return self._endpoint

    @property
    def version(self) -> int | None:
        """The version that it holds whole, or None."""
        self._native.is_serving()
        return self._native.version()

    def status(self) -> list[ConsumerStatus]:
        """What it knows of each of its consumers, and of those behind further relays."""
        self._native.is_serving()
        return [make_status(raw) for raw in self._native.survey()]

    def take_reports(self) -> list[Report]:
        """The reports of what it has sent since the last call, late joiners' too; the last 256."""
        self._native.is_serving()
        return [make_report(raw, 0.0) for raw in iter(self._native.take_report, None)]

    def _overview(self) -> Overview | None:
        """None once it is closed or has stopped."""
        return make_overview(self._native.overview())

    def serve_forever(self) -> None:
        """Delivers its log until it is closed. Like every call, it raises if it has stopped."""
        while self._native.is_serving():
            time.sleep(_WAKE_SECONDS)

    def __repr__(self) -> str:
        return f"<weightsync.Relay on {self.setting('endpoint')}>"
