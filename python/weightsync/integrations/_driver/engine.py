"""The steps of an update, as one kind of engine takes them over HTTP."""

from __future__ import annotations

import http.client
import json
import re
import select
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from weightsync._consumer.update import TensorInfo
from weightsync._errors import InvalidError, SettingsError
from weightsync._handle import settings_in_effect
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.report import EngineError

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_LONGEST_ANSWER = 1 << 20
_LONGEST_QUOTE = 1000
# A consumer's name has 255 bytes, and the worker's place must fit after the engine's.
_LONGEST_NAME = 200
_LONGEST_IDLE_SECONDS = 0.5
_VISIBLE = re.compile(r"[!-~]*")
_HEADER_NAME = re.compile(r"[!-9;-~]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")


def _split(url: str) -> SplitResult:
    """No message quotes a part that may hold a secret."""
    if not isinstance(url, str):
        raise InvalidError(f"an engine's URL is a str, not a {type(url).__name__}")
    if "@" in url or "?" in url:
        raise InvalidError("an engine's URL has no user and no query; pass credentials in headers=")
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = _VISIBLE.fullmatch(url) and not parts.fragment
        if is_plain and parts.scheme in _CONNECTIONS and parts.hostname and parts.port != 0:
            return parts
    raise InvalidError(f"an engine's URL is like http://HOST:PORT, not {url!r}")


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name.isprintable() or name != name.strip():
        raise InvalidError(f"an engine's name is printable text, with no space around it: {name!r}")
    if len(name.encode()) > _LONGEST_NAME:
        raise InvalidError(f"an engine's name has at most {_LONGEST_NAME} bytes: {name}")


def _check_headers(headers: Mapping[str, str]) -> None:
    """http.client would refuse them later, in words that put a key in reports and logs."""
    if not isinstance(headers, Mapping):
        raise InvalidError(f"headers must be a mapping, not a {type(headers).__name__}")
    for key, text in headers.items():
        if not (isinstance(key, str) and _HEADER_NAME.fullmatch(key)):
            raise InvalidError("a header's name is one word of ASCII, with no colon")
        if not (isinstance(text, str) and _HEADER_VALUE.fullmatch(text)):
            raise InvalidError(f"header {key} must be a str of ASCII, with no line break")


def _check_relay(relay: str) -> None:
    """The workers would refuse it only at the first update."""
    if not isinstance(relay, str):
        raise InvalidError(f"relay is a relay's endpoint, not a {type(relay).__name__}")
    try:
        settings_in_effect("consumer", None, {"endpoint": relay})
    except SettingsError as error:
        raise InvalidError(f"relay is a relay's endpoint: {error}") from None


def _is_open(idle: socket.socket | None) -> bool:
    """An idle connection is readable only once the server has closed it."""
    if idle is None:
        return False
    poller = select.poll()
    poller.register(idle, select.POLLIN)
    return not poller.poll(0)


def _quote(answer: bytes) -> str:
    """Engines wrap their reason in JSON, as its `message`."""
    text = answer.decode(errors="replace")
    with suppress(ValueError, LookupError, AttributeError, TypeError):
        body = json.loads(text)
        text = str(body.get("error", body)["message"])
    return " ".join(text.split())[:_LONGEST_QUOTE]


class Base(NamedTuple):
    """Weights that are sent for an adapter to build on."""

    identity: str
    """The same only for weights that are known to be the same."""
    adapter: str
    """The name of the one that follows them, within the same pause."""


class Engine(ABC):
    """One server. A subclass makes each step's requests, and raises if one fails.

    A driver calls the steps in the order below, on a thread for each engine. `name` is what reports
    call the engine, by default its URL without the scheme. `headers` go with every request. If an
    adapter's base goes first, `check`, `transfer` and `finish` run for both, within one pause.
    With `relay`, its workers connect to that endpoint of a relay in place of the trainer's.

    With apply = atomic, the workers stage the version between `prepare` and `check`, with no
    request. `check` then runs in every update, and `transfer` is only their local copy.
    """

    deadlines = Deadlines()
    """Those of the driver, from when it begins an update."""
    lora_name: str | None = None
    """From the check on: the name to serve it under, if the update is only a LoRA adapter."""
    _base: Base | None = None
    """While the update is the base under an adapter."""
    _use_of_loader: tuple[int, str] = 0, ""
    """In the last switch to a staged version, as in `EngineReport`."""
    guards_weights = False
    """Whether `cancel` itself raises for weights that any update, even of another trainer, has left
    partly overwritten. Otherwise a driver cancels only while every worker says that it is ready.
    With apply = atomic, its `transfer` must also raise unless every worker has switched."""

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        relay: str | None = None,
    ) -> None:
        parts = _split(url)
        _check_headers(headers or {})
        if relay is not None:
            _check_relay(relay)
        self.relay = relay
        self._connection = _CONNECTIONS[parts.scheme]
        self._host = str(parts.hostname)
        self._port = parts.port or self._connection.default_port
        self._prefix = parts.path.rstrip("/")
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._server = self._host, self._port, self._prefix, *self._headers.items()
        self._idle: list[tuple[http.client.HTTPConnection, float]] = []
        self.url = url
        self.name = name or parts.netloc + self._prefix
        _check_name(self.name)

    def _take_connection(self, seconds: float) -> http.client.HTTPConnection:
        """The steps of one update share one. A server may close any that is idle for longer."""
        with suppress(IndexError):
            connection, since = self._idle.pop()
            if time.monotonic() - since < _LONGEST_IDLE_SECONDS and _is_open(connection.sock):
                connection.sock.settimeout(seconds)
                return connection
            connection.close()
        return self._connection(self._host, self._port, timeout=seconds)

    def _hang_up(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def request(self, path: str, deadline: Deadline, body: Any = None, method: str = "POST") -> Any:
        """Sends `body` as JSON, and gives the answer's JSON, or None if it is something else."""
        what = f"{method} {path.partition('?')[0]}"
        data = None if body is None else json.dumps(body).encode()
        connection = self._take_connection(deadline.left())
        try:
            connection.request(method, self._prefix + path, data, self._headers)
            # A server may hold its answer's body until the head has been acknowledged.
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            response = connection.getresponse()
            answer = response.read(_LONGEST_ANSWER)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            deadline.left()
            remedy = "check the scheme, host and port, and that the server is running"
            raise EngineError(f"{what} got no answer: {error}; {remedy}") from None
        if response.isclosed() and response.status // 100 == 2:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()
        if response.status // 100 != 2:
            refusal = EngineError(f"{what} gave {response.status}: {_quote(answer)}")
            refusal.status = response.status
            raise refusal
        try:
            return json.loads(answer)
        except ValueError:
            return None

    @abstractmethod
    def connect(self, settings: Mapping[str, Any], deadline: Deadline) -> int:
        """Makes each worker open a consumer with `settings`, and gives how many workers there are.

        `settings["name"]` is this engine's name. A worker's consumer must be called that, a slash,
        and its place, such as `host:8000/0.1`; the place has no slash. This step runs before an
        engine's first update, and again after any failure or a restart.
        """

    def prepare(  # noqa: B027
        self, tensors: Sequence[TensorInfo] | None, is_partial: bool, deadline: Deadline
    ) -> None:
        """With apply = atomic: makes every worker bind its consumer to its shards of these tensors.

        It runs before staging, whenever the list is new to the engine. None is no list.
        """

    def check(self, version: int, deadline: Deadline) -> None:  # noqa: B027
        """Makes every worker poll for `version` and call `Recorder.check`, while the engine serves.

        It runs before the pause, whenever the list of tensors is new to the engine.
        """

    @abstractmethod
    def pause(self, deadline: Deadline) -> None:
        """Returns once no forward pass runs. The engine may be paused already."""

    @abstractmethod
    def transfer(self, version: int, deadline: Deadline) -> None:
        """Makes every worker poll for `version`, for its `accept_timeout`, and read and commit it.

        It runs while the trainer publishes. It need not raise when a worker fails, since the driver
        also reads the producer's report.
        """

    def finish(self, deadline: Deadline) -> None:  # noqa: B027
        """Ends what `transfer` began."""

    def cancel(self, deadline: Deadline) -> None:
        """In place of `finish`, if nothing was written. Raises unless the engine may resume."""
        if type(self).finish is not Engine.finish:
            raise EngineError(f"{type(self).__name__} has a finish step, but no cancel step")

    @abstractmethod
    def reset_cache(self, deadline: Deadline) -> None:
        """Drops the prefixes that were computed with the old weights."""

    def set_version(self, version: int, deadline: Deadline) -> None:  # noqa: B027
        """Makes the engine report `version` with its answers, if it can."""

    @abstractmethod
    def resume(self, deadline: Deadline) -> None:
        """Lets it generate again."""

    def has_restarted(self, deadline: Deadline) -> bool:
        """Whether it has started anew since it was connected. The driver has lost its workers.

        Behind a relay they are also lost when that dies, so by default the answer there is no.
        """
        return self.relay is None

    def _is_taken(self, deadline: Deadline) -> bool:
        """Whether another trainer has connected to it since this object did."""
        return False

    def hold(self, deadline: Deadline) -> None:
        """Takes an engine that is new or has restarted out of service until its next update."""
        self.pause(deadline)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
