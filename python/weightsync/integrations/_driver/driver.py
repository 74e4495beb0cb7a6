"""The trainer's side: takes several engines through an update, side by side."""

from __future__ import annotations

import inspect
import logging
import time
import weakref
from collections.abc import Iterable, Mapping
from functools import partial as bind
from typing import Any, Literal, overload

from weightsync._checks import checked_integer
from weightsync._errors import InvalidError
from weightsync._handle import Path
from weightsync._producer.producer import Producer, _checked_version
from weightsync._tensors.weights import Weights
from weightsync.integrations._driver import producer_settings
from weightsync.integrations._driver.background import Background, PendingUpdate
from weightsync.integrations._driver.deadlines import Deadlines
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.fleet import Fleet, Watcher, check_engines
from weightsync.integrations._driver.outgoing import Outgoing
from weightsync.integrations._driver.progress import SECONDS_AFTER_CTRL_C
from weightsync.integrations._driver.publisher import Publisher
from weightsync.integrations._driver.report import DriverReport
from weightsync.integrations._driver.round import Round

_log = logging.getLogger("weightsync")

_PUBLISH_OPTIONS = inspect.signature(Producer.publish).parameters.keys() - {"before_offer"}


def _check_publish(version: int, options: Mapping[str, Any]) -> int:
    producer_settings.refuse_count(options)
    if unknown := options.keys() - _PUBLISH_OPTIONS:
        raise InvalidError(f"an update has no argument called {min(unknown)}")
    if not options.get("wait", True):
        raise InvalidError("transfer must wait, since the engines are paused; use update")
    return _checked_version(version)


class Driver:
    """Opens a producer, and takes `engines` through each update that it publishes.

    `endpoint`, `config` and the other settings are the producer's; with no endpoint it takes a
    private one. `engine_settings` are for the workers' consumers. With apply="atomic" there, the
    engines go on generating while they receive a version. An update pauses at most `max_paused`
    engines at a time, and raises unless `required` come through it; both are all by default. Every
    rank of a trainer makes the same calls, and only rank 0 talks to the engines. One thread at a
    time may use a driver.

    After the first update, an engine that restarts or is added is taken out of service. It is
    brought up to date from the snapshot of an update with wait=False, or else by the next update.

    Before `sources.lora_adapter`, it sends the base to each engine that is not known to hold it.
    With `engines_have_base` it never does, and the caller vouches that they hold the trainer's.
    """

    def __init__(
        self,
        engines: Iterable[Engine],
        endpoint: str | None = None,
        *,
        deadlines: Deadlines | None = None,
        required: int | None = None,
        max_paused: int | None = None,
        engine_settings: Mapping[str, object] | None = None,
        engines_have_base: bool = False,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        if not isinstance(engines, Iterable) or isinstance(engines, str):
            raise InvalidError(f"engines must be a list of them, not a {type(engines).__name__}")
        listed, deadlines = check_engines(engines), deadlines or Deadlines()
        if not isinstance(engines_have_base, bool):
            raise InvalidError(f"engines_have_base is True or False, not {engines_have_base!r}")
        required = None if required is None else checked_integer("required", required, 0)
        max_paused = None if max_paused is None else checked_integer("max_paused", max_paused, 1)
        chosen = producer_settings.choose(
            config,
            {"endpoint": endpoint, **settings},
            engine_settings,
            tells_endpoint=getattr(deadlines, "connect", None) is not None,
        )
        chosen.check_deadlines(deadlines)
        self.producer = Producer(config=config, **chosen.producer)
        self._needs_snapshots = max_paused is not None and not chosen.is_staged
        self._outgoing = Outgoing(self.producer.setting, engines_have_base)
        self._publisher = Publisher(self.producer, self._outgoing, chosen.is_staged)
        self._fleet = Fleet(
            self.producer,
            chosen,
            listed,
            deadlines,
            required,
            max_paused,
            shares_engines=engines_have_base,
            advice_on=self._outgoing.advice_on,
        )
        self._background = Background(self._fleet)
        self._round: Round | None = None
        weakref.finalize(self, self._background.stop)

    @property
    def engines(self) -> list[Engine]:
        """It may be changed at any time. An update keeps those that it began with."""
        return self._fleet.engines

    @engines.setter
    def engines(self, engines: list[Engine]) -> None:
        self._fleet.engines = engines

    @property
    def deadlines(self) -> Deadlines:
        return self._fleet.deadlines

    @deadlines.setter
    def deadlines(self, deadlines: Deadlines) -> None:
        self._fleet.deadlines = deadlines

    @property
    def _watcher(self) -> Watcher | None:
        return self._fleet.watcher

    @_watcher.setter
    def _watcher(self, watcher: Watcher) -> None:
        self._fleet.watcher = watcher

    def register(self, weights: Weights) -> None:
        """Names the model, source or mapping that `update` sends when it is given none.

        Workers on this host then copy straight from its GPU memory. See `Producer.register`.
        """
        source = self._outgoing.source_to_register(weights)
        self.producer.register(source)
        self._outgoing.note_registered(weights, source)

    def unregister(self) -> None:
        """Returns once no worker maps the registered weights, so that they can be freed."""
        self.producer.unregister()
        self._outgoing.note_registered(None, None)

    def connect(self) -> None:
        """Connects the engines now, and raises if too few do. An update would do it otherwise."""
        try:
            self._background.suspend()
            engines = self._fleet.begin().engines
        finally:
            if self._round is None:
                self._background.proceed()
        if self._watcher:
            self._watcher.note_connect(engines)
        self._fleet.demand(engines, "connected", None)

    @overload
    def update(
        self, weights: Any = None, *, version: int, wait: Literal[True] = True, **options: Any
    ) -> DriverReport: ...

    @overload
    def update(
        self, weights: Any = None, *, version: int, wait: Literal[False], **options: Any
    ) -> PendingUpdate: ...

    @overload
    def update(
        self, weights: Any = None, *, version: int, wait: bool, **options: Any
    ) -> DriverReport | PendingUpdate: ...

    def update(
        self, weights: Any = None, *, version: int, wait: bool = True, **options: Any
    ) -> DriverReport | PendingUpdate:
        """Checks, pauses, updates and resumes the engines. It takes `Producer.publish`'s arguments.

        A model goes through `sources.from_model`, so it has its checkpoint's names.
        No engine is paused until the trainer's tensors, and the engine's own check, have passed.

        With `wait=False` it returns as soon as it has copied the weights. An update that has begun
        goes on to all engines, and of those that wait behind it only the newest follows. One that
        does wait comes after them all.
        """
        version = _check_publish(version, options)
        if not wait:
            return self._update_in_background(weights, version, options)
        if self._needs_snapshots:
            raise InvalidError(
                "with max_paused, each group of engines reads the weights in its own pause; pass "
                'wait=False so that they come from a snapshot, or set apply="atomic" in '
                "engine_settings"
            )
        try:
            self._begin(pauses=False)
            self.transfer(weights, version=version, **options)
            return self.resume()
        finally:
            self._background.proceed()

    def _update_in_background(
        self, weights: Any, version: int, options: Mapping[str, Any]
    ) -> PendingUpdate:
        started = time.perf_counter()
        self._fleet.checked_engines()
        try:
            snapshot = self._publisher.take_snapshot(weights, version, options)
        except Exception:
            if self._watcher:
                self._watcher.note_unsent(version, time.perf_counter() - started, "failed")
            raise
        update, self._round = PendingUpdate(version, time.perf_counter() - started), None
        self._background.proceed()
        self._background.submit(snapshot, update)
        return update

    def pause(self) -> None:
        """Begins an update in three calls: connects the engines that need it, and pauses all."""
        self._begin(pauses=True)

    def _begin(self, pauses: bool) -> None:
        started, self._round = time.perf_counter(), None
        try:
            self._background.suspend()
            self._round = self._fleet.begin()
        except BaseException:
            self._background.proceed()
            raise
        if pauses:
            self._round.pause()
        self._round.stall += time.perf_counter() - started

    def transfer(self, weights: Any = None, *, version: int, **options: Any) -> None:
        """Publishes to the paused engines. If the trainer fails, those still unwritten resume."""
        started = time.perf_counter()
        current = self._round
        if current is None or current.version is not None:
            raise InvalidError("transfer must come once after each pause")
        current.version = _check_publish(version, options)
        self._background.forget_snapshot()
        try:
            current.publish(bind(self._publisher.publish, current, weights, options))
        finally:
            current.stall += time.perf_counter() - started
            if current.is_over:
                self._fleet.note_update(current)

    def resume(self) -> DriverReport:
        """Ends an update: resumes each engine that holds the version, or that wrote nothing."""
        started = time.perf_counter()
        current = self._round
        if current is None:
            raise InvalidError("resume must come once after each pause")
        # If it is over, the trainer's own failure has been noted and raised already.
        if not current.is_over:
            if current.version is None:
                current.abandon("nothing was transferred")
            else:
                current.conclude()
            current.stall += time.perf_counter() - started
            self._fleet.note_update(current)
        self._round = None
        self._background.proceed()
        if current.version is not None:
            self._publisher.note_outcome(current.engines)
        report = current.report()
        if not current.why_abandoned:
            self._fleet.demand(current.engines, f"took version {current.version}", report)
        return report

    def close(self) -> None:
        """Waits for the updates that are under way, and closes the producer.

        The engines stay as they are, and can serve another driver.
        """
        try:
            self._background.close()
        except BaseException:
            # After Ctrl-C, the producer must not wait for the same update again.
            try:
                self._background.suspend(SECONDS_AFTER_CTRL_C)
            finally:
                self.producer.cancel()
            raise
        finally:
            if paused := ", ".join(self.producer._paused_since):
                _log.warning("engines %s stay paused until an update succeeds", paused)
            self.producer.close()
            self._outgoing.note_registered(None, None)
            self._fleet.hang_up()

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and self._round and self._round.version is None:
                self.resume()
        finally:
            self.close()
