"""Finds the FSDP2 modules that some DTensors belong to.

FSDP2 may keep gathered copies of its parameters after a forward pass, and computes with those until
it is told to reshard. A mapping of the shards says nothing of that, and PyTorch has no public way
from a shard to its module.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any


def parameters_of(state: Any) -> Iterator[Any]:
    """FSDP2's own record of each parameter of one module."""
    # Older releases have one group for each module.
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in [state._fsdp_param_group] if groups is None else groups:
        yield from group.fsdp_params if group else ()


def _shards_of(state: Any) -> Iterator[Any]:
    return (parameter.sharded_param._local_tensor for parameter in parameters_of(state))


def _storage_of(tensor: Any) -> int:
    """Not the address, which an empty shard lacks: every rank must find the same modules."""
    return int(tensor.untyped_storage()._cdata)


def modules_of(local_tensors: list[Any]) -> list[weakref.ref[Any]]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not hasattr(fsdp, "FSDPModule"):
        return []
    storages = {_storage_of(each) for each in local_tensors if hasattr(each, "untyped_storage")}
    managed = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    return [
        weakref.ref(module)
        for module in list(managed)
        if isinstance(module, fsdp.FSDPModule)
        and any(_storage_of(shard) in storages for shard in _shards_of(module._get_fsdp_state()))
    ]


def reshard(modules: list[weakref.ref[Any]]) -> None:
    """It makes no collective call."""
    for reference in modules:
        if (module := reference()) is not None:
            module.reshard()
