"""The activation, the widths and the router of the MLPs, in the config and in the model."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from weightsync.sources._megatron.config import Config, Setting

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "quick_gelu": lambda x: x / (1 + math.exp(-1.702 * x)),
    "relu": lambda x: max(x, 0),
    "relu2": lambda x: max(x, 0) ** 2,
}
# Megatron's own fused kernels put the approximation by tanh in the place of GELU.
_SAME_ACTIVATIONS = {"swish": "silu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"
)
_SAMPLES = (-3.0, -1.0, 0.5, 2.0)

_DENSE = {"ffn_hidden_size": ("intermediate_size_mlp", "intermediate_size")}
_EXPERTS = {
    "num_moe_experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "moe_ffn_hidden_size": ("moe_intermediate_size",),
    "moe_router_topk": ("num_experts_per_tok",),
    "moe_router_score_function": ("scoring_func",),
}


def _activation_name(function: Any) -> str:
    """By its values, since it may be any callable. Unwrapping it avoids a compilation."""
    torch = sys.modules["torch"]
    values = inspect.unwrap(function)(torch.tensor(_SAMPLES, dtype=torch.float32, device="cpu"))
    for name, known in _ACTIVATIONS.items():
        if all(abs(known(x) - y) < 1e-3 for x, y in zip(_SAMPLES, values.tolist(), strict=False)):
            return name
    return repr(function)


def _activation(config: Config, options: Any) -> Iterator[Setting]:
    if key := config.first_stated("hidden_activation", "hidden_act", "activation_function"):
        stated = _SAME_ACTIVATIONS.get(config.get(key), config.get(key))
        if stated in _ACTIVATIONS:
            used = _activation_name(options.activation_func)
            yield Setting(key, stated, "activation_func", used, f"{stated} as activation_func")


def _groups(groups: int | None, chosen: int | None) -> str:
    return f"{chosen} of {groups}" if chosen and groups and chosen < groups else "unlimited"


def _router(config: Config, options: Any) -> Iterator[Setting]:
    if "sinkhorn" in options.moe_router_load_balancing_type:
        yield Setting(
            "routing", "top-k", "moe_router_load_balancing_type", "sinkhorn", "another one"
        )
    if (stated := config.get("norm_topk_prob")) is not None:
        if options.moe_router_score_function == "softmax":
            option, used = "moe_router_pre_softmax", not options.moe_router_pre_softmax
            remedy = f"{option}={not stated}"
        else:
            option, used = "moe_router_score_function", options.moe_router_topk > 1
            remedy = "a router of your own, since Megatron's normalises just when top-k is over 1"
        yield Setting("norm_topk_prob", bool(stated), f"normalising, by {option},", used, remedy)

    option = "moe_router_topk_scaling_factor"
    key = config.first_stated("routed_scaling_factor", option) or "routed_scaling_factor"
    yield Setting(key, config.get(key, 1.0), option, getattr(options, option) or 1.0)

    is_grouped = config.get("topk_method") != "greedy"
    groups, chosen = (config.get(key) if is_grouped else None for key in ("n_group", "topk_group"))
    yield Setting(
        "topk_group of n_group",
        _groups(groups, chosen),
        "moe_router_group_topk of moe_router_num_groups",
        _groups(options.moe_router_num_groups, options.moe_router_group_topk),
        f"moe_router_num_groups={groups}, moe_router_group_topk={chosen}",
    )


def mlp_settings(config: Config, options: Any) -> Iterator[Setting]:
    yield from _activation(config, options)
    pattern = options.moe_layer_freq
    if not options.num_moe_experts or not (
        pattern == 1 if isinstance(pattern, int) else all(pattern)
    ):
        yield from config.compared(options, _DENSE)
    if options.num_moe_experts:
        yield from config.compared(options, _EXPERTS)
        yield from _router(config, options)
