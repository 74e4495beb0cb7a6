"""Loads a LoRA adapter that has come as an update into one of SGLang's workers."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import TENSOR_LORA_PATH

from weightsync._consumer.update import Update
from weightsync._errors import MismatchError
from weightsync.integrations import _lora

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_REMEDY = "add it to --lora-target-modules, or send the model itself, which merges the adapter"


def _fusions(manager: Any) -> list[dict[str, _lora.Widths]]:
    """For each layer that SGLang adapts, the checkpoint's layers that it is made of."""
    adapted = {module for layer in manager.lora_modules for module in layer.values()}
    adapted |= {manager.embed_tokens_module, manager.lm_head_module}
    found = []
    for name, module in manager.base_model.named_modules():
        if module in adapted and hasattr(module, "base_layer"):
            parent, dot, last = name.rpartition(".")
            for parts in {_FUSED.get(last, (last,)), (last,)}:
                names = [parent + dot + part for part in parts]
                widths = _lora.widths_of(module.base_layer, len(parts))
                found.append(dict(zip(names, widths, strict=True)))
    return found


def check(update: Update, manager: Any) -> list[_lora.Layer]:
    if manager is None:
        raise MismatchError(
            "to take an adapter, start SGLang with --enable-lora, --max-lora-rank and "
            "--lora-target-modules"
        )
    layers = _lora.layers_of(update)
    _lora.check_rank(layers, manager.max_lora_rank)
    widths = {name: each for fusion in _fusions(manager) for name, each in fusion.items()}
    _lora.check_layers(update, layers, lambda layer: widths.get(layer.name), _REMEDY)
    return layers


def _filled(tensors: dict[str, Any], layers: list[_lora.Layer], manager: Any) -> dict[str, Any]:
    """SGLang wants one rank for all layers, and every part of a fused one. Zeros add nothing."""
    rank, sent, filled = max(layer.rank for layer in layers), {each.name for each in layers}, {}
    for layer in layers:
        extra = rank - layer.rank
        filled[layer.a.name] = torch.nn.functional.pad(tensors[layer.a.name], (0, 0, 0, extra))
        filled[layer.b.name] = torch.nn.functional.pad(tensors[layer.b.name], (0, extra))
    for fusion in _fusions(manager):
        for name in fusion.keys() - sent if fusion.keys() & sent else ():
            shapes = {"A": (rank, fusion[name].inputs), "B": (fusion[name].outputs, rank)}
            for factor, shape in shapes.items():
                zeros = torch.zeros(shape, dtype=manager.dtype)
                filled[f"{_lora.PREFIX}{name}.lora_{factor}.weight"] = zeros
    return filled


def install(
    tensors: dict[str, Any], layers: list[_lora.Layer], manager: Any, name: str, identity: str
) -> None:
    """The adapter keeps its `identity`, so that requests which wait for it get the new one."""
    rank = max(layer.rank for layer in layers)
    targets = sorted({layer.name.rpartition(".")[2] for layer in layers})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    old = next((each for each in manager.lora_refs.values() if each.lora_name == name), None)
    new = LoRARef(identity, name, TENSOR_LORA_PATH, bool(old and old.pinned))
    filled = _filled(tensors, layers, manager)
    outcome = manager.unload_lora_adapter(old) if old else None
    if outcome is None or outcome.success:
        outcome = manager.load_lora_adapter_from_tensors(new, filled, config)
    if not outcome.success:
        raise MismatchError(f"SGLang cannot load the adapter: {outcome.error_message}")
