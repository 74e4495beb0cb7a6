"""What vLLM's engine core must do for the backend, and has no hook for.

The core owns the version that the engine names, and decides whether it serves. It is also the one
place where a request can fail safely: after a worker raises, vLLM pairs the other workers' replies
with the wrong calls for good. So workers only note their errors, and the core raises them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple

from weightsync import __version__
from weightsync._errors import AbortedError
from weightsync.integrations._inspection import refusal_of
from weightsync.integrations._loaded_adapters import LoadedAdapters
from weightsync.integrations._models import DAMAGED, HELD, NO_VERSION, RESTARTED, TAKEN
from weightsync.integrations._staging import unused_by_all

PREPARE = "weightsync_prepare"
CHECK = "weightsync_check"
UPDATE = "weightsync_update"
CANCEL = "weightsync_cancel"
SET_VERSION = "weightsync_set_version"
HOLD = "weightsync_hold"
KEEP_LORAS = "weightsync_keep_loras"
INSPECT = "weightsync_inspect"
DESCRIBE = "__repr__"
"""Asks whether the plugin is there. Without it the workers are called, and must have the method."""
LORA_SCHEME = "weightsync:"
"""With an adapter's name, a colon and a version, it is the path that vLLM loads that from."""


def adapter_in(path: str) -> str | None:
    """Its name, or None for an adapter that has not come as an update."""
    return (
        path.removeprefix(LORA_SCHEME).rpartition(":")[0] if path.startswith(LORA_SCHEME) else None
    )


def has_all_experts(config: Any) -> bool:
    """Whether the workers of one core have them. Data-parallel ranks share the experts out."""
    return config.parallel_config.data_parallel_size == 1 or not config.model_config.is_moe


class WorkerState(NamedTuple):
    error: str
    """Of the last request, if it failed."""
    has_written: bool
    """To the served model, in that request."""
    is_damaged: bool
    unused: list[int] | None
    """As `StagingConsumer.unused`; None unless the worker stages its updates."""
    use_of_loader: tuple[int, str]


def _state_of(worker: Any) -> WorkerState:
    state: WorkerState = worker.weight_transfer_engine.take_state()
    return state


def _prepare(worker: Any, *arguments: Any) -> None:
    # With the cache's size given, vLLM's fraction of the GPU means nothing.
    budget = None
    if worker.device.type == "cuda" and not worker.cache_config.kv_cache_memory_bytes:
        budget = int(worker.init_snapshot.free_memory - worker.requested_memory)
    worker.weight_transfer_engine.prepare(*arguments, budget)


def _check(worker: Any, update_info: dict[str, Any], unused: list[int] | None) -> None:
    worker.weight_transfer_engine.check(update_info, unused)


def _inspect(worker: Any, rows: list[Any], patterns: dict[str, Any]) -> Any:
    return worker.weight_transfer_engine.inspect(rows, patterns)


def _needs_memory(worker: Any, update_info: dict[str, Any]) -> bool:
    return bool(worker.weight_transfer_engine.needs_memory(update_info))


def _drop_session(worker: Any) -> None:
    worker._end_weight_update(refresh=False)


def _note_lora_manager(worker: Any) -> None:
    if manager := getattr(worker.model_runner, "lora_manager", None):
        worker.weight_transfer_engine.note_lora_manager(manager)


def _keep_loras(worker: Any, paths: list[str]) -> list[str]:
    return list(worker.weight_transfer_engine.keep_loras(paths))


def _is_users(function: Any) -> bool:
    return not (getattr(function, "__module__", None) or "").startswith("vllm.")


def _runs_users_code(worker: Any, method: str) -> bool:
    return method == "apply_model" or _is_users(getattr(worker, method))


def _note_checkpoint(worker: Any, is_held: bool) -> None:
    worker.weight_transfer_engine.note_checkpoint(is_held)


class _Guard:
    """Of one engine core."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._call = core.model_executor.collective_rpc
        self._session: str | None = None
        self._is_damaged = False
        self._is_discarded = False
        self._adapters = LoadedAdapters()
        self._states: list[WorkerState] = []
        self.has_connected = False
        self.connection_id: str | None = None
        self._lacks_weights = core.vllm_config.load_config.load_format == "dummy"
        self._is_held_by_driver = False

    @property
    def is_held(self) -> bool:
        """It refuses requests."""
        return bool(self._lacks_weights or self._is_held_by_driver)

    def lift_hold(self) -> None:
        self._lacks_weights = self._is_held_by_driver = False

    def discard(self) -> None:
        """A sleep of level 2 frees the weights, and keeps no copy."""
        self._is_discarded = self._lacks_weights = True
        self._call(_note_checkpoint, None, (False,))
        self._core.set_weight_version(NO_VERSION)

    def call(self, method: Any, timeout: Any, args: Any, kwargs: Any) -> Any:
        if method in ("start_weight_update", "start_draft_weight_update"):
            return self._start(method, timeout)
        if method == "finish_weight_update":
            return self._finish(timeout)
        if method in ("init_weight_transfer_engine", "update_weights"):
            info = args[0] if args else next(iter(kwargs.values()))
            if isinstance(info, dict):
                return self._request(method, timeout, info)
        if method in (PREPARE, CHECK, UPDATE, CANCEL, SET_VERSION, KEEP_LORAS):
            self._check_connection((kwargs or {}).get("connection_id"))
        if method == PREPARE:
            self._call(_prepare, timeout, tuple(args))
            return self._raise_first(self._hear())
        if method == CHECK:
            return self._check(timeout, *args)
        if method == SET_VERSION:
            self._raise_first([] if self.has_connected else [RESTARTED])
            self._core.set_weight_version(str(args[0]))
            return []
        if method == HOLD:
            self._is_held_by_driver = True
            return []
        if method == INSPECT:
            return self._inspect(timeout, args)
        if method == UPDATE:
            return self._update(timeout, *args)
        if method == KEEP_LORAS:
            # A request that was kept through the pause may have an adapter that is unloaded.
            requests = self._core.scheduler.requests.values()
            in_use = {each.lora_request.lora_path for each in requests if each.lora_request}
            kept = self._call(_keep_loras, timeout, ([*args[0], *in_use],))
            self._adapters.names &= set(kept[0])
            return kept
        if method == CANCEL:
            if self._is_discarded or self._core.model_executor.is_sleeping:
                raise AbortedError("the engine was asleep, so it has no version to go back to")
            return self._finish(timeout)
        if method == "reload_weights":
            # vLLM would go on naming the version that this replaces.
            self._core.set_weight_version(NO_VERSION)
        results = self._call(method, timeout, args, kwargs)
        if method == "reload_weights":
            self._is_damaged = self._is_discarded = False
            self.lift_hold()
            self._call(_note_checkpoint, None, (True,))
        elif method == "update_weights":
            self._hear()
        elif self._lacks_weights:
            # A worker extension, such as verl's, may load weights that the backend never hears of.
            if isinstance(method, str):
                self._lacks_weights = not any(self._call(_runs_users_code, timeout, (method,)))
            else:
                self._lacks_weights = not _is_users(method)
        return results

    def _check_connection(self, connection_id: str | None) -> None:
        """An earlier driver would give its version's name to a later one's weights."""
        if self.has_connected and connection_id not in (None, self.connection_id):
            raise AbortedError(TAKEN)

    @staticmethod
    def _raise_first(errors: list[str]) -> list[Any]:
        """Most only repeat why another worker failed, so the shortest is the first."""
        if errors:
            raise AbortedError(min(errors, key=len))
        return []

    @property
    def _is_staged(self) -> bool:
        """The producer then hears nothing of the workers' failures, so the request must fail."""
        return any(state.unused is not None for state in self._states)

    def _check(self, timeout: Any, info: dict[str, Any]) -> list[Any]:
        self._call(_check, timeout, (info, None))
        errors = self._hear()
        if not self._is_staged:
            return []
        self._raise_first(errors)
        unused = unused_by_all(state.unused or () for state in self._states)
        self._call(_check, timeout, (info, unused))
        return self._raise_first(self._hear())

    def _hear_of_transfer(self, *update: Any) -> bool:
        """Whether all went well."""
        errors = self._hear(*update)
        self._raise_first(errors if self._is_staged else [])
        return not errors

    def _inspect(self, timeout: Any, args: Any) -> list[dict[str, Any]]:
        # The server passes on only the answer of its first data-parallel core.
        has_all = has_all_experts(self._core.vllm_config)
        refusal = refusal_of(self._call(_inspect, timeout, tuple(args)))
        return [{"refusal": refusal, "has_all_experts": has_all}]

    def _start(self, method: str, timeout: Any) -> Any:
        """A trainer that failed or died has left its session open, and no route tells of that."""
        if self._session == method:
            self._session = None
            self._call(_drop_session, timeout)
        elif self._session is not None:
            self._finish(timeout)
        results = self._call(method, timeout)
        self._session = method
        return results

    def _update(
        self, timeout: Any, info: dict[str, Any], workers: int, base: list[str] | None
    ) -> list[dict[str, Any]]:
        """Several of vLLM's calls in one request, since each costs a good part of the copy.

        It ends the update too, and names the version, if it has that many `workers` and all commit.
        It gives the names of the adapters that the server may go on serving, if it takes any.
        """
        needs_memory = self._call(_needs_memory, timeout, (info,))
        if not self._hear_of_transfer():
            return [{"has_ended": False, "adapters": None}]
        if not any(needs_memory):
            # Lending the cache's memory, and taking it back, would cost several times the copy.
            self._core._set_kv_cache_reclaimable(False)
        self._start("start_weight_update", timeout)
        self._call("update_weights", timeout, ({**info, "raise_errors": False},))
        # Only the driver knows how the workers of other data-parallel cores have fared.
        is_alone = len(needs_memory) == workers
        has_ended = self._hear_of_transfer(info, base) and is_alone
        loader = max(tuple(state.use_of_loader) for state in self._states)
        if has_ended:
            self._finish(timeout)
            self._core.set_weight_version(str(info["version"]))
        adapters = list(self._adapters.names) if self._core.vllm_config.lora_config else None
        return [{"has_ended": has_ended, "adapters": adapters, "loader": loader}]

    def _request(self, method: str, timeout: Any, info: dict[str, Any]) -> Any:
        info, connection_id = dict(info), self.connection_id
        if method == "update_weights":
            _check_fields(info, self._session)
        else:
            self.has_connected, connection_id = True, info.pop("connection_id", None)
            self._call(_note_lora_manager, timeout)
        results = self._call(method, timeout, ({**info, "raise_errors": False},))
        if not (errors := self._hear(info)):
            self.connection_id = connection_id
        self._raise_first(errors if info.get("raise_errors", True) else [])
        return results

    def _hear(self, info: dict[str, Any] | None = None, base: list[str] | None = None) -> list[str]:
        states = self._states = self._call(_state_of)
        if any(state.has_written for state in states):
            # Of workers that stage, one may have switched though another has failed before a write.
            self._is_damaged = any(state.is_damaged or state.error for state in states)
            if not self._is_damaged:
                self.lift_hold()
            self._is_discarded = False
            self._core.set_weight_version(NO_VERSION)
            if name := (info or {}).get("lora_name"):
                self._adapters.names.add(name)
            elif self._adapters.note_weights(base):
                self.abort_if_stale(self._core.scheduler.requests.values())
        elif self._session == "start_draft_weight_update":
            self._is_damaged = any(state.is_damaged for state in states)
        return [state.error for state in states if state.error]

    def abort_if_stale(self, requests: Iterable[Any]) -> None:
        """Those whose adapter came as an update, for other weights than the model now has."""
        paths = ((each, each.lora_request.lora_path) for each in requests if each.lora_request)
        stale = [each for each, path in paths if self._is_stale(adapter_in(path))]
        if stale:
            self._core.abort_requests([each.request_id for each in stale])
            # A core in its client's process has no such call, and sends nothing.
            getattr(self._core, "_send_abort_outputs", list)(stale)

    def refuse_if_held(self, request: Any) -> bool:
        """As vLLM refuses one during a pause, so that a router tries another engine."""
        if not self.is_held or request.abort_immediately:
            return False
        from vllm.outputs import RequestError
        from vllm.v1.engine import FinishReason

        core, error = self._core, RequestError(code="engine_paused", message=HELD, retryable=True)
        if core.scheduler.has_request(request.request_id):
            return False
        core._send_finish_outputs_to_client(
            [request.request_id], request.client_index, FinishReason.ERROR, error
        )
        if request.kv_transfer_params:
            # Its connector must free the blocks that another engine keeps for it.
            request.abort_immediately = True
            core.add_request(request)
        return True

    def _is_stale(self, adapter: str | None) -> bool:
        return adapter is not None and adapter not in self._adapters.names

    def _finish(self, timeout: Any) -> Any:
        if self._is_damaged:
            raise AbortedError(DAMAGED)
        was_open, self._session = self._session, None
        return self._call("finish_weight_update", timeout) if was_open else []

    def allow_resume(self) -> None:
        """An open session may still have the cache's memory."""
        self._finish(None)


def _check_fields(info: dict[str, Any], session: str | None) -> None:
    """The workers would raise for these before the backend is called."""
    if session is None:
        raise AbortedError("call start_weight_update before update_weights")
    if unknown := info.keys() - {"version", "timeout", "seconds", "raise_errors", "lora_name"}:
        raise AbortedError(f"update_info has no field called {min(unknown)}")


def _backend_of(core: Any) -> str | None:
    return getattr(core.vllm_config.weight_transfer_config, "backend", None)


def _guard_of(core: Any, backend: str) -> _Guard | None:
    if "_weightsync" not in vars(core):
        core._weightsync = _Guard(core) if _backend_of(core) == backend else None
    guard: _Guard | None = core._weightsync
    return guard


def install(core_type: Any, process_type: Any, backend: str) -> None:
    """Wraps some methods of the core. With another backend, it only answers `DESCRIBE`."""

    def wrap(wrapper: Callable[..., Any], owner: Any = core_type) -> None:
        original = getattr(owner, wrapper.__name__)

        @wraps(original)
        def either(core: Any, *args: Any, **kwargs: Any) -> Any:
            if guard := _guard_of(core, backend):
                return wrapper(guard, lambda: original(core, *args, **kwargs), *args, **kwargs)
            return original(core, *args, **kwargs)

        setattr(owner, wrapper.__name__, either)

    @wrap
    def collective_rpc(
        guard: _Guard, _: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        return guard.call(method, timeout, args, kwargs)

    call = core_type.collective_rpc

    @wraps(call)
    def describe_or_call(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == DESCRIBE:
            guard = _guard_of(core, backend)
            is_new = not (guard and guard.has_connected)
            answer = {"release": __version__, "backend": _backend_of(core), "is_new": is_new}
            return [answer | {"connection_id": guard.connection_id if guard else None}]
        return call(core, method, *args, **kwargs)

    core_type.collective_rpc = describe_or_call

    @wrap
    def add_request(
        guard: _Guard, original: Callable[[], Any], request: Any, *_: Any, **__: Any
    ) -> None:
        """The server may have accepted it just before it unloaded that adapter."""
        original()
        guard.abort_if_stale([request])

    def _reject_add_while_paused(guard: _Guard, original: Callable[[], Any], request: Any) -> Any:
        return guard.refuse_if_held(request) or original()

    def check_health_generate(guard: _Guard, original: Callable[[], Any]) -> Any:
        """A load balancer asks this. Whoever starts a server waits for /health, so that passes."""
        from vllm.v1.engine import EngineHealthState

        return EngineHealthState.SLEEPING if guard.is_held else original()

    wrap(_reject_add_while_paused, process_type)
    wrap(check_health_generate, process_type)

    @wrap
    def set_weight_version(guard: _Guard, original: Callable[[], Any], weight_version: str) -> None:
        if weight_version != NO_VERSION:
            guard.lift_hold()
        original()

    @wrap
    def resume_scheduler(guard: _Guard, original: Callable[[], Any]) -> Any:
        guard.allow_resume()
        return original()

    @wrap
    def sleep(
        guard: _Guard, original: Callable[[], Any], level: int = 1, *_: Any, **__: Any
    ) -> Any:
        result = original()
        if level >= 2:
            guard.discard()
        return result
