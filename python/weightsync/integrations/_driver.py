"""The trainer's side: takes several engines through an update, side by side."""

from __future__ import annotations

import inspect
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial as bind
from typing import Any

from weightsync._checks import checked_integer
from weightsync._errors import (
    CorruptError,
    Error,
    InvalidError,
    MismatchError,
    PeerError,
    SettingsError,
    TimeoutError,
    TransportError,
    reason_for_peer,
)
from weightsync._handle import Path
from weightsync._producer import Producer, _checked_version
from weightsync._report import Report
from weightsync.integrations import _program, _stand_ins, _workers
from weightsync.integrations._deadlines import Deadline, Deadlines
from weightsync.integrations._engine import Engine
from weightsync.integrations._progress import Progress, spawn
from weightsync.integrations._report import DriverReport, EngineError

_log = logging.getLogger("weightsync")

# Rank 0 waits with the engines paused. The other ranks wait for it to connect and pause them.
_ACCEPT_TIMEOUT_OF_RANK_0 = "60s"
_ACCEPT_TIMEOUT_OF_OTHERS = "10min"
_PLACE_KEYS = ("name", "replica", "rank", "world_size")
_WORKERS_KEYS = ("apply", "cast", "spare_device", "stripes", "verify")
# How long a request whose outcome is already known may take to return and tell more.
_LINGER_SECONDS = 2.0
# What a publish raises when too few consumers commit.
_CONSUMER_FAULTS = (CorruptError, MismatchError, PeerError, TimeoutError, TransportError)


@dataclass
class _Round:
    """An update, from the pause to the resume."""

    engines: list[Progress]
    stall: float = 0.0
    version: int | None = None
    transfer: Report | None = None
    published: Future[None] = field(default_factory=Future)

    @property
    def alive(self) -> list[Progress]:
        return [each for each in self.engines if not each.has_failed]


def _refuse_count(options: Mapping[str, object]) -> None:
    if "consumers" in options:
        raise InvalidError("a driver counts the engines' workers itself; set required instead")


def _refuse_workers_keys(settings: Mapping[str, object]) -> None:
    """A producer would accept them, and the workers would never hear of them."""
    for key in _WORKERS_KEYS:
        if settings.get(key) is not None:
            raise SettingsError(f"only the workers read {key}; put it in engine_settings")


def _check_publish(version: int, options: Mapping[str, Any]) -> int:
    _refuse_count(options)
    if unknown := options.keys() - inspect.signature(Producer.publish).parameters.keys():
        raise InvalidError(f"publish has no argument called {min(unknown)}")
    if not options.get("wait", True):
        raise InvalidError("a driver must wait for the transfer, to know which engines may resume")
    return _checked_version(version)


def _checked_for_workers(settings: Mapping[str, str]) -> dict[str, Any]:
    """Gives those in effect. A worker could tell of a bad one only in its engine's log."""
    for key in _PLACE_KEYS:
        if key in settings:
            raise SettingsError(f"each worker gets its own {key}; leave it out of engine_settings")
    # The file lies on the engines' hosts.
    flags = {key: text for key, text in settings.items() if key != "config"}
    found = _program.settings_in_effect("consumer", None, flags)
    # The producer's report would then not say whether a worker has loaded the version.
    if found["apply"] != "in-place":
        raise InvalidError("a driver's engines read while paused, so apply must be in-place")
    return found


def _side_by_side(work: Callable[[Progress], None], engines: Iterable[Progress]) -> None:
    for call in [spawn(bind(work, each)) for each in engines]:
        call.result()


class Driver:
    """Opens a producer, and takes `engines` through each update that it publishes.

    `endpoint`, `config` and the other settings are the producer's. `engine_settings` are for the
    workers' consumers. An update raises unless `required` engines come through it, by default all.
    Every rank of a trainer makes the same calls, and only rank 0 talks to the engines. One thread
    at a time may use a driver.
    """

    def __init__(
        self,
        engines: Iterable[Engine],
        endpoint: str | None = None,
        *,
        deadlines: Deadlines | None = None,
        required: int | None = None,
        engine_settings: Mapping[str, object] | None = None,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        if not isinstance(engines, Iterable) or isinstance(engines, str):
            raise InvalidError(f"engines must be a list of them, not a {type(engines).__name__}")
        self.engines = list(engines)
        """It may be changed between updates."""
        self.deadlines = deadlines or Deadlines()
        self._check_arguments()
        self._required = None if required is None else checked_integer("required", required, 0)
        if not isinstance(engine_settings, Mapping | None):
            kind = type(engine_settings).__name__
            raise InvalidError(f"engine_settings must be a mapping, not a {kind}")
        _refuse_count(settings)
        _refuse_workers_keys(settings)
        given = _program.texts_of(settings)
        place = {key: text for key, text in given.items() if key in _PLACE_KEYS}
        self._drives = _program.settings_in_effect("producer", config, place)["rank"] in (0, "auto")
        if "accept_timeout" not in given:
            # It follows `timeout` unless a variable or the file sets it, so those still win.
            otherwise = _ACCEPT_TIMEOUT_OF_RANK_0 if self._drives else _ACCEPT_TIMEOUT_OF_OTHERS
            found = _program.settings_in_effect("producer", config, place | {"timeout": otherwise})
            given |= _program.texts_of({"accept_timeout": found["accept_timeout"]})
        self._engine_settings = {
            "apply": "in-place",
            "accept_timeout": given["accept_timeout"],
            **_program.texts_of(engine_settings or {}),
        }
        self._poll_seconds: float = _checked_for_workers(self._engine_settings)["accept_timeout"]
        options: dict[str, Any] = {**given, "consumers": 1}
        self.producer = Producer(endpoint, config=config, **options)
        self._connected: dict[Engine, int] = {}
        self._transfers: dict[Engine, Future[None]] = {}
        self._polls_end = 0.0
        self._round: _Round | None = None

    def _check_arguments(self) -> None:
        if not isinstance(self.deadlines, Deadlines):
            raise InvalidError(f"deadlines must be a Deadlines, not {self.deadlines!r}")
        names = set()
        for engine in self.engines:
            if not isinstance(engine, Engine):
                kind = type(engine).__name__
                raise InvalidError(f"expected an Engine, such as vllm.Vllm(url), not a {kind}")
            if engine.name in names:
                raise InvalidError(f"two engines are called {engine.name}")
            names.add(engine.name)

    def update(self, weights: Any = None, *, version: int, **options: Any) -> DriverReport:
        """`pause`, `transfer` and `resume`. The arguments are those of `Producer.publish`."""
        _check_publish(version, options)
        self.pause()
        self.transfer(weights, version=version, **options)
        return self.resume()

    def connect(self) -> None:
        """Connects the engines now, and raises if too few do. An update would do it otherwise."""
        engines = self._connect_all()
        self._demand(engines, "connected", None)

    def _connect_all(self) -> list[Progress]:
        self._check_arguments()
        if not self._drives:
            return []
        if not self.engines and self._required != 0:
            raise InvalidError("the driver has no engines; to go on without any, set required=0")
        engines = [Progress(engine) for engine in self.engines]
        present: Counter[str] = Counter()
        # Connecting would meet the same failure, and report it.
        with suppress(Error):
            present = _workers.count_connected(_program.status_of(self.producer))
        # An engine that was restarted has lost its consumers.
        self._connected = {
            engine: workers
            for engine, workers in self._connected.items()
            if engine in self.engines and present[engine.name] >= workers
        }
        self._transfers = {key: call for key, call in self._transfers.items() if not call.done()}
        _side_by_side(self._connect, [e for e in engines if e.engine not in self._connected])
        for progress in engines:
            # With `connect` turned off there may be more than have come, but there is at least one.
            seen = max(present[progress.engine.name], 1)
            progress.workers = self._connected.get(progress.engine, seen)
            progress.is_connected = progress.engine in self._connected
        return engines

    def _connect(self, progress: Progress) -> None:
        engine = progress.engine
        if self.deadlines.connect is None:
            return
        settings = _program.access_to(self.producer) | {"timeout": self.producer.setting("timeout")}
        settings |= self._engine_settings | {"name": engine.name}
        workers = 0
        # Workers that still wait for a failed update would take this one for it. The end of their
        # poll is not the engine's fault, so the deadline starts after it.
        earlier = [self._transfers[engine]] if engine in self._transfers else []
        wait(earlier, max(self._polls_end - time.monotonic(), 0))

        def connect(deadline: Deadline) -> None:
            nonlocal workers
            wait(earlier, deadline.left())
            workers = engine.connect(settings, deadline)
            if not (isinstance(workers, int) and workers > 0):
                raise InvalidError(f"connect must give a number of workers, not {workers!r}")
            _workers.await_workers(
                self.producer, engine.name, workers, settings["endpoint"], deadline
            )

        progress.run("connect", self.deadlines.connect, connect)
        if not progress.has_failed:
            self._connected[engine] = workers

    def pause(self) -> None:
        """Begins an update: connects the engines that need it, and then pauses all of them."""
        started = time.perf_counter()
        if self._round is not None:
            self._forget(self._round.engines)
            self._round = None
        self._round = current = _Round(self._connect_all())

        def pause(progress: Progress) -> None:
            if self.deadlines.pause is not None:
                progress.paused_at = time.perf_counter()
            progress.run("pause", self.deadlines.pause, progress.engine.pause)

        _side_by_side(pause, current.alive)
        current.stall += time.perf_counter() - started

    def transfer(self, weights: Any = None, *, version: int, **options: Any) -> None:
        """Publishes to the paused engines. If the trainer's side fails, they all stay paused."""
        started = time.perf_counter()
        current = self._round
        if current is None or current.version is not None:
            raise InvalidError("transfer must come once after each pause")
        current.version = _check_publish(version, options)
        # Engines that have failed so far are not waited for.
        workers = sum(each.workers for each in current.alive)
        watcher = self._start_transfers(current, current.version)
        try:
            current.transfer = self.producer.publish(
                weights, version=version, consumers=max(workers, 1), **options
            )
        except BaseException as error:
            # If the fault may be the engines', `resume` names them.
            report = error.report if isinstance(error, _CONSUMER_FAULTS) else None
            if report is None or not (self._drives or report.committed):
                self._abandon(current, error)
                raise
            current.transfer = report
        finally:
            current.published.set_result(None)
            # Its consumers must not be offered the next update.
            wait(watcher)
            current.stall += time.perf_counter() - started

    def _start_transfers(self, current: _Round, version: int) -> list[Future[None]]:
        """Gives the thread that watches them, if there is one."""
        seconds = self.deadlines.transfer
        if not self._drives or (seconds is None and current.alive):
            return []
        self._polls_end = time.monotonic() + self._poll_seconds
        awaited = current.alive
        for progress in awaited:
            request = bind(progress.engine.transfer, version)
            progress.transfer = spawn(bind(progress.run, "transfer", seconds, request))
            self._transfers[progress.engine] = progress.transfer
        return [spawn(bind(_stand_ins.watch, self.producer, awaited, current.published))]

    def _abandon(self, current: _Round, error: BaseException) -> None:
        self._round = None
        self._forget(current.engines)
        if paused := ", ".join(each.engine.name for each in current.engines if each.paused_at):
            reason = reason_for_peer(error).decode()
            _log.warning("engines %s stay paused, since the trainer failed: %s", paused, reason)

    def resume(self) -> DriverReport:
        """Ends an update: takes each engine that holds the version through the remaining steps."""
        started = time.perf_counter()
        current = self._round
        if current is None or current.version is None:
            raise InvalidError("resume must come after a pause and a transfer")
        _side_by_side(bind(self._conclude, current, current.version), current.engines)
        self._round = None
        self._forget(each for each in current.engines if each.has_failed)
        engines = [each.report() for each in current.engines]
        report = DriverReport(
            version=current.version,
            stall_seconds=current.stall + time.perf_counter() - started,
            transfer=current.transfer,
            updated=[each for each in engines if not each.step],
            failed=[each for each in engines if each.step],
        )
        self._demand(current.engines, f"took version {current.version}", report)
        return report

    def _conclude(self, current: _Round, version: int, progress: Progress) -> None:
        engine, deadlines = progress.engine, self.deadlines
        assert current.transfer is not None
        shortfall = _workers.shortfall(current.transfer, engine.name, progress.workers)
        if progress.transfer is not None:
            wait([progress.transfer], _LINGER_SECONDS if shortfall else None)
        if shortfall:
            progress.fail("transfer", shortfall)
        progress.run("finish", deadlines.finish, engine.finish)
        progress.run("reset_cache", deadlines.reset_cache, engine.reset_cache)
        progress.run("set_version", deadlines.set_version, bind(engine.set_version, version))
        progress.run("resume", deadlines.resume, engine.resume)
        if deadlines.resume is not None and not progress.has_failed:
            progress.resumed_at = time.perf_counter()

    def _forget(self, engines: Iterable[Progress]) -> None:
        """They may have been restarted by the next update."""
        for progress in engines:
            self._connected.pop(progress.engine, None)

    def _demand(self, engines: list[Progress], outcome: str, report: DriverReport | None) -> None:
        failed = [each.report() for each in engines if each.has_failed]
        reasons = [f"engine {each.name} failed at {each.step}: {each.reason}" for each in failed]
        passed = len(engines) - len(failed)
        if self._drives and passed < (len(engines) if self._required is None else self._required):
            summary = f"{passed} of {len(engines)} engines {outcome}"
            if not failed:
                summary += f", but {self._required} are required"
            error = EngineError("; ".join([summary, *reasons]))
            error.engines, error.report = report, report.transfer if report else None
            raise error
        for reason in reasons:
            _log.warning("%s", reason)

    def close(self) -> None:
        """Closes the producer. The engines stay as they are, and can serve another driver."""
        self.producer.close()

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
