"""How the driver reaches one of verl's vLLM servers."""

from __future__ import annotations

from typing import Any, NamedTuple

import ray

from weightsync.integrations._driver.deadlines import Deadline
from weightsync.integrations._driver.report import EngineError
from weightsync.integrations.vllm import Vllm


class Server(NamedTuple):
    replica_rank: int
    address: str
    actor: Any


class ServerLink(Vllm):
    """Makes vLLM's requests through Ray.

    Over HTTP they would need dev mode, which lets anyone who reaches the port replace the weights.
    """

    def __init__(self, server: Server, **patterns: Any) -> None:
        name = f"replica-{server.replica_rank}"
        super().__init__(f"http://{server.address}", name=name, **patterns)
        self.server = server

    def _call(self, method: str, deadline: Deadline, *arguments: Any) -> Any:
        try:
            call = getattr(self.server.actor, method).remote(*arguments)
            return ray.get(call, timeout=deadline.left())
        except ray.exceptions.GetTimeoutError:
            raise deadline.missed() from None
        except ray.exceptions.RayError as error:
            raise EngineError(str(getattr(error, "cause", None) or error)) from None

    def request(self, path: str, deadline: Deadline, body: Any = None, method: str = "POST") -> Any:
        # verl's own pause also holds new requests back, where vLLM's would fail them.
        if path.startswith("/pause"):
            return self._call("abort_all_requests", deadline, "clear_cache=true" in path)
        if path == "/resume":
            return self._call("resume_generation", deadline)
        return self._call("answer", deadline, method, path, body)

    def set_version(self, version: int, deadline: Deadline) -> None:
        super().set_version(version, deadline)
        # verl marks each response with it, to tell how stale that is.
        self._call("set_global_steps", deadline, version)
