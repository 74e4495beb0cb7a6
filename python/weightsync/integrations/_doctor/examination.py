"""The checks of one server. None pauses it, writes to it or takes it from its trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import wait
from functools import partial as bind
from typing import Any, NamedTuple

from weightsync import __version__
from weightsync._errors import MismatchError, TimeoutError
from weightsync.integrations import _models, sglang, vllm
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.report import EngineError
from weightsync.integrations._driver.threads import spawn
from weightsync.integrations.sglang._hooks import request_for
from weightsync.integrations.vllm import _BACKEND_FLAG
from weightsync.integrations.vllm._core import DESCRIBE, INSPECT

_Check = Callable[[Deadline], str]
"""Gives what it found, or raises. The text of a `MismatchError` has its own remedy."""

_SECONDS = 10.0
_BAD_REQUEST, _NOT_FOUND, _UNAUTHORIZED = 400, 404, (401, 403)
_REDIRECTS = range(300, 400)


class Result(NamedTuple):
    name: str
    ok: bool | None
    """None if it was not checked."""
    detail: str


def _explain(error: BaseException) -> str:
    if isinstance(error, MismatchError):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"{error}; if the server is busy, try later or raise --timeout"
    if not isinstance(error, EngineError):
        return f"its answer was not as expected ({error!r}); give the server's URL, not a router's"
    if error.status is None:
        return str(error)
    if error.status in _UNAUTHORIZED:
        return f"{error}; put the server's key in a file, and give that as --api-key-file"
    if error.status in _REDIRECTS:
        return f"{error}; a driver follows no redirect, so give the URL that it leads to"
    return f"{error}; see the server's log, and restart it if it has failed"


class Examination:
    def __init__(self, url: str, headers: Mapping[str, str], order: Mapping[str, Any]) -> None:
        """`order` is the program's. It raises `InvalidError` for a bad URL."""
        patterns: dict[str, Any] = {key: order[key] or () for key in ("ignore", "spare")}
        self._vllm = vllm.Vllm(url, headers=headers, **patterns)
        self._sglang = sglang.Sglang(
            url, headers=headers, unpack_experts=order["unpack_experts"], **patterns
        )
        self._tensors, self._timeout = order["tensors"], order["timeout"]
        self._release = self._backend = ""
        self._tokenizer_workers = 1
        self.url = url
        self.kind: str | None = None
        self.results: list[Result] = []

    @property
    def has_passed(self) -> bool:
        return all(each.ok is not False for each in self.results)

    def run(self) -> None:
        self._check("reachable", self._identify)
        self._check("version", self._check_release)
        if self.kind == "vLLM":
            self._check("dev mode", self._check_dev_mode)
            self._check("plugin", self._check_vllm_plugin)
            self._check("backend", self._check_backend)
        elif self.kind == "SGLang":
            self._check("flags", self._check_flags)
            self._check("plugin", self._check_sglang_plugin)
        self._check("weights", self._describe_weights)
        if self._tensors:
            names = self._check_vllm_names if self.kind == "vLLM" else self._check_sglang_names
            self._check("names", names, Deadlines.check or _SECONDS)
        else:
            self.results.append(Result("names", None, "give a checkpoint as --model"))

    def _check(self, name: str, check: _Check, seconds: float = _SECONDS) -> None:
        """After a failure, a later check's request could do harm, so it is not made."""
        if not self.has_passed:
            self.results.append(Result(name, None, ""))
            return
        deadline = Deadline(self._timeout or seconds)
        # A socket's timeout bounds neither a name lookup nor an answer that trickles in.
        call = spawn(bind(check, deadline))
        error = call.exception() if wait([call], deadline.seconds).done else deadline.missed()
        self.results.append(Result(name, not error, _explain(error) if error else call.result()))

    def _get(self, path: str, deadline: Deadline) -> dict[str, Any]:
        """Empty if the server has no such route."""
        try:
            answer = self._vllm.request(path, deadline, method="GET")
        except EngineError as error:
            if error.status != _NOT_FOUND:
                raise
            return {}
        return answer if isinstance(answer, dict) else {}

    def _identify(self, deadline: Deadline) -> str:
        if "version" in (info := self._get("/version", deadline)):
            self.kind = "vLLM"
        elif "tp_size" in (info := self._get("/server_info", deadline)):
            self.kind = "SGLang"
        else:
            raise MismatchError(
                "what answers is neither vLLM nor SGLang; give the URL of the server itself, "
                "without /v1, and not that of a router"
            )
        self._release = str(info.get("version"))
        self._tokenizer_workers = info.get("tokenizer_worker_num", 1)
        return self.kind

    def _check_release(self, _: Deadline) -> str:
        tested = vllm._RELEASES if self.kind == "vLLM" else sglang._RELEASES
        if refusal := _models.release_refusal(str(self.kind), self._release, tested):
            raise MismatchError(refusal)
        return self._release

    def _describe_weights(self, deadline: Deadline) -> str:
        if self._tokenizer_workers > 1:
            return "its tokenizer workers may disagree on its version; read that from an answer"
        route = "/weight_info" if self.kind == "vLLM" else "/model_info"
        version = self._get(route, deadline)["weight_version"]
        is_paused = self.kind == "vLLM" and self._get("/is_paused", deadline)["is_paused"]
        if version == _models.NO_VERSION:
            needs = "is paused until" if is_paused else "needs"
            return f"it holds no whole version, and {needs} a full update"
        # Both engines give this until their first update.
        held = "the weights that it started with" if version == "default" else f"version {version}"
        return f"it holds {held}" + (", and is paused" if is_paused else "")

    # ---- vLLM ----

    def _call_core(self, method: str, deadline: Deadline, *args: Any) -> Any:
        body = {"method": method, "args": args}
        return self._vllm.request("/collective_rpc", deadline, body)["results"][0]

    def _check_dev_mode(self, deadline: Deadline) -> str:
        if not (answer := self._get("/get_world_size", deadline)):
            raise MismatchError(f"start vLLM with VLLM_SERVER_DEV_MODE=1 and {_BACKEND_FLAG}")
        return f"it is on, and the server's world size is {answer['world_size']}"

    def _check_vllm_plugin(self, deadline: Deadline) -> str:
        answer = self._call_core(DESCRIBE, deadline)
        if not isinstance(answer, dict):
            raise MismatchError(
                f"vLLM has not loaded the plugin of weightsync {__version__}; install that beside "
                f"it, add weightsync to VLLM_PLUGINS if that is set, and start it with "
                f"{_BACKEND_FLAG}"
            )
        _models.check_same_release(answer["release"], __version__)
        self._backend = answer["backend"]
        return f"weightsync {__version__}"

    def _check_backend(self, _: Deadline) -> str:
        if self._backend != vllm._BACKEND:
            raise MismatchError(
                f"it is {self._backend or 'unset'}; start vLLM with {_BACKEND_FLAG}"
            )
        return self._backend

    def _check_vllm_names(self, deadline: Deadline) -> str:
        answer = self._call_core(INSPECT, deadline, self._tensors, self._vllm._patterns)
        if answer["refusal"]:
            raise MismatchError(answer["refusal"])
        rest = "" if answer["has_all_experts"] else ", as far as data-parallel rank 0 can tell"
        return f"all {len(self._tensors)} tensors would load{rest}"

    # ---- SGLang ----

    def _check_flags(self, deadline: Deadline) -> str:
        info = self._get("/server_info", deadline)
        if refusal := sglang._refusal_of(info):
            raise MismatchError(refusal)
        return f"the loader is set, and the server's world size is {info['tp_size']}"

    def _ask_workers(self, deadline: Deadline, tensors: list[Any]) -> None:
        ticket = {"release": __version__, "tensors": tensors, "options": self._sglang._options}
        try:
            body = request_for(step="inspect", **ticket)
            self._sglang.request("/update_weights_from_tensor", deadline, body)
        except EngineError as error:
            if error.status in _UNAUTHORIZED:
                raise MismatchError(
                    f"{error}; start SGLang with --admin-api-key KEY, put KEY in a file, and give "
                    "that as --api-key-file"
                ) from None
            if sglang._WITHOUT_HOOKS in str(error):
                raise MismatchError(sglang._NO_PLUGIN) from None
            if error.status == _BAD_REQUEST:
                raise MismatchError(str(error).partition(": ")[2]) from None
            raise

    def _check_sglang_plugin(self, deadline: Deadline) -> str:
        self._ask_workers(deadline, [])
        return f"weightsync {__version__}"

    def _check_sglang_names(self, deadline: Deadline) -> str:
        self._ask_workers(deadline, self._tensors)
        return f"all {len(self._tensors)} tensors would load"
