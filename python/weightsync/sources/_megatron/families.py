"""The rules of the Llama, Qwen and DeepSeek-V3 families.

A norm has two keys: Transformer Engine fuses some into the next matrix, and Megatron's local layers
take over most of those keys, but not all.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from weightsync.sources._megatron.rules import Rule

FAMILIES = ("deepseek_v3", "llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Table = dict[str, Rule]

_OUTSIDE_LAYERS: Table = {
    "embedding.word_embeddings.weight": EMBEDDING,
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": HEAD,
}
_LAYER: Table = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}
_LATENT_ATTENTION: Table = {
    "linear_q_proj.weight": "q_proj.weight",
    "linear_q_down_proj.weight": "q_a_proj.weight",
    "q_layernorm.weight": "q_a_layernorm.weight",
    "linear_q_up_proj.layer_norm_weight": "q_a_layernorm.weight",
    "linear_q_up_proj.weight": "q_b_proj.weight",
    "linear_kv_down_proj.weight": "kv_a_proj_with_mqa.weight",
    "kv_layernorm.weight": "kv_a_layernorm.weight",
    "linear_kv_up_proj.layer_norm_weight": "kv_a_layernorm.weight",
    "linear_kv_up_proj.weight": "kv_b_proj.weight",
}
_PREDICTION_LAYER: Table = {
    "enorm.weight": "enorm.weight",
    "hnorm.weight": "hnorm.weight",
    "eh_proj.weight": "eh_proj.weight",
    "final_layernorm.weight": "shared_head.norm.weight",
}


def _under(key_prefix: str, name_prefix: str, table: Mapping[str, Rule]) -> Table:
    def moved(rule: Rule) -> Rule:
        if isinstance(rule, str):
            return name_prefix + rule
        return rule and [name_prefix + name for name in rule]

    return {key_prefix + key: moved(rule) for key, rule in table.items()}


def _attention(options: Any) -> Table:
    if options.multi_latent_attention:
        return _LATENT_ATTENTION
    table: Table = {"q_layernorm.weight": "q_norm.weight", "k_layernorm.weight": "k_norm.weight"}
    # Each KV head comes right after the query heads that use it.
    groups = options.num_query_groups
    heads = ["q_proj"] * (options.num_attention_heads // groups) + ["k_proj", "v_proj"]
    for kind in ("weight", "bias"):
        table[f"linear_qkv.{kind}"] = [f"{head}.{kind}" for head in heads] * groups
    return table


def _mlp() -> Table:
    table: Table = {}
    for kind in ("weight", "bias"):
        table[f"linear_fc1.{kind}"] = [f"gate_proj.{kind}", f"up_proj.{kind}"]
        table[f"linear_fc2.{kind}"] = f"down_proj.{kind}"
    return table


def _layer(family: str, options: Any) -> Table:
    shared = "shared_expert" if family == "qwen2_moe" else "shared_experts"
    table = _LAYER | _under("self_attention.", "self_attn.", _attention(options))
    if options.gated_linear_unit:
        table |= _under("mlp.experts.experts.*.", "mlp.experts.*.", _mlp())
        table |= _under("mlp.shared_experts.", f"mlp.{shared}.", _mlp())
        table |= _under("mlp.", "mlp.", _mlp())
    return table


def family_rules(family: str, options: Any) -> Table:
    """`options` is Megatron's TransformerConfig."""
    layer = _layer(family, options)
    table = _under("decoder.layers.*.", "model.layers.*.", layer) | _OUTSIDE_LAYERS
    if family == "deepseek_v3":
        # Its checkpoint numbers the layers that predict further tokens after all the others.
        prediction = _PREDICTION_LAYER | _under("transformer_layer.", "", layer)
        for index in range(options.mtp_num_layers or 0):
            prefix = f"model.layers.{options.num_layers + index}."
            table |= _under(f"mtp.layers.{index}.", prefix, prediction)
    return table
