"""Completes an optimiser step that Megatron's `overlap_param_gather` has left unfinished.

Each data-parallel rank steps only its own part of the parameters. With that option, the other parts
keep their old values until the next forward pass asks for them.
"""

from __future__ import annotations

import inspect
from typing import Any

from weightsync.sources._megatron.wrappers import wrapped_modules

_HOOK = "DistributedDataParallel._make_forward_pre_hook."


def _data_parallel_wrapper(chunk: Any) -> Any:
    modules = wrapped_modules(chunk)
    for module in modules:
        if hasattr(module, "expert_parallel_bucket_groups"):
            return module
    # The caller may have unwrapped the model, and then only this hook leads back.
    for hook in modules[-1]._forward_pre_hooks.values():
        if getattr(hook, "__qualname__", "").startswith(_HOOK):
            return inspect.getclosurevars(hook).nonlocals["self"]
    return None


def _bucket_groups(wrapper: Any) -> list[Any]:
    return [*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups]


def is_gather_pending(chunk: Any) -> bool:
    wrapper = _data_parallel_wrapper(chunk)
    if wrapper is None or not wrapper.ddp_config.overlap_param_gather:
        return False
    return any(
        not group.param_gather_dispatched or group.param_gather_handle is not None
        for group in _bucket_groups(wrapper)
    )


def finish_gather(chunk: Any) -> None:
    """A collective call of the chunk's data-parallel ranks."""
    if not is_gather_pending(chunk):
        return
    wrapper = _data_parallel_wrapper(chunk)
    undispatched = [group for group in _bucket_groups(wrapper) if not group.param_gather_dispatched]
    wrapper.start_param_sync(force_sync=True)
    # The step may be yet to come. Megatron would then skip its own gather, and train on old values.
    for group in undispatched:
        group.param_gather_dispatched = False
