"""The trainer's side: takes several engines through an update, side by side."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from weightsync._checks import checked_integer
from weightsync._errors import InvalidError, reason_for_peer
from weightsync._handle import Path, seconds_of
from weightsync._producer.producer import Producer, _checked_version
from weightsync._tensors.weights import Weights
from weightsync.integrations._driver import producer_settings
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.outgoing import Outgoing
from weightsync.integrations._driver.progress import Progress, side_by_side
from weightsync.integrations._driver.publisher import CONSUMER_FAULTS, Publisher
from weightsync.integrations._driver.report import DriverReport, EngineError
from weightsync.integrations._driver.round import Round

_log = logging.getLogger("weightsync")

_PUBLISH_OPTIONS = inspect.signature(Producer.publish).parameters.keys() - {"before_offer"}
# Workers find a live relay at once, and a dead one must not hold up every update for long.
_RECONNECT_TO_RELAY_SECONDS = 3.0


def _check_publish(version: int, options: Mapping[str, Any]) -> int:
    producer_settings.refuse_count(options)
    if unknown := options.keys() - _PUBLISH_OPTIONS:
        raise InvalidError(f"an update has no argument called {min(unknown)}")
    if not options.get("wait", True):
        raise InvalidError("a driver must wait for the transfer, to know which engines may resume")
    return _checked_version(version)


class _Watcher(Protocol):
    """See `metrics.export`."""

    def note_connect(self, engines: list[Progress]) -> None: ...

    def note_round(self, ended: Round, stall_seconds: float, required: int) -> None: ...


class Driver:
    """Opens a producer, and takes `engines` through each update that it publishes.

    `endpoint`, `config` and the other settings are the producer's; with no endpoint it takes a
    private one. `engine_settings` are for the workers' consumers. An update raises unless
    `required` engines come through it, by default all. Every rank of a trainer makes the same
    calls, and only rank 0 talks to the engines. One thread at a time may use a driver.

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
        engine_settings: Mapping[str, object] | None = None,
        engines_have_base: bool = False,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        if not isinstance(engines, Iterable) or isinstance(engines, str):
            raise InvalidError(f"engines must be a list of them, not a {type(engines).__name__}")
        self.engines = list(engines)
        """It may be changed between updates."""
        self.deadlines = deadlines or Deadlines()
        self._check_arguments()
        if not isinstance(engines_have_base, bool):
            raise InvalidError(f"engines_have_base is True or False, not {engines_have_base!r}")
        self._required = None if required is None else checked_integer("required", required, 0)
        self._settings = producer_settings.choose(
            config,
            {"endpoint": endpoint, **settings},
            engine_settings,
            tells_endpoint=self.deadlines.connect is not None,
        )
        self.producer = Producer(config=config, **self._settings.producer)
        self._patience = seconds_of(self.producer.setting("accept_timeout"))
        self._last: dict[Engine, Progress] = {}
        self._outgoing = Outgoing(self.producer.setting, engines_have_base)
        self._publisher = Publisher(self.producer, self._outgoing)
        self._round: Round | None = None
        self._is_abandoned = False
        self._watcher: _Watcher | None = None

    def _check_arguments(self) -> None:
        if not isinstance(self.deadlines, Deadlines):
            raise InvalidError(f"deadlines must be a Deadlines, not {self.deadlines!r}")
        names, servers = set(), set()
        for engine in self.engines:
            if not isinstance(engine, Engine):
                kind = type(engine).__name__
                raise InvalidError(f"expected an Engine, such as vllm.Vllm(url), not a {kind}")
            if engine.name in names:
                raise InvalidError(f"two engines are called {engine.name}")
            if engine._server in servers:
                raise InvalidError(f"the engine at {engine.url} is listed twice")
            names.add(engine.name)
            servers.add(engine._server)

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
        engines = self._connect_all()
        if self._watcher:
            self._watcher.note_connect(engines)
        self._demand(engines, "connected", None)

    def _connect_all(self) -> list[Progress]:
        self._check_arguments()
        if not self._settings.is_rank_0:
            return []
        if not self.engines and self._required != 0:
            raise InvalidError("the driver has no engines; to go on without any, set required=0")
        status = self.producer.status()
        engines, unconnected = [Progress(engine) for engine in self.engines], []
        for progress in engines:
            progress.engine.deadlines = self.deadlines
            last = self._last.get(progress.engine)
            # An engine that was restarted has lost its consumers.
            present = len(_workers.connected(status, progress.engine.name))
            if last and (last.is_unharmed or not last.failure) and present >= last.workers > 0:
                progress.workers, progress.checked = last.workers, last.checked
            else:
                unconnected.append(progress)
                if _workers.are_all_lost(status, progress.engine.name):
                    self.producer._mark_paused(progress.engine.name, False)
        known, self._last = self._last, {progress.engine: progress for progress in engines}
        side_by_side(lambda each: self._connect(each, each.engine in known), unconnected)
        return engines

    def _connect(self, progress: Progress, is_again: bool) -> None:
        engine, producer = progress.engine, self.producer
        settings = {key: producer.setting(key) for key in ("security", "key_file", "timeout")}
        settings = {"endpoint": producer.endpoint} | {k: v for k, v in settings.items() if v}
        settings |= self._settings.workers | {"name": engine.name}
        if engine.relay:
            settings["endpoint"] = engine.relay

        def connect(deadline: Deadline) -> None:
            earlier = {row.id for row in producer.status()}
            workers = engine.connect(settings, deadline)
            if not (isinstance(workers, int) and workers > 0):
                raise InvalidError(f"connect must give a number of workers, not {workers!r}")

            def count(status: Iterable[Any]) -> int:
                return len(
                    _workers.connected((r for r in status if r.id not in earlier), engine.name)
                )

            # Ending a little early gives this reason in place of a bare timeout.
            seconds = 0.8 * deadline.left()
            if engine.relay and is_again:
                seconds = min(seconds, _RECONNECT_TO_RELAY_SECONDS)
            status = _workers.watch(producer, seconds, lambda s: count(s) >= workers)
            if count(status) < workers:
                raise EngineError(
                    f"{count(status)} of its {workers} workers reached endpoint "
                    f"{settings['endpoint']}; check that they can, and that they have the "
                    "trainer's key and its release of weightsync"
                    + (
                        f", and that the relay runs from {producer.endpoint}"
                        if engine.relay
                        else ""
                    )
                )
            progress.workers = workers

        progress.run("connect", self.deadlines.connect, connect)

    def update(self, weights: Any = None, *, version: int, **options: Any) -> DriverReport:
        """Checks, pauses, updates and resumes the engines. It takes `Producer.publish`'s arguments.

        A model goes through `sources.from_model`, so it has its checkpoint's names.
        No engine is paused until the trainer's tensors, and the engine's own check, have passed.
        """
        _check_publish(version, options)
        self._begin(pauses=False)
        self.transfer(weights, version=version, **options)
        return self.resume()

    def pause(self) -> None:
        """Begins an update in three calls: connects the engines that need it, and pauses all."""
        self._begin(pauses=True)

    def _begin(self, pauses: bool) -> None:
        started = time.perf_counter()
        self._round, self._is_abandoned = None, False
        self._round = Round(self.producer, self._connect_all(), self.deadlines, self._patience)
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
        try:
            current.end_transfer(self._publisher.publish(current, weights, options))
        except BaseException as error:
            current.end_transfer(getattr(error, "report", None))
            # If the fault may be the engines', `resume` names them.
            told = current.transfer if isinstance(error, CONSUMER_FAULTS) else None
            if told is None or not (self._settings.is_rank_0 or told.committed):
                self._abandon(current, f"the trainer failed: {reason_for_peer(error).decode()}")
                raise
        finally:
            current.stall += time.perf_counter() - started
            if self._is_abandoned:
                self._note_round(current, current.stall)

    def _note_round(self, ended: Round, stall_seconds: float) -> None:
        if self._watcher:
            self._watcher.note_round(ended, stall_seconds, self._required_of(ended.engines))

    def _required_of(self, engines: list[Progress]) -> int:
        return len(engines) if self._required is None else self._required

    def _abandon(self, current: Round, reason: str) -> None:
        self._is_abandoned = True
        for progress in current.engines:
            progress.is_unharmed |= not (
                progress.failure or progress.paused_at or progress.transfer
            )
        current.conclude(reason)
        if paused := ", ".join(each.engine.name for each in current.engines if each.is_paused):
            _log.warning("engines %s stay paused, since %s", paused, reason)

    def resume(self) -> DriverReport:
        """Ends an update: resumes each engine that holds the version, or that wrote nothing."""
        started = time.perf_counter()
        current = self._round
        if current is None:
            raise InvalidError("resume must come once after each pause")
        if current.version is None:
            self._abandon(current, "nothing was transferred")
        elif not self._is_abandoned:
            current.conclude()
        self._round = None
        if current.version is not None:
            self._publisher.note_outcome(current.engines)
        engines = [each.report(current.transfer) for each in current.engines]
        report = DriverReport(
            version=current.version,
            stall_seconds=current.stall + time.perf_counter() - started,
            transfer=current.transfer,
            updated=[each for each in engines if not each.step],
            failed=[each for each in engines if each.step],
            base_transfer=current.base_transfer,
        )
        # The trainer's own failure has been noted and raised already.
        if current.version is None or not self._is_abandoned:
            self._note_round(current, report.stall_seconds)
        if not self._is_abandoned:
            self._demand(current.engines, f"took version {current.version}", report)
        return report

    def _demand(self, engines: list[Progress], outcome: str, report: DriverReport | None) -> None:
        failed = [each.report() for each in engines if each.failure]
        reasons = [
            f"engine {each.name} failed at {each.step}: {each.reason}"
            + self._outgoing.advice_on(each.reason)
            + ("; it stays paused until an update succeeds" if each.is_paused else "")
            for each in failed
        ]
        passed = len(engines) - len(failed)
        required = self._required_of(engines)
        if self._settings.is_rank_0 and passed < required:
            summary = f"{passed} of {len(engines)} engines {outcome}"
            if not failed:
                summary += f", but {required} are required"
            error = EngineError("; ".join([summary, *reasons]))
            error.engines, error.report = report, report.transfer if report else None
            raise error
        for reason in reasons:
            _log.warning("%s", reason)

    def close(self) -> None:
        """Closes the producer. The engines stay as they are, and can serve another driver."""
        self.producer.close()
        self._outgoing.note_registered(None, None)
        for engine in self._last:
            engine._hang_up()

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and self._round and self._round.version is None:
                self.resume()
        finally:
            self.close()
