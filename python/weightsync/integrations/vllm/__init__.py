"""vLLM: its server's steps for a driver, and the plugin that registers the backend.

Importing this does not import vLLM.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args

from weightsync._checks import checked_integer
from weightsync._consumer.update import TensorInfo
from weightsync._errors import InvalidError, UnsupportedError
from weightsync.integrations import _models
from weightsync.integrations._driver.deadlines import Deadline
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.report import EngineError
from weightsync.integrations.vllm._core import (
    CANCEL,
    CHECK,
    DESCRIBE,
    HOLD,
    KEEP_LORAS,
    LORA_SCHEME,
    PREPARE,
    SET_VERSION,
    UPDATE,
    install,
)

__all__ = ["Vllm", "register"]

_BACKEND = "weightsync"
_BACKEND_FLAG = """--weight-transfer-config '{"backend": "weightsync"}'"""
_RELEASES = ("0.35", "0.36")
_PauseMode = Literal["abort", "wait", "keep"]
_NOT_FOUND = 404
_RETRY_SECONDS = 0.2
_LOAD_LORA = "/v1/load_lora_adapter"


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    import vllm
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory as Factory

    # vLLM may load its plugins more than once, and refuses a name that it has.
    if _BACKEND in Factory._registry:
        return
    if refusal := _models.release_refusal("vLLM", vllm.__version__, _RELEASES):
        # Only an engine that asks for this backend is refused.
        def refuse() -> NoReturn:
            raise UnsupportedError(refusal)

        Factory._registry[_BACKEND] = refuse
        return
    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    install(EngineCore, EngineCoreProc, _BACKEND)
    worker = "weightsync.integrations.vllm._worker"
    Factory.register_engine(_BACKEND, worker, "WeightsyncTransferEngine")


class Vllm(Engine):
    """A server with VLLM_SERVER_DEV_MODE=1 and the weight-transfer backend "weightsync".

    `pause_mode` is what becomes of the requests in flight: they are aborted, waited for, or kept
    and continued with the new weights. `workers` is how many this server has, where that is not all
    of its data-parallel group's, as behind an external load balancer. `ignore` and `spare` are as
    for `layouts.Recorder`. Of the LoRA adapters that it has sent, it unloads all but the
    `max_adapters` that it sent last.
    """

    guards_weights = True

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        relay: str | None = None,
        pause_mode: _PauseMode = "abort",
        workers: int | None = None,
        ignore: str | Iterable[str] = (),
        spare: str | Iterable[str] = (),
        max_adapters: int = 16,
    ) -> None:
        super().__init__(url, name=name, headers=headers, relay=relay)
        if pause_mode not in get_args(_PauseMode):
            raise InvalidError(f"pause_mode must be abort, wait or keep, not {pause_mode!r}")
        self._pause_mode = pause_mode
        self._workers = None if workers is None else checked_integer("workers", workers, 1)
        self._patterns = {
            "ignore": _models.checked_patterns("ignore", ignore),
            "spare": _models.checked_patterns("spare", spare),
        }
        self._max_adapters = checked_integer("max_adapters", max_adapters, 1)
        self._sent_adapters: list[str] = []
        """Their names, from the least recently sent on."""
        self._is_cleared = self._has_ended = False
        self._world_size = 0
        self._connection_id: str | None = None
        self._lora_path = ""
        self._valid_adapters: list[str] | None = None
        """Those that the last transfer has left their base. None if the server takes none."""

    def connect(self, settings: Mapping[str, Any], deadline: Deadline) -> int:
        try:
            workers = self.request("/get_world_size", deadline, method="GET")["world_size"]
        except EngineError as error:
            if error.status == _NOT_FOUND:
                remedy = "start vLLM with VLLM_SERVER_DEV_MODE=1, and give its URL without /v1"
                raise EngineError(f"{error}; {remedy}") from None
            raise
        self._world_size = int(workers)
        self._describe(deadline)
        init_info = {**settings, **self._patterns, "connection_id": uuid.uuid4().hex}
        self.request("/init_weight_transfer_engine", deadline, {"init_info": init_info})
        self._connection_id = init_info["connection_id"]
        return self._workers or self._world_size

    def _call_core(self, method: str, deadline: Deadline, *args: Any) -> Any:
        """Gives the answer of the first data-parallel core, and raises if any core does."""
        body: dict[str, Any] = {"method": method, "args": args}
        # Without the plugin, DESCRIBE reaches the workers.
        if method != DESCRIBE and self.deadlines.connect is not None:
            body["kwargs"] = {"connection_id": self._connection_id}
        answer = self.request("/collective_rpc", deadline, body)
        return next(iter(answer["results"]), None)

    def _describe(self, deadline: Deadline) -> dict[str, Any]:
        """Without the plugin, any other call of ours would raise in the workers, and spoil them."""
        answer = self._call_core(DESCRIBE, deadline)
        if not (isinstance(answer, dict) and answer["backend"] == _BACKEND):
            raise EngineError(
                f"it does not have weightsync's backend; install weightsync beside vLLM, and start "
                f"that with {_BACKEND_FLAG}"
            )
        return answer

    def has_restarted(self, deadline: Deadline) -> bool:
        return bool(self._describe(deadline)["is_new"])

    def _is_taken(self, deadline: Deadline) -> bool:
        return self._describe(deadline).get("connection_id") not in (None, self._connection_id)

    def hold(self, deadline: Deadline) -> None:
        self._describe(deadline)
        self._call_core(HOLD, deadline)

    def prepare(
        self, tensors: Sequence[TensorInfo] | None, is_partial: bool, deadline: Deadline
    ) -> None:
        self._call_core(PREPARE, deadline, tensors, is_partial, self.lora_name is not None)

    def _update_info(self, version: int, deadline: Deadline) -> dict[str, Any]:
        return {"version": version, "seconds": deadline.left(), "lora_name": self.lora_name}

    def _check_lora_route(self, deadline: Deadline) -> None:
        models = self.request("/v1/models", deadline, method="GET")["data"]
        if any(each["id"] == self.lora_name and not each.get("parent") for each in models):
            raise EngineError(f"{self.lora_name} is the model's own name; give the adapter another")
        try:
            # It refuses an empty name before any worker hears of it.
            self.request(_LOAD_LORA, deadline, {"lora_name": "", "lora_path": ""})
        except EngineError as error:
            if error.status == _NOT_FOUND:
                raise EngineError(
                    "to take an adapter, start vLLM with --enable-lora and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                ) from None

    def check(self, version: int, deadline: Deadline) -> None:
        if self.lora_name is not None:
            self._check_lora_route(deadline)
        self._call_core(CHECK, deadline, self._update_info(version, deadline))

    def pause(self, deadline: Deadline) -> None:
        self._has_ended = False
        # vLLM lends an update its cache's memory only after a pause that has cleared the cache.
        self._is_cleared = self.deadlines.reset_cache is not None
        path = f"/pause?mode={self._pause_mode}&clear_cache="
        try:
            self.request(path + str(self._is_cleared).lower(), deadline)
        except EngineError as error:
            # A KV connector refuses while it is moving blocks.
            if "Failed to reset" not in str(error):
                raise
            self._is_cleared = False
            self.request(path + "false", deadline)

    def transfer(self, version: int, deadline: Deadline) -> None:
        steps, self._has_ended = self.deadlines, False
        may_end = steps.finish and steps.set_version and not (steps.reset_cache and self._has_cache)
        # vLLM serves an adapter only once `finish` has named it. Prefixes are cached by its path.
        may_end = may_end and self.lora_name is None
        self._lora_path = f"{LORA_SCHEME}{self.lora_name}:{version}"
        info, workers = self._update_info(version, deadline), self._world_size if may_end else 0
        answer = self._call_core(UPDATE, deadline, info, workers, self._base)
        self._has_ended, self._valid_adapters = answer["has_ended"], answer["adapters"]
        self._use_of_loader = tuple(answer.get("loader", (0, "")))

    @property
    def _has_cache(self) -> bool:
        return not self._is_cleared or self.deadlines.pause is None

    def finish(self, deadline: Deadline) -> None:
        if not self._has_ended:
            self.request("/finish_weight_update", deadline)
        if self.lora_name is not None:
            body = {"lora_name": self.lora_name, "lora_path": self._lora_path, "load_inplace": True}
            self.request(_LOAD_LORA, deadline, body)
        if self._valid_adapters is not None:
            self._unload_adapters(self._valid_adapters, deadline)

    def _unload_adapters(self, valid: list[str], deadline: Deadline) -> None:
        """The workers keep each adapter's tensors, and vLLM tells them of no unloading."""
        models = self.request("/v1/models", deadline, method="GET")["data"]
        paths = {each["id"]: each["root"] for each in models if each.get("parent")}
        updated = {name for name, path in paths.items() if path.startswith(LORA_SCHEME)}
        stale, newest = updated.difference(valid), [self.lora_name] if self.lora_name else []
        older = updated.difference(stale, newest)
        self._sent_adapters = [name for name in self._sent_adapters if name in older] + newest
        for name in [*stale, *self._sent_adapters[: -self._max_adapters]]:
            self.request("/v1/unload_lora_adapter", deadline, {"lora_name": name})
            del paths[name]
        self._call_core(KEEP_LORAS, deadline, list(paths.values()))

    def cancel(self, deadline: Deadline) -> None:
        self._call_core(CANCEL, deadline)

    def reset_cache(self, deadline: Deadline) -> None:
        if not self._has_cache:
            return
        # A KV connector would give the old prefixes back.
        path = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        while self.request(path, deadline) == {"success": False}:
            time.sleep(_RETRY_SECONDS)
        # An image's embeddings depend on the weights too.
        self.request("/reset_encoder_cache", deadline)

    def set_version(self, version: int, deadline: Deadline) -> None:
        if not self._has_ended:
            self._call_core(SET_VERSION, deadline, version)

    def resume(self, deadline: Deadline) -> None:
        self.request("/resume", deadline)
