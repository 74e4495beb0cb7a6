"""SGLang: its server's steps for a driver, and the custom weight loader that its workers run.

SGLang hands the loader whatever (name, tensor) pairs a request holds. Ours is a single pair, whose
name is a ticket in JSON, and the loader then fetches the weights. This does not import SGLang.
"""

from __future__ import annotations

import base64
import json
import logging
import pickle
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

from weightsync._consumer import Consumer
from weightsync._errors import InvalidError, MismatchError
from weightsync._tensors import Tensor
from weightsync.integrations._deadlines import Deadline
from weightsync.integrations._engine import Engine
from weightsync.integrations._report import EngineError
from weightsync.integrations._sglang_loading import load_update

__all__ = ["Sglang", "load"]

_LOADER = "weightsync.integrations.sglang.load"
_PauseMode = Literal["abort", "retract", "in_place"]

_log = logging.getLogger("weightsync")

_BAD_REQUEST = 400
_UNAUTHORIZED = (401, 403)
_NOT_FOUND = 404
_RETRY_SECONDS = 0.2
_KEY_ADVICE = (
    'start SGLang with --admin-api-key KEY, and pass headers={"Authorization": "Bearer KEY"}'
)

# SGLang gives a loader no place for state, and each worker is a process.
_consumer: Consumer | None = None


def load(model: Any, named_tensors: Sequence[tuple[str, Tensor]]) -> None:
    """The `--custom-weight-loader`. It never raises, since that would end SGLang's scheduler."""
    try:
        ((text, carrier),) = named_tensors
        ticket = json.loads(text)
        if "settings" in ticket:
            # SGLang has moved the carrier to this worker's device.
            _connect({"device": carrier.device, **ticket["settings"]})
        else:
            _receive(model, ticket["version"], ticket["unpack_experts"])
    except Exception:
        _log.exception("weightsync: the request failed")


def _connect(settings: dict[str, Any]) -> None:
    global _consumer
    if _consumer is not None:
        _consumer.close()
        _consumer = None
    _consumer = Consumer(framework="torch", **settings)


def _receive(model: Any, version: int, unpack_experts: bool) -> None:
    if _consumer is None:
        raise InvalidError("this worker has not been connected to a trainer")
    update = _consumer.poll()
    assert update is not None
    if update.version != version:
        error = MismatchError(f"it expected version {version}, not {update.version}")
        update.abort(error)
        raise error
    with update:
        load_update(model, update, unpack_experts)


def _serialized(ticket: Mapping[str, Any]) -> str:
    import torch

    return base64.b64encode(pickle.dumps([(json.dumps(ticket), torch.empty(0))])).decode()


class Sglang(Engine):
    """A server with `--custom-weight-loader weightsync.integrations.sglang.load`.

    Its routes for weights need `--admin-api-key`, and that key as a bearer token in `headers`.
    `pause_mode` is what becomes of the requests in flight: they are aborted, retracted and computed
    again with the new weights, or continued in place, which needs `reset_cache` turned off.
    `unpack_experts` is for a trainer that holds each layer's experts in two tensors, as
    transformers 5 does, and a model whose checkpoints have three for each expert.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        pause_mode: _PauseMode = "abort",
        unpack_experts: bool = False,
    ) -> None:
        super().__init__(url, name=name, headers=headers)
        if pause_mode not in get_args(_PauseMode):
            raise InvalidError(f"pause_mode must be abort, retract or in_place, not {pause_mode!r}")
        self._pause_mode = pause_mode
        self._unpack_experts = bool(unpack_experts)

    def _count_workers(self, deadline: Deadline) -> int:
        info = self.request("/server_info", deadline, method="GET")
        # Asking for a loader that it does not have would end its scheduler.
        if _LOADER not in (info.get("custom_weight_loader") or ()):
            raise EngineError(f"start SGLang with --custom-weight-loader {_LOADER}")
        if info["dp_size"] != 1:
            raise EngineError("SGLang takes no weights with --dp-size; start a server per replica")
        # A stage passes a request on only after its loader returns, and ours waits for them all.
        if info["pp_size"] != 1:
            raise EngineError("SGLang's pipeline stages cannot load together; drop --pp-size")
        return int(info["tp_size"])

    def _begin_session(self, selector: str, deadline: Deadline) -> None:
        try:
            self.request("/begin_weight_update", deadline, {"selector": selector})
        except EngineError as error:
            if error.status in _UNAUTHORIZED:
                raise EngineError(f"{error}; {_KEY_ADVICE}") from None
            if error.status == _NOT_FOUND:
                raise EngineError(f"{error}; this release of SGLang is too old") from None
            if "already open" not in str(error):
                raise
            # A failed update left it open. Ending it may complain of that update's gaps.
            with suppress(EngineError):
                self.finish(deadline)
            self.request("/begin_weight_update", deadline, {"selector": selector})

    def _send(self, tickets: Sequence[Mapping[str, Any]], deadline: Deadline) -> None:
        body = {
            "serialized_named_tensors": [_serialized(ticket) for ticket in tickets],
            "load_format": _LOADER,
            "selector": "target",
            "flush_cache": False,
        }
        self.request("/update_weights_from_tensor", deadline, body)

    def connect(self, settings: Mapping[str, Any], deadline: Deadline) -> int:
        workers = self._count_workers(deadline)
        replica = {**settings, "replica": settings["name"], "world_size": workers}
        tickets = [
            {"settings": {**replica, "name": f"{settings['name']}/{rank}", "rank": rank}}
            for rank in range(workers)
        ]
        # A loader runs only in a session, and the engine may be serving. One that selects the draft
        # model does not unpack the served model's quantised weights.
        self._begin_session("draft", deadline)
        self._send(tickets, deadline)
        self.finish(deadline)
        return workers

    def pause(self, deadline: Deadline) -> None:
        self.request("/pause_generation", deadline, {"mode": self._pause_mode})

    def transfer(self, version: int, deadline: Deadline) -> None:
        # It may have been restarted, with other flags.
        workers = self._count_workers(deadline)
        self._begin_session("target", deadline)
        ticket = {"version": version, "unpack_experts": self._unpack_experts}
        self._send([ticket] * workers, deadline)

    def finish(self, deadline: Deadline) -> None:
        self.request("/end_weight_update", deadline, {})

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
        body = {"new_version": str(version), "abort_all_requests": False}
        self.request("/update_weight_version", deadline, body)

    def resume(self, deadline: Deadline) -> None:
        self.request("/continue_generation", deadline, {})
