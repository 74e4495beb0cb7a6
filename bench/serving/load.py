"""A steady load of requests, from a process of its own, so that it takes no GIL from the driver."""

from __future__ import annotations

import json
import multiprocessing
import random
import threading
import time
from collections.abc import Iterable
from http.client import HTTPConnection, HTTPException
from multiprocessing.connection import Connection
from typing import NamedTuple
from urllib.parse import urlsplit

CLIENTS = 16
_PROMPT_TOKENS = 16
_PATIENCE_SECONDS = 120

Window = tuple[float, float]
"""A start and an end, by `time.monotonic`."""


class Request(NamedTuple):
    start: float
    end: float
    tokens: int
    error: str


def _complete(server: HTTPConnection, choices: random.Random, longest: int) -> Request:
    wanted, start = choices.randint(longest // 2, longest), time.monotonic()
    prompt = [choices.randrange(1000) for _ in range(_PROMPT_TOKENS)]
    body = {"prompt": prompt, "max_tokens": wanted, "ignore_eos": True, "temperature": 0}
    try:
        headers = {"Content-Type": "application/json"}
        server.request("POST", "/v1/completions", json.dumps(body), headers)
        answer = server.getresponse().read()
        tokens = json.loads(answer).get("usage", {}).get("completion_tokens", 0)
        error = "" if tokens == wanted else answer.decode()[:300]
    except (OSError, HTTPException, ValueError) as failure:
        server.close()
        tokens, error = 0, repr(failure)
    return Request(start, time.monotonic(), tokens, error)


def _run(url: str, longest: int, parent: Connection) -> None:
    requests: list[Request] = []
    stops = threading.Event()

    def keep_asking(seed: int) -> None:
        server = HTTPConnection(urlsplit(url).netloc, timeout=_PATIENCE_SECONDS)
        choices = random.Random(seed)
        while not stops.is_set():
            requests.append(request := _complete(server, choices, longest))
            stops.wait(0.1 if request.error else 0)

    clients = [threading.Thread(target=keep_asking, args=(n,), daemon=True) for n in range(CLIENTS)]
    parent.recv()
    for client in clients:
        client.start()
    # The first requests compile kernels.
    while len(requests) < CLIENTS:
        time.sleep(0.02)
    parent.send(None)
    parent.recv()
    stops.set()
    for client in clients:
        client.join()
    parent.send(requests)


class Load:
    """Each client sends its next request as soon as it has its answer of up to `longest` tokens."""

    def __init__(self, url: str, longest: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._child, parent = context.Pipe()
        self._process = context.Process(target=_run, args=(url, longest, parent), daemon=True)
        self._process.start()

    def start(self) -> None:
        """Returns once the server is warm."""
        self._child.send(None)
        self._child.recv()

    def stop(self) -> list[Request]:
        self._child.send(None)
        return list(self._child.recv())

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def throughput(requests: list[Request], windows: Iterable[Window]) -> float:
    """Tokens a second. Those of a request that lies partly within a window count in proportion."""
    tokens = seconds = 0.0
    for start, end in windows:
        seconds += end - start
        for each in requests:
            within = max(min(end, each.end) - max(start, each.start), 0)
            tokens += each.tokens * within / (each.end - each.start)
    return tokens / seconds
