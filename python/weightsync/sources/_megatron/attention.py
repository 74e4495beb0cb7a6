"""The sizes, the scale and the sliding window of attention, in the config and in the model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from weightsync.sources._megatron.config import Config, Setting
from weightsync.sources._megatron.rotary import latent_attentions, rope_parameters, yarn_gain

_HEADS = {"num_attention_heads": ("num_attention_heads",)}
_GROUPED = {"num_query_groups": ("num_key_value_heads",), "kv_channels": ("head_dim",)}
_LATENT = {
    "qk_head_dim": ("qk_nope_head_dim",),
    "qk_pos_emb_head_dim": ("qk_rope_head_dim",),
    "v_head_dim": ("v_head_dim",),
    "q_lora_rank": ("q_lora_rank",),
    "kv_lora_rank": ("kv_lora_rank",),
}


def _scale(config: Config, options: Any) -> Setting:
    usual = options.kv_channels**-0.5
    key = config.first_stated("attention_multiplier", "softmax_scale")
    stated = config.get(key) if key else usual
    if scalar := config.get("query_pre_attn_scalar"):
        key, stated = "query_pre_attn_scalar ** -0.5", scalar**-0.5
    used = usual if options.softmax_scale is None else options.softmax_scale
    return Setting(key or "head_dim ** -0.5", stated, "softmax_scale", used)


def _latent_scale(config: Config, options: Any, attention: Any) -> Setting:
    rope = rope_parameters(config)
    factor = rope["factor"] if rope["rope_type"] == "yarn" else 1
    all_dim = rope.get("mscale_all_dim") or 0
    width = options.qk_head_dim + options.qk_pos_emb_head_dim
    return Setting(
        "attention scale, by its mscale_all_dim,",
        yarn_gain(factor, all_dim) ** 2 * width**-0.5,
        "softmax_scale",
        attention.softmax_scale,
        f"rotary_scaling_factor={factor}, mscale_all_dim={all_dim} and no softmax_scale",
    )


def _stated_window(config: Config) -> int | None:
    """Some families' configs keep a size that their code does not use."""
    is_unused = config.family.startswith("qwen") or config.family in ("llama", "deepseek_v3")
    is_on = config.get("use_sliding_window", not is_unused)
    return (config.get("sliding_window") or None) if is_on else None


def _stated_sliding_layers(config: Config, layers: range) -> list[int] | None:
    """None if only the family's code knows them."""
    if kinds := config.get("layer_types"):
        return [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    if config.family in ("qwen2", "qwen3"):
        return list(layers[config.get("max_window_layers", 0) :])
    return list(layers) if config.family in ("mistral", "mixtral", "qwen3_moe") else None


def _used_sliding_layers(options: Any, layers: range) -> list[int]:
    pattern = options.window_attn_skip_freq
    if isinstance(pattern, int):
        return [layer for layer in layers if (layer + 1) % pattern]
    return [layer for layer in layers if pattern is None or pattern[layer]]


def _window(config: Config, options: Any) -> Iterator[Setting]:
    def effective(tokens: int | None, sliding: list[int] | None) -> int | None:
        longest = config.get("max_position_embeddings", float("inf"))
        return tokens if tokens and tokens < longest and sliding != [] else None

    layers = range(options.num_layers)
    stated_layers = _stated_sliding_layers(config, layers)
    used_layers = _used_sliding_layers(options, layers)
    stated = effective(_stated_window(config), stated_layers)
    # Megatron's pair counts the tokens before and after the current one, and the config's size
    # includes it. A bare number belongs to a custom layer, and is taken as the config's is.
    size = options.window_size
    used = effective(size[0] + 1 if isinstance(size, list | tuple) else size, used_layers)
    remedy = f"window_size={stated and (stated - 1, 0)}"
    yield Setting("sliding_window", stated, "window_size, with the current token,", used, remedy)
    if stated and used and stated_layers is not None and not isinstance(size, int):
        remedy = f"window_attn_skip_freq={[int(layer in stated_layers) for layer in layers]}"
        option = "list by window_attn_skip_freq"
        yield Setting("list of sliding layers", stated_layers, option, used_layers, remedy)


def attention_settings(config: Config, model: Any) -> Iterator[Setting]:
    options = model.config
    is_latent = options.multi_latent_attention
    yield from config.compared(options, _HEADS | (_LATENT if is_latent else _GROUPED))
    if is_latent:
        yield from (_latent_scale(config, options, each) for each in latent_attentions(model)[:1])
    else:
        yield _scale(config, options)
    yield from _window(config, options)
