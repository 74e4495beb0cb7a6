"""When a server refuses requests, because it does not have the trainer's weights."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

from weightsync.integrations._models import HELD, NO_VERSION
from weightsync.integrations.sglang._worker import LOADER, worker

_Original = Callable[..., Any]

_WARMUP = "weightsync-warmup-"
"""Begins the id of each request of the --warmups."""


def has_our_loader() -> bool:
    from sglang.srt.runtime_context import get_model

    return LOADER in (get_model().custom_weight_loader or ())


def starts_held() -> bool:
    from sglang.srt.runtime_context import get_model

    return has_our_loader() and get_model().load_format == "dummy"


# ---- In a worker ----


def is_held() -> bool:
    if worker.is_held is None:
        worker.is_held = starts_held()
    return worker.is_held


def admit(original: _Original, scheduler: Any, request: Any) -> bool:
    """SGLang asks this before it queues a request, also with separate prefill and decode."""
    from sglang.srt.managers.utils import is_health_check_generate_req

    # Whoever starts a server waits for its health.
    if is_held() and not (is_health_check_generate_req(request) or request.rid.startswith(_WARMUP)):
        scheduler._abort_unavailable(request, message=HELD)
        return False
    return bool(original(scheduler, request))


def name_version(original: _Original, scheduler: Any, request: Any) -> Any:
    if request.new_version != NO_VERSION:
        worker.is_held = False
    return original(scheduler, request)


# ---- In the front ----


def start_front(original: _Original, front: Any, *arguments: Any, **keywords: Any) -> None:
    from sglang.srt.runtime_context import get_context

    original(front, *arguments, **keywords)
    front._weightsync_is_held = starts_held()
    # SGLang would end itself if its request for the warm-up were refused.
    if starts_held():
        get_context().override("weightsync", skip_server_warmup=True)


async def run_warmups(original: _Original, mode: str, names: Any, front: Any) -> None:
    """The server listens only after these, and would end if one of their requests were refused."""
    generate = front.generate_request

    def generate_for_warmup(request: Any, *given: Any, **named: Any) -> Any:
        request.rid = _WARMUP + uuid.uuid4().hex
        return generate(request, *given, **named)

    front.generate_request = generate_for_warmup
    try:
        await original(mode, names, front)
    finally:
        del front.generate_request
