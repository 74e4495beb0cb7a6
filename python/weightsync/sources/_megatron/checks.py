"""Whether Megatron's model computes with its weights what the checkpoint's config describes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from weightsync._errors import MismatchError, UnsupportedError
from weightsync.sources._megatron.attention import attention_settings
from weightsync.sources._megatron.config import Config, Setting, is_tied
from weightsync.sources._megatron.families import FAMILIES
from weightsync.sources._megatron.mlp import mlp_settings
from weightsync.sources._megatron.rotary import rotary_settings

# Megatron's description of a tensor shows none of these, and most leave its shape as it was.
_GATE_AND_UP = "stores the rows of gate and up in alternating blocks"
_REFUSED_OPTIONS = {
    "moe_mlp_glu_interleave_size": _GATE_AND_UP,
    "moe_shared_expert_glu_interleave_size": _GATE_AND_UP,
    "use_grouped_gemm_for_dense_mlp": _GATE_AND_UP,
    "attention_output_gate": "stores gates between the heads of attention",
}
# A few families' checkpoints are stored in just this way.
_OPTIONS_OF_SOME_FAMILIES = {
    "layernorm_zero_centered_gamma": "stores each norm's weight less one",
    "rotary_interleaved": "stores the rows of queries and keys in another order",
}

# Megatron's name for each setting, and then the checkpoint's.
_COMMON = {
    "num_layers": ("num_hidden_layers",),
    "hidden_size": ("hidden_size",),
    "layernorm_epsilon": ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"),
}
# Additions to the usual layer, with the value that turns each off. A config that has one names it.
_ADDITIONS = {
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "apply_residual_connection_post_layernorm": False,
    "attn_logit_softcapping": None,
    "glu_linear_offset": 0.0,
    "layernorm_zero_centered_gamma": False,
    "moe_apply_probs_on_input": False,
    "moe_router_force_biased": None,
    "moe_router_force_load_balancing": False,
    "moe_shortcut_connection": False,
    "qk_l2_norm": False,
    "rotary_interleaved": False,
    "softmax_type": "vanilla",
}
_KEYS_OF_ADDITIONS = {"activation_func_clamp_value": "swiglu_limit"}


def _check_storage(config: Config, options: Any) -> None:
    for option, effect in (_REFUSED_OPTIONS | _OPTIONS_OF_SOME_FAMILIES).items():
        may_be_stated = option in _OPTIONS_OF_SOME_FAMILIES and config.family not in FAMILIES
        if getattr(options, option, None) and not (may_be_stated and config.get(option)):
            stating = f"set {option} in the config if the checkpoint is stored so, "
            raise UnsupportedError(
                f"with {option}, Megatron {effect}, unlike a checkpoint of {config.family}; turn "
                f"it off, {stating if may_be_stated else ''}or publish an iterator of converted "
                "tensors"
            )


def _additions(config: Config, options: Any) -> Iterator[Setting]:
    for option, off in _ADDITIONS.items():
        if hasattr(options, option):
            key = config.first_stated(_KEYS_OF_ADDITIONS.get(option, option)) or option
            yield Setting(key, config.get(key) or off, option, getattr(options, option) or off)
    if getattr(options, "use_mup", False) or config.first_stated("embedding_multiplier"):
        for key, stated, option in (
            ("embedding_multiplier", config.get("embedding_multiplier", 1.0), "mup_embedding_mult"),
            ("1 / logits_scaling", 1 / config.get("logits_scaling", 1.0), "mup_output_mult"),
        ):
            used = getattr(options, option) if getattr(options, "use_mup", False) else 1.0
            yield Setting(key, stated, option, used, f"use_mup and {option}={stated}")


def _settings(config: Config, model: Any) -> Iterator[Setting]:
    options = model.config
    yield from config.compared(options, _COMMON)
    if config.first_stated("rms_norm_eps"):
        yield Setting(
            "norm, by its rms_norm_eps,", "RMSNorm", "normalization", options.normalization
        )
    yield from attention_settings(config, model)
    yield from rotary_settings(config, model)
    yield from mlp_settings(config, options)
    yield from _additions(config, options)


def check_model(config: Config, model: Any) -> None:
    """Raises if the model's weights would mean something else under the checkpoint's names."""
    _check_storage(config, model.config)
    if model.config.multi_latent_attention and config.get("rope_interleave") is False:
        raise MismatchError(
            "Megatron's latent attention rotates neighbouring rows, but the config's "
            "rope_interleave is false; set it, for the engine too"
        )
    if config.ties_head and not is_tied(model):
        raise MismatchError(
            "the config has tie_word_embeddings, but the model has a head of its own; build it "
            "with share_embeddings_and_output_weights, or untie them in the engine's config too"
        )
    if found := [each for each in _settings(config, model) if each.differs()]:
        differences = "; ".join(
            f"the config's {key} is {stated}, but the model's {option} is {used}"
            for key, stated, option, used, _ in found
        )
        remedies = ", ".join(each.remedy or f"{each.option}={each.stated!r}" for each in found)
        raise MismatchError(
            f"{differences}; build the model with {remedies}, or give both the source and the "
            "engine the config that describes this model"
        )
