"""What SGLang's server must do for the loader, and gives a loader no way to do.

A request whose `load_format` holds a ticket needs no update session. The end of a session repacks
every layer, which scrambles those that were not written just before.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable
from typing import Any

from weightsync._errors import Error, reason_for_peer
from weightsync.integrations._loaded_adapters import LoadedAdapters
from weightsync.integrations._models import DAMAGED, NO_VERSION
from weightsync.integrations._staging import unused_by_all
from weightsync.integrations.sglang import _holding
from weightsync.integrations.sglang._worker import LOADER, worker

_PREFIX = f"{LOADER} "
_FRONT = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

_log = logging.getLogger("weightsync")

_Original = Callable[..., Any]

# Of the front, which is a process.
_adapters = LoadedAdapters()
_unloading: set[asyncio.Task[None]] = set()
_asking: set[asyncio.Task[bool]] = set()


def request_for(**ticket: Any) -> dict[str, Any]:
    """With no payloads, a server that lacks these hooks refuses it before any worker sees it."""
    return {"serialized_named_tensors": [], "load_format": _PREFIX + json.dumps(ticket)}


def _ticket_in(request: Any) -> str:
    text: str = request.load_format or ""
    return text.removeprefix(_PREFIX) if text.startswith(_PREFIX) else ""


def _run_loader(updater: Any, ticket: str) -> str:
    """Gives the error, if there is one. An exception would end SGLang's scheduler."""
    import torch

    runner = updater.tp_worker.model_runner.weight_updater
    worker.is_released = "weights" in updater.offload_tags
    worker.lora_manager = getattr(updater.tp_worker.model_runner, "lora_manager", None)
    updater.scheduler.wait_for_launched_forward()
    try:
        is_done, refusal = runner.update_weights_from_tensor([(ticket, torch.empty(0))], LOADER)
    except Exception as error:
        reason = reason_for_peer(error).decode()
        _log.error("weightsync: %s", reason, exc_info=not isinstance(error, Error))
        return reason or type(error).__name__
    return "" if is_done else str(refusal)


def _run_on_all(updater: Any, ticket: str) -> tuple[list[Any], list[int] | None]:
    """Gives the outcome for the front, and for workers that stage, the tensors that none uses."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    worker.has_written = False
    error = "" if ticket == "{}" else _run_loader(updater, ticket)
    staging = worker.staging
    unused, loader = (staging.unused, staging.use_of_loader) if staging else ((), (0, ""))
    own = error, worker.has_written, worker.is_damaged, unused, loader
    errors, written, damaged, unused, loaders = zip(
        *control_request_all_gather_object(own), strict=True
    )
    if any(written):
        # Of workers that stage, one may have switched though another has failed before a write.
        worker.is_damaged |= any(errors)
        worker.is_held = worker.is_held if worker.is_damaged else False
        updater.scheduler.record_weight_version_change(NO_VERSION)
    error = min(filter(None, errors), key=len, default="")
    is_damaged = any(damaged) or worker.is_damaged
    outcome = [error, any(written), is_damaged, max(loaders), _holding.is_held()]
    return outcome, unused_by_all(unused) if staging and not error else None


def _serve_in_worker(original: _Original, updater: Any, request: Any) -> Any:
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqOutput

    if not (ticket := _ticket_in(request)):
        return original(updater, request)
    outcome, unused = _run_on_all(updater, ticket)
    if unused is not None and (fields := json.loads(ticket)).get("step") == "check":
        outcome, _ = _run_on_all(updater, json.dumps(fields | {"unused_by_all": unused}))
    # Only the first rank answers.
    return UpdateWeightsFromTensorReqOutput(success=True, message=json.dumps(outcome))


async def _ask_workers(front: Any, request: Any, writes: bool) -> tuple[str, bool, bool, Any]:
    """Gives their error, whether they have written, whether the model is damaged, and their use of
    the loader."""
    front.auto_create_handle_loop()
    send = front.update_weights_from_tensor_communicator
    # Only a write waits for the requests in flight, if the engine is not paused.
    reply, *_ = await (
        front._weight_update_session_replies(send, request) if writes else send(request)
    )
    error, has_written, is_damaged, loader, front._weightsync_is_held = json.loads(reply.message)
    if has_written:
        front._update_weight_version_if_provided(NO_VERSION)
    return error, has_written, is_damaged, loader


async def _transfer_adapter(front: Any, request: Any, ticket: dict[str, Any]) -> str:
    """The front keeps the names of adapters, and the workers know them by its identities."""
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.managers.io_struct import TENSOR_LORA_PATH

    name = ticket["lora_name"]
    async with front.lora_update_lock:
        old = front.lora_registry.get_all_adapters().get(name)
        identity = old.lora_id if old else LoRARef().lora_id
        request.load_format = request_for(**ticket, lora_id=identity)["load_format"]
        error, *_ = await _ask_workers(front, request, writes=True)
        if not error:
            _adapters.names.add(name)
            # With this path, SGLang never takes an evicted adapter from an older file.
            new = LoRARef(identity, name, TENSOR_LORA_PATH, bool(old and old.pinned))
            front.lora_ref_cache[name] = new
            if old is None:
                await front.lora_registry.register(new)
    return error


async def _unload_adapter(front: Any, name: str) -> None:
    """SGLang's own route would wait for the adapter's requests, which a pause may hold."""
    from sglang.srt.managers.io_struct import TENSOR_LORA_PATH, UnloadLoRAAdapterReqInput

    # The user may have unloaded it since, or loaded a file under its name.
    is_loaded = name in front.lora_registry.get_all_adapters()
    if not is_loaded or front.lora_ref_cache[name].lora_path != TENSOR_LORA_PATH:
        return
    identity = await front.lora_registry.unregister(name)
    for request_id, state in list(front.rid_to_state.items()):
        if getattr(state.obj, "lora_id", None) == identity:
            front.abort_request(request_id)

    async def free() -> None:
        await front.lora_registry.wait_for_unload(identity)
        async with front.lora_update_lock:
            request = UnloadLoRAAdapterReqInput(lora_name=name, lora_id=identity)
            await front.update_lora_adapter_communicator(request)

    # The event loop keeps no task alive.
    _unloading.add(task := asyncio.create_task(free()))
    task.add_done_callback(_unloading.discard)


async def _serve_other_update(original: _Original, front: Any, request: Any, *rest: Any) -> Any:
    """Without a version of its own, SGLang would go on naming the one that it replaces."""
    if request.weight_version is None and LOADER in (front.server_args.custom_weight_loader or ()):
        request.weight_version = NO_VERSION
    return await original(front, request, *rest)


async def _serve_in_front(original: _Original, front: Any, request: Any, *rest: Any) -> Any:
    if not (ticket := _ticket_in(request)):
        return await _serve_other_update(original, front, request, *rest)
    fields = json.loads(ticket)
    writes = fields.get("step") == "transfer"
    if writes and "lora_name" in fields:
        error, loader = await _transfer_adapter(front, request, fields), (0, "")
    else:
        base = fields.pop("base", None)
        request.load_format = request_for(**fields)["load_format"]
        error, has_written, _, loader = await _ask_workers(front, request, writes)
        for name in _adapters.note_weights(base) if has_written else ():
            await _unload_adapter(front, name)
    return not error, error or json.dumps(loader)


async def _hear_from_workers(front: Any) -> bool:
    """The front learns whether they are held. Gives whether the model is damaged."""
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

    if LOADER not in (front.server_args.custom_weight_loader or ()):
        return False
    question = UpdateWeightsFromTensorReqInput(**request_for())
    _, _, is_damaged, _ = await _ask_workers(front, question, writes=False)
    return is_damaged


async def _continue(original: _Original, front: Any, request: Any) -> Any:
    if await _hear_from_workers(front):
        raise ValueError(DAMAGED)
    return await original(front, request)


def _is_ready(original: _Original, front: Any) -> bool:
    """Any of SGLang's own updates may have lifted a hold, and the next probe will know."""
    if front._weightsync_is_held and not _asking:
        _asking.add(task := asyncio.create_task(_hear_from_workers(front)))
        task.add_done_callback(_asking.discard)
    return bool(original(front)) and not front._weightsync_is_held


async def _release_in_front(original: _Original, front: Any, *given: Any, **named: Any) -> None:
    await original(front, *given, **named)
    await _hear_from_workers(front)


def _release(original: _Original, updater: Any, request: Any) -> Any:
    from sglang.srt.runtime_context import get_exec

    result = original(updater, request)
    if "weights" in updater.offload_tags and not get_exec().features.enable_weights_cpu_backup:
        worker.is_discarded, worker.is_held = True, _holding.has_our_loader()
        worker.note_checkpoint(False)
    return result


def _load_from_disk(original: _Original, updater: Any, request: Any) -> Any:
    result = original(updater, request)
    if result.success:
        worker.is_damaged = worker.is_discarded = False
        worker.is_replaced, worker.is_held = True, False
        worker.note_checkpoint(request.load_format != "dummy")
    return result


def _note_other_update(original: _Original, updater: Any, version: Any) -> Any:
    worker.is_replaced, worker.is_held = True, False
    return original(updater, version)


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks: dict[str, _Original] = {
        f"{_FRONT}.update_weights_from_tensor": _serve_in_front,
        f"{_FRONT}.update_weights_from_disk": _serve_other_update,
        f"{_FRONT}.update_weights_from_distributed": _serve_other_update,
        f"{_FRONT}.update_weights_from_ipc": _serve_other_update,
        f"{_FRONT}.__init__": _holding.start_front,
        f"{_FRONT}.is_ready": _is_ready,
        f"{_FRONT}.release_memory_occupation": _release_in_front,
        f"{_SCHEDULER}._set_or_validate_priority": _holding.admit,
        f"{_SCHEDULER}.handle_update_weight_version": _holding.name_version,
        "sglang.srt.entrypoints.warmup.execute_warmups": _holding.run_warmups,
        f"{_FRONT}.continue_generation": _continue,
        f"{_UPDATER}.update_weights_from_tensor": _serve_in_worker,
        f"{_UPDATER}.release_memory_occupation": _release,
        f"{_UPDATER}.update_weights_from_disk": _load_from_disk,
        f"{_UPDATER}.record_weight_version_after_update": _note_other_update,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
