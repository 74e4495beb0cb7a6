"""Parameters that FSDP or ZeRO-3 has gathered. A change to those does not show in the shards."""

from __future__ import annotations

import sys
from typing import Any

from weightsync._errors import InvalidError
from weightsync._tensors.fsdp import parameters_of


def by_zero3(parameter: Any) -> bool:
    """Whether the parameter has all its values, which the model then computes with."""
    return not hasattr(parameter, "ds_status") or parameter.ds_status.name == "AVAILABLE"


def by_fsdp1(handle: Any) -> bool:
    """Whether `summon_full_params` has put whole parameters in the modules."""
    if handle._training_state.name != "SUMMON_FULL_PARAMS":
        return False
    flat = handle.flat_param
    are_present = all(each.param_name in each.module._parameters for each in flat._param_infos)
    if handle.is_sharded(flat) or not are_present:
        raise InvalidError(
            "within summon_full_params(rank0_only=True), only rank 0 has the parameters; update "
            "from that rank alone, with world_size 1, or from all ranks outside it"
        )
    return True


def _matches_shard(parameter: Any) -> bool:
    torch = sys.modules["torch"]
    shard, gathered = parameter.sharded_param._local_tensor, parameter._unsharded_param
    # A tensor that gathers itself, as torchao's does in float8, gives values of another kind.
    if not shard.numel() or hasattr(shard, "fsdp_post_all_gather"):
        return True
    own, mesh = getattr(gathered, "_local_tensor", gathered).detach(), parameter.mesh_info
    if own.shape != shard.shape:
        own = own.chunk(mesh.shard_mesh_size, parameter.fsdp_placement.dim)[mesh.shard_mesh_rank]
    shard = shard.detach().to(own)
    return bool(torch.equal(own, shard) or torch.allclose(own, shard, 0, 0, equal_nan=True))


def check_fsdp2(module: Any) -> None:
    """FSDP2's copies may be rounded, or older than the shards, so they are never what is sent."""
    for parameter in parameters_of(module._get_fsdp_state()):
        if parameter.sharded_state.name == "UNSHARDED" and not _matches_shard(parameter):
            name = parameter._param_fqn or parameter._module_info.param_name
            raise InvalidError(
                f"FSDP2's gathered copy of {name!r} differs from its shard, so one has been "
                "changed since the gather; call reshard() on the model's FSDP modules before you "
                "change its parameters"
            )
