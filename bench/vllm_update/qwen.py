"""Qwen3 as vLLM sees it: the configuration for a shape, and the parameters that it fuses."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from models import HEAD_SIZE, Shape, Weights


def write_config(folder: Path, shape: Shape, **extra: object) -> None:
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
    if shape.experts:
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": shape.experts,
            "num_experts_per_tok": min(8, shape.experts // 2),
            "moe_intermediate_size": shape.width,
            "norm_topk_prob": True,
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | extra))


def parts_of(parameter: str, weights: Weights, shape: Shape) -> list[torch.Tensor]:
    """The checkpoint's tensors that make up a parameter of a lone worker, in its order."""
    if ".experts." in parameter:
        mlp = parameter.partition(".experts.")[0]
        kinds = ["gate", "up"] if parameter.endswith("w13_weight") else ["down"]
        experts = range(shape.experts)
        names = [f"{mlp}.experts.{each}.{kind}_proj.weight" for each in experts for kind in kinds]
    elif "qkv_proj" in parameter:
        names = [parameter.replace("qkv", kind) for kind in "qkv"]
    elif "gate_up_proj" in parameter:
        names = [parameter.replace("gate_up", kind) for kind in ("gate", "up")]
    else:
        names = [parameter]
    return [weights[name] for name in names]
