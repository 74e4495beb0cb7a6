"""The weights that vLLM makes from its configuration if a checkpoint lacks them."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from weightsync.layouts._layout import _matcher

has_default = _matcher(
    "input_scale_ub,*g_idx,*g_idx_sort_indices,[qkv]_scale,prob_scale,[qkv]_zero_point"
)


def restore_defaults(model: Any) -> None:
    """A dummy start makes the scales random, and a sleep of level 2 discards them."""
    with torch.no_grad():
        for layer in model.modules():
            method: Any = getattr(layer, "quant_method", None)
            if isinstance(method, BaseKVCacheMethod):
                _restore_cache_scales(layer, method)
            elif "input_scale_ub" in layer._parameters:
                layer.input_scale_ub.fill_(method.quant_config.input_scale_ub)


def _restore_cache_scales(layer: Any, method: Any) -> None:
    set_default_quant_scales(layer)
    live = dict(layer._parameters)
    method.create_weights(layer)
    for name in live.keys() & layer._parameters.keys():
        live[name].data.copy_(layer._parameters[name])
    layer._parameters.clear()
    layer._parameters.update(live)
    method.process_weights_after_loading(layer)
