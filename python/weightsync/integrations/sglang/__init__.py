"""SGLang: its server's steps for a driver, its plugin, and the loader that its workers run.

A request carries only a ticket in JSON, and each worker then fetches the weights. Importing this
does not import SGLang.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from weightsync._consumer.update import TensorInfo
from weightsync._errors import InvalidError
from weightsync._tensors.values import Tensor
from weightsync.integrations import _models
from weightsync.integrations._driver.deadlines import Deadline
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.report import EngineError
from weightsync.integrations.sglang import _hooks
from weightsync.integrations.sglang._worker import LOADER, worker

__all__ = ["Sglang", "load", "register"]

_RELEASES = ("1.0.1",)
_PauseMode = Literal["abort", "retract", "in_place"]

_BAD_REQUEST = 400
_UNAUTHORIZED = (401, 403)
_RETRY_SECONDS = 0.2
_KEY_ADVICE = (
    'start SGLang with --admin-api-key KEY, and pass headers={"Authorization": "Bearer KEY"}'
)
_WITHOUT_HOOKS = "one payload per engine rank"
_NO_PLUGIN = (
    "SGLang has not loaded weightsync's plugin; install the trainer's release of weightsync "
    "beside it, and add weightsync to SGLANG_PLUGINS if that is set"
)


def register() -> None:
    """The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes."""
    from sglang.version import __version__

    # A driver refuses any other release, which is then left as it is.
    if not _models.release_refusal("SGLang", __version__, _RELEASES):
        _hooks.install()


def load(model: Any, named_tensors: Sequence[tuple[str, Tensor]]) -> None:
    """The `--custom-weight-loader`. Its one tensor is empty, and is named with the ticket."""
    ((ticket, carrier),) = named_tensors
    # SGLang has moved the carrier to this worker's device.
    worker.run(model, carrier.device, **json.loads(ticket))


def _refusal_of(info: Mapping[str, Any]) -> str | None:
    """Why a server with this /server_info cannot be updated."""
    if refusal := _models.release_refusal("SGLang", str(info.get("version")), _RELEASES):
        return refusal
    if LOADER not in (info.get("custom_weight_loader") or ()):
        return f"start SGLang with --custom-weight-loader {LOADER}"
    if info["dp_size"] != 1:
        return "SGLang takes no weights with --dp-size; start a server per replica"
    # A stage passes a request on only after its loader returns, and ours waits for them all.
    if info["pp_size"] != 1:
        return "SGLang's pipeline stages cannot load together; drop --pp-size"
    if info.get("enable_lora") and info["tokenizer_worker_num"] != 1:
        return (
            "each of SGLang's tokenizer workers keeps its own list of adapters, so some would "
            "serve an old one; drop --tokenizer-worker-num or --enable-lora"
        )
    return None


class Sglang(Engine):
    """A server with `--custom-weight-loader weightsync.integrations.sglang.load`.

    Its routes for weights need `--admin-api-key`, and that key as a bearer token in `headers`.
    `pause_mode` is what becomes of the requests in flight: they are aborted, retracted and computed
    again with the new weights, or continued in place, which needs `reset_cache` turned off.
    `unpack_experts` is for a mapping or an iterator that has each layer's experts in two tensors,
    as transformers 5 holds them, and a model whose checkpoints have three for each expert. `ignore`
    and `spare` are as for `layouts.Recorder`.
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
        unpack_experts: bool = False,
        ignore: str | Iterable[str] = (),
        spare: str | Iterable[str] = (),
    ) -> None:
        super().__init__(url, name=name, headers=headers, relay=relay)
        if pause_mode not in get_args(_PauseMode):
            raise InvalidError(f"pause_mode must be abort, retract or in_place, not {pause_mode!r}")
        self._pause_mode = pause_mode
        self._connection_id: str | None = None
        self._options = {
            "unpack_experts": bool(unpack_experts),
            "ignore": _models.checked_patterns("ignore", ignore),
            "spare": _models.checked_patterns("spare", spare),
        }

    def _count_workers(self, deadline: Deadline) -> int:
        info = self.request("/server_info", deadline, method="GET")
        if refusal := _refusal_of(info):
            raise EngineError(refusal)
        return int(info["tp_size"])

    def _send(self, deadline: Deadline, **ticket: Any) -> Any:
        if self.deadlines.connect is not None:
            ticket.setdefault("connection_id", self._connection_id)
        try:
            body = _hooks.request_for(**ticket)
            return self.request("/update_weights_from_tensor", deadline, body)
        except EngineError as error:
            if error.status in _UNAUTHORIZED:
                raise EngineError(f"{error}; {_KEY_ADVICE}") from None
            if _WITHOUT_HOOKS in str(error):
                raise EngineError(_NO_PLUGIN) from None
            raise

    def connect(self, settings: Mapping[str, Any], deadline: Deadline) -> int:
        workers, new_id = self._count_workers(deadline), uuid.uuid4().hex
        ticket = {"settings": dict(settings), "options": self._options, "connection_id": new_id}
        self._send(deadline, step="connect", **ticket)
        self._connection_id = new_id
        return workers

    def _why_disconnected(self, deadline: Deadline) -> str:
        try:
            self._send(deadline, step="confirm")
        except EngineError as error:
            for reason in (_models.RESTARTED, _models.TAKEN):
                if reason in str(error):
                    return reason
            raise
        return ""

    def has_restarted(self, deadline: Deadline) -> bool:
        return self._why_disconnected(deadline) == _models.RESTARTED

    def _is_taken(self, deadline: Deadline) -> bool:
        return self._why_disconnected(deadline) == _models.TAKEN

    def hold(self, deadline: Deadline) -> None:
        self._count_workers(deadline)
        self._send(deadline, step="hold")

    def prepare(
        self, tensors: Sequence[TensorInfo] | None, is_partial: bool, deadline: Deadline
    ) -> None:
        kind = {"is_partial": is_partial, "is_adapter": self.lora_name is not None}
        self._send(deadline, step="prepare", tensors=tensors, **kind)

    def _ask_to_poll(self, step: str, version: int, deadline: Deadline) -> Any:
        lora: dict[str, Any] = (
            {"base": self._base} if self.lora_name is None else {"lora_name": self.lora_name}
        )
        return self._send(deadline, step=step, version=version, seconds=deadline.left(), **lora)

    def check(self, version: int, deadline: Deadline) -> None:
        self._ask_to_poll("check", version, deadline)

    def pause(self, deadline: Deadline) -> None:
        self.request("/pause_generation", deadline, {"mode": self._pause_mode})

    def transfer(self, version: int, deadline: Deadline) -> None:
        answer = self._ask_to_poll("transfer", version, deadline)
        self._use_of_loader = tuple(json.loads(answer["message"]))

    def cancel(self, deadline: Deadline) -> None:
        self._send(deadline, step="cancel")

    def reset_cache(self, deadline: Deadline) -> None:
        # Aborted requests may still be leaving. SGLang's own `timeout` would wait for retracted
        # ones too, which never leave.
        while True:
            try:
                self.request("/flush_cache", deadline)
                return
            except EngineError as error:
                if error.status != _BAD_REQUEST or deadline.left() < 5 * _RETRY_SECONDS:
                    raise
            time.sleep(_RETRY_SECONDS)

    def set_version(self, version: int, deadline: Deadline) -> None:
        # It may have restarted while other engines were still receiving.
        self._send(deadline, step="confirm")
        body = {"new_version": str(version), "abort_all_requests": False}
        self.request("/update_weight_version", deadline, body)

    def resume(self, deadline: Deadline) -> None:
        self.request("/continue_generation", deadline, {})
