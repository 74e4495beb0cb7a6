"""Completes an optimiser step that Megatron's `overlap_param_gather` has left unfinished.

Each data-parallel rank steps only its own part of the parameters. With that option, the other parts
keep their old values until the next forward pass asks for them.
"""

from __future__ import annotations

from typing import Any

from weightsync._errors import InvalidError
from weightsync.sources._megatron.wrappers import data_parallel_wrapper


def _bucket_groups(wrapper: Any) -> list[Any]:
    return [*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups]


def is_gather_pending(chunk: Any) -> bool:
    wrapper = data_parallel_wrapper(chunk)
    if wrapper is None or not wrapper.ddp_config.overlap_param_gather:
        return False
    return any(
        not group.param_gather_dispatched or group.param_gather_handle is not None
        for group in _bucket_groups(wrapper)
    )


def check_all_can_gather(chunk: Any, world_size: int) -> None:
    """A producer of fewer ranks than the gather's would wait in it for those that never come."""
    if not is_gather_pending(chunk):
        return
    wrapper = data_parallel_wrapper(chunk)
    options, ranks = wrapper.config, 1
    for groups, parts in (
        (wrapper.bucket_groups, options.tensor_model_parallel_size),
        (wrapper.expert_parallel_bucket_groups, options.expert_model_parallel_size),
    ):
        copies = max((each.intra_distributed_optimizer_instance_size for each in groups), default=1)
        if copies > 1:
            ranks = max(ranks, copies * parts * options.pipeline_model_parallel_size)
    if world_size < ranks:
        raise InvalidError(
            f"with overlap_param_gather, {ranks} ranks must gather the last step, but the producer "
            f"has world_size {world_size}; open it and publish on every rank, or call "
            "start_param_sync(force_sync=True) on every rank before each register and update"
        )


def finish_gather(chunk: Any) -> None:
    """A collective call of the chunk's data-parallel ranks."""
    if not is_gather_pending(chunk):
        return
    wrapper = data_parallel_wrapper(chunk)
    undispatched = [group for group in _bucket_groups(wrapper) if not group.param_gather_dispatched]
    wrapper.start_param_sync(force_sync=True)
    # The step may be yet to come. Megatron would then skip its own gather, and train on old values.
    for group in undispatched:
        group.param_gather_dispatched = False
