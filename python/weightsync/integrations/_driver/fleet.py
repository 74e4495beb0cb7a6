"""A driver's engines from one update to the next: which are connected, behind or held."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial as bind
from typing import Protocol

from weightsync import ConsumerStatus
from weightsync._errors import Error, InvalidError
from weightsync._handle import seconds_of
from weightsync._producer.producer import Producer
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.producer_settings import DriverSettings
from weightsync.integrations._driver.progress import Progress, side_by_side
from weightsync.integrations._driver.report import DriverReport, EngineError
from weightsync.integrations._driver.round import Round, Terms
from weightsync.integrations._driver.staged_round import StagedRound
from weightsync.integrations._driver.threads import call_while_repeating, spawn
from weightsync.integrations._models import TAKEN

_log = logging.getLogger("weightsync")

# Workers find a live relay at once, and a dead one must not hold up the other engines for long.
_RELAY_SECONDS = 3.0
_WATCH_SECONDS = 1.0
_HOLD_SECONDS = 5.0
_BLOCKED_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 60.0


class Watcher(Protocol):
    """See `metrics.export`. Any thread may call it."""

    def note_connect(self, engines: list[Progress]) -> None: ...

    def note_round(self, ended: Round, required: int) -> None: ...

    def note_healing(self, ended: Round) -> None: ...

    def note_hold(self, engine: str, version: int) -> None: ...

    def note_unsent(self, version: int, stall_seconds: float, result: str) -> None: ...


@dataclass
class _State:
    """Of one server, which the user may list as a new object at any time."""

    engine: Engine
    last: Progress | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Keeps a hold, which an update lifts, from overtaking that update's connection."""
    is_new: bool = True
    """It has been neither connected nor held."""
    is_held: bool = False
    answers_hold: bool = False
    is_current: bool = False
    is_silent: bool = False
    """It has missed the deadline to connect, and that of every look since."""
    retry_at: float = 0.0
    retry_delay: float = 0.0
    other_relays: frozenset[int] = frozenset()
    """The consumers that were there when its workers last failed to come through their relay."""


def _key_of(engine: Engine) -> tuple[str, str, str | None]:
    return engine.name, engine.url, engine.relay


def check_engines(engines: Iterable[Engine]) -> list[Engine]:
    listed, names, servers = list(engines), set(), set()
    for engine in listed:
        if not isinstance(engine, Engine):
            kind = type(engine).__name__
            raise InvalidError(f"expected an Engine, such as vllm.Vllm(url), not a {kind}")
        if engine.name in names:
            raise InvalidError(f"two engines are called {engine.name}")
        if engine._server in servers:
            raise InvalidError(f"the engine at {engine.url} is listed twice")
        names.add(engine.name)
        servers.add(engine._server)
    return listed


class Fleet:
    """One thread at a time connects and updates the engines. Another looks for restarts."""

    def __init__(
        self,
        producer: Producer,
        settings: DriverSettings,
        engines: list[Engine],
        deadlines: Deadlines,
        required: int | None,
        max_paused: int | None,
        shares_engines: bool,
        advice_on: Callable[[str], str],
    ) -> None:
        """`advice_on` gives what to add to an engine's refusal.

        With `shares_engines`, it is no error that another trainer has connected to one.
        """
        self.engines = engines
        self.deadlines = deadlines
        self.watcher: Watcher | None = None
        self._producer = producer
        self._settings = settings
        self._required = required
        self._max_paused = max_paused
        self._shares_engines = shares_engines
        self._advice_on = advice_on
        self._states: dict[object, _State] = {}
        self._version: int | None = None
        """Of the last update, once any has been taken."""
        self._is_closed = threading.Event()
        self._watching: threading.Thread | None = None

    def checked_engines(self) -> list[Engine]:
        """Those that this rank talks to. The user may have changed them, and the deadlines."""
        self._settings.check_deadlines(self.deadlines)
        engines = check_engines(self.engines)
        if not self._settings.is_rank_0:
            return []
        if not engines and self._required != 0:
            raise InvalidError("the driver has no engines; to go on without any, set required=0")
        return engines

    def last_progress(self) -> list[Progress]:
        return [state.last for state in list(self._states.values()) if state.last]

    def _state_of(self, engine: Engine) -> _State:
        state = self._states.setdefault(_key_of(engine), _State(engine))
        state.engine = engine
        return state

    # ---- Connecting ----

    def begin(self, some: list[Engine] | None = None, has_snapshot: bool = False) -> Round:
        """Connects those that need it, of all the engines or of `some`."""
        engines = self.checked_engines() if some is None else some
        if some is None:
            for removed in set(self._states).difference(map(_key_of, engines)):
                del self._states[removed]
        status, progresses = self._producer.status(), [Progress(each) for each in engines]
        unconnected = [each for each in progresses if not self._renew(each, status)]
        silent = [each for each in unconnected if self._is_silent(each.engine)]
        # An update that needs them, and that they cannot catch up with, loses nothing by waiting.
        if has_snapshot or len(progresses) - len(silent) >= self._required_of(progresses):
            for progress in silent:
                progress.fail("connect", "it has not answered since it missed that step's deadline")
        side_by_side(self._connect, [each for each in unconnected if not each.failure])
        for progress in progresses:
            state = self._state_of(progress.engine)
            state.last, progress.is_held = progress, state.is_held
        patience = seconds_of(self._producer.setting("accept_timeout"))
        terms = Terms(self.deadlines, patience, self._max_paused, self._settings.is_rank_0)
        kind = StagedRound if self._settings.is_staged else Round
        return kind(self._producer, progresses, terms, invites_others=some is None)

    def _renew(self, progress: Progress, status: list[ConsumerStatus]) -> bool:
        """Whether the last connection still serves. An engine that has restarted has lost it."""
        engine, last = progress.engine, self._state_of(progress.engine).last
        engine.deadlines = self.deadlines
        present = len(_workers.connected(status, engine.name))
        # Another object may have other options for the workers.
        if last is None or last.engine is not engine:
            return False
        if (last.is_unharmed or not last.failure) and present >= last.workers > 0:
            progress.workers, progress.checked = last.workers, last.checked
            return True
        return False

    def _is_silent(self, engine: Engine) -> bool:
        """Only while the thread that looks for restarts would hear it answer again."""
        is_watched = self._watching is not None and self._heals and self._has_lost_workers(engine)
        return is_watched and self._state_of(engine).is_silent

    def _connect(self, progress: Progress) -> None:
        engine, state = progress.engine, self._state_of(progress.engine)
        with state.lock:
            self._hold_if_restarted(engine, state)
            # Behind a relay they are lost with that too, while the engine stays as it was.
            are_lost = _workers.are_all_lost(self._producer.status(), engine.name)
            if are_lost and not (engine.relay or state.is_held):
                self._producer._mark_paused(engine.name, False)
            progress.run("connect", self.deadlines.connect, bind(self._open_consumers, progress))
            state.is_new &= bool(progress.failure)
            state.is_silent = progress.has_timed_out

    def _has_lost_workers(self, engine: Engine) -> bool:
        """A host that crashes closes no connection, so its workers only fall silent."""
        return not _workers.connected(self._producer.status(), engine.name)

    def _possible_relays(self, status: list[ConsumerStatus]) -> frozenset[int]:
        """The producer does not know at which endpoint a relay serves."""
        engines = {each.engine.name for each in list(self._states.values())}
        rows = (row for row in status if _workers.engine_of(row.name) not in engines)
        return frozenset(row.id for row in rows if row.connection == "connected")

    def _is_relay_down(self, engine: Engine, status: list[ConsumerStatus]) -> bool:
        """Its workers are waited for the first time, and then only if a relay may have come."""
        state = self._state_of(engine)
        is_cut_off = engine.relay and state.last and not _workers.connected(status, engine.name)
        return bool(is_cut_off) and self._possible_relays(status) <= state.other_relays

    def _end_stray_polls(self, engine: Engine, deadline: Deadline) -> None:
        """Workers may still wait for the offer of a trainer or a relay that has died since.

        Their engine would answer nothing else until the end of their `accept_timeout`.
        """
        deadline.left()
        # With that step off, workers poll whenever they like.
        if self.deadlines.transfer is not None:
            rows = _workers.connected(self._producer.status(), engine.name)
            self._producer.drop([row.id for row in rows], "the update that it waits for is over")

    def _connect_unless_taken(
        self, engine: Engine, settings: dict[str, str], deadline: Deadline
    ) -> int:
        """Two trainers would otherwise take turns, and each sample from the other's weights."""
        state = self._state_of(engine)
        was_ours = state.is_current and state.last and state.last.engine is engine
        if was_ours and not self._shares_engines:
            # If the server is down or badly set up, `connect` has the better words for that.
            with suppress(EngineError):
                state.is_current = not engine._is_taken(deadline)
            if not state.is_current:
                raise EngineError(TAKEN)
        return engine.connect(settings, deadline)

    def _open_consumers(self, progress: Progress, deadline: Deadline) -> None:
        engine, producer, state = progress.engine, self._producer, self._state_of(progress.engine)
        settings = {key: producer.setting(key) for key in ("security", "key_file", "timeout")}
        settings = {"endpoint": producer.endpoint} | {k: v for k, v in settings.items() if v}
        settings |= self._settings.workers | {"name": engine.name}
        status, advice = producer.status(), ""
        if engine.relay:
            settings["endpoint"] = engine.relay
            advice = f", and that the relay runs from {producer.endpoint}"
        if self._is_relay_down(engine, status):
            raise EngineError(f"its relay {engine.relay} is not connected; check its key{advice}")
        earlier = {row.id for row in status}
        connect = bind(self._connect_unless_taken, engine, settings, deadline)
        end_polls = bind(self._end_stray_polls, engine, deadline)
        workers = call_while_repeating(connect, _BLOCKED_SECONDS, end_polls)
        if not (isinstance(workers, int) and workers > 0):
            raise InvalidError(f"connect must give a number of workers, not {workers!r}")

        def count(status: list[ConsumerStatus]) -> int:
            # One that has had an update is not new, though it has only now been heard of.
            new = (r for r in status if r.id not in earlier and r.state not in ("ready", "dirty"))
            return len(_workers.connected(new, engine.name))

        # Ending a little early gives this reason in place of a bare timeout.
        seconds = min(0.8 * deadline.left(), _RELAY_SECONDS if engine.relay else deadline.seconds)
        status = _workers.watch(producer, seconds, lambda s: count(s) >= workers)
        state.other_relays = frozenset() if count(status) else self._possible_relays(status)
        if count(status) < workers:
            raise EngineError(
                f"{count(status)} of its {workers} workers reached endpoint "
                f"{settings['endpoint']}; check that they can, and that they have the trainer's "
                f"key and its release of weightsync{advice}"
            )
        progress.workers = workers

    # ---- The end of an update ----

    def note_update(self, ended: Round) -> None:
        if ended.version is not None and not ended.why_abandoned:
            self._note_version(ended)
        if self.watcher:
            self.watcher.note_round(ended, self._required_of(ended.engines))

    def _note_version(self, ended: Round) -> None:
        for state in list(self._states.values()):
            state.is_current, state.retry_delay = False, 0.0
        self._note_outcomes(ended.engines)
        is_taken = not ended.engines or not all(each.failure for each in ended.engines)
        if self._version is None and is_taken and self._settings.is_rank_0:
            thread = threading.Thread(target=self._watch, name="weightsync-restarts", daemon=True)
            thread.start()
            self._watching = thread
        if self._version is not None or is_taken:
            self._version = ended.version

    def _note_outcomes(self, engines: list[Progress]) -> None:
        for progress in engines:
            state = self._state_of(progress.engine)
            state.is_current = not progress.failure
            state.is_held &= not state.is_current
            delay = min(max(2 * state.retry_delay, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
            state.retry_delay = delay if progress.failure else 0.0
            state.retry_at = time.monotonic() + state.retry_delay

    def note_healing(self, ended: Round) -> None:
        self._note_outcomes(ended.engines)
        if self.watcher:
            self.watcher.note_healing(ended)
        for reason in self._reasons(ended.engines):
            _log.warning("catching up with version %s, %s", ended.version, reason)
        for each in ended.engines:
            if not each.failure:
                _log.info("engine %s caught up with version %s", each.engine.name, ended.version)

    def _required_of(self, engines: list[Progress]) -> int:
        return len(engines) if self._required is None else self._required

    def _reasons(self, engines: list[Progress]) -> list[str]:
        return [
            f"engine {each.name} failed at {each.step}: {each.reason}"
            + self._advice_on(each.reason)
            + ("; it stays paused until an update succeeds" if each.is_paused else "")
            for each in (progress.report() for progress in engines if progress.failure)
        ]

    def demand(self, engines: list[Progress], outcome: str, report: DriverReport | None) -> None:
        """Raises unless enough engines have come through."""
        reasons = self._reasons(engines)
        passed, required = len(engines) - len(reasons), self._required_of(engines)
        if self._settings.is_rank_0 and passed < required:
            summary = f"{passed} of {len(engines)} engines {outcome}"
            if not reasons:
                summary += f", but {required} are required"
            error = EngineError("; ".join([summary, *reasons]))
            error.engines, error.report = report, report.transfer if report else None
            raise error
        for reason in reasons:
            _log.warning("%s", reason)

    # ---- Between updates ----

    @property
    def _heals(self) -> bool:
        """With any of these steps off, the caller steers the engines, and nobody else may."""
        steps = self.deadlines
        is_in_charge = isinstance(steps, Deadlines) and all(
            (steps.connect, steps.pause, steps.transfer, steps.resume)
        )
        return is_in_charge and not self._is_closed.is_set()

    def _watch(self) -> None:
        """On a thread of its own, since an update may take minutes."""

        def look_at(engine: Engine, state: _State) -> None:
            try:
                self._hold_if_restarted(engine, state)
            finally:
                state.lock.release()

        while not self._is_closed.wait(_WATCH_SECONDS):
            # The next update raises for a bad list of engines, or for a closed producer.
            with suppress(Error, TypeError):
                status = self._producer.status()
                for engine in self.checked_engines():
                    state = self._state_of(engine)
                    is_suspect = state.is_new or not _workers.connected(status, engine.name)
                    if is_suspect and state.lock.acquire(blocking=False):
                        spawn(bind(look_at, engine, state))

    def _hold_if_restarted(self, engine: Engine, state: _State) -> None:
        """With its lock held. It is repeated until the engine connects, which may restart again."""
        version, is_held = self._version, threading.Event()

        def hold(deadline: Deadline) -> None:
            if state.is_new or (self._has_lost_workers(engine) and engine.has_restarted(deadline)):
                engine.hold(deadline)
                is_held.set()

        if version is None or not self._heals:
            return
        look = Progress(engine)
        look.attempt("hold", _HOLD_SECONDS, hold)
        state.is_silent &= look.has_timed_out
        if is_held.is_set():
            if not state.is_held:
                _log.warning("engine %s is out of service until it is up to date", engine.name)
            if not state.answers_hold:
                state.retry_at = state.retry_delay = 0.0
            state.is_new, state.is_current, state.is_held = False, False, True
            self._producer._mark_paused(engine.name, True)
            if self.watcher:
                self.watcher.note_hold(engine.name, version)
        state.answers_hold = is_held.is_set()

    def behind(self) -> list[Engine]:
        """Those that lack the last version, and are worth a try now."""

        def is_due(engine: Engine, state: _State) -> bool:
            if state.is_current or time.monotonic() < state.retry_at:
                return False
            last, status = state.last, self._producer.status()
            if last is None or len(_workers.connected(status, engine.name)) < max(last.workers, 1):
                is_waiting = state.is_held and state.answers_hold
                return is_waiting and not self._is_relay_down(engine, status)
            # It would refuse the same tensors again.
            has_refused = last.is_unharmed or self._settings.is_staged
            return not (has_refused and last.failure and last.failure[0] == "check")

        engines = self.checked_engines() if self._heals else []
        return [each for each in engines if is_due(each, self._state_of(each))]

    def stop_watching(self) -> None:
        """Waits for the thread, which would keep the producer of a dropped driver open."""
        self._is_closed.set()
        if self._watching and self._watching is not threading.current_thread():
            # The garbage collector may call this with a lock held that the thread needs.
            self._watching.join(_WATCH_SECONDS)

    def hang_up(self) -> None:
        for state in list(self._states.values()):
            state.engine._hang_up()
