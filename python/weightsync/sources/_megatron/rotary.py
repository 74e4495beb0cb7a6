"""Rotary positions, in the config and in the model.

The model's side is read from its rotary module. Its `rotary_base` may be that of its options while
the module was built with another, and it keeps no record of Llama 3's factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from weightsync.sources._megatron.config import Config, Setting
from weightsync.sources._megatron.families import FAMILIES

Rope = dict[str, Any]


def rope_parameters(config: Config) -> Rope:
    """In the form of transformers 5, whichever version wrote the config."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= {key: value for key, value in given.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    longest = config.get("max_position_embeddings")
    original = rope.setdefault("original_max_position_embeddings", longest)
    rope.setdefault("factor", longest / original if longest else 1)
    is_plain = kind == "mrope" or (kind in ("linear", "llama3", "yarn") and rope["factor"] == 1)
    return rope | {"rope_type": "default" if is_plain else kind}


def yarn_gain(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def latent_attentions(model: Any) -> list[Any]:
    """Each has a rotary module of its own, where other models have one in all."""
    return [each for each in model.modules() if hasattr(each, "linear_kv_up_proj")]


def _yarn(rope: Rope, module: Any, is_latent: bool) -> Iterator[Setting]:
    prefix, factor = "" if is_latent else "yarn_", rope["factor"]
    yield Setting("rope factor", factor, f"{prefix}rotary_scaling_factor", module.scaling_factor)
    for key, usual in ("original_max_position_embeddings", 0), ("beta_fast", 32), ("beta_slow", 1):
        yield Setting(key, rope.get(key) or usual, prefix + key, getattr(module, key))
    rounding = "correction_range_round_to_int"
    truncates = rope.get("truncate", True)
    yield Setting("truncate", truncates, prefix + rounding, getattr(module, rounding))

    def gain(factor: float, mscale: float, all_dim: float) -> float:
        return yarn_gain(factor, mscale) / yarn_gain(factor, all_dim)

    pair: Any = rope.get("mscale"), rope.get("mscale_all_dim")
    pair = pair if all(pair) else (1, 0)
    if (stated := rope.get("attention_factor")) and factor > 1:
        pair = (stated - 1) / (yarn_gain(factor) - 1), 0
    own = module.mscale, module.mscale_all_dim
    yield Setting(
        "attention_factor",
        gain(factor, *pair),
        f"factor by {prefix}mscale",
        gain(module.scaling_factor, *((1, 0) if None in own else own)),
        f"{prefix}mscale={pair[0]}, {prefix}mscale_all_dim={pair[1]}",
    )


def _stated_slowing(rope: Rope, frequency: float) -> float:
    """What linear scaling, or Llama 3's, divides a frequency by."""
    factor: float = 1.0 if rope["rope_type"] == "default" else rope["factor"]
    if rope["rope_type"] != "llama3":
        return factor
    low, high = rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)
    turns = rope["original_max_position_embeddings"] * frequency / math.tau
    kept: float = float(turns > high) if not low < turns < high else (turns - low) / (high - low)
    return 1 / (kept + (1 - kept) / factor)


def _scaling_remedy(rope: Rope, is_latent: bool) -> str:
    kind, factor = rope["rope_type"], rope["factor"]
    if is_latent:
        remedies = {"default": "rope_type='rope'", "yarn": "rope_type='yarn' and its factor"}
    else:
        remedies = {
            "default": "no rope_scaling, seq_len_interpolation_factor or yarn",
            "linear": f"seq_len_interpolation_factor={factor} and no other scaling",
            "llama3": f"rope_scaling=True, rope_scaling_factor={factor} and no other scaling",
            "yarn": "position_embedding_type='yarn' and its factor",
        }
    return remedies.get(kind, f"a rotary module of your own, since Megatron has no {kind} scaling")


def _scaling(rope: Rope, module: Any, base: float, is_latent: bool) -> Iterator[Setting]:
    kind, remedy = rope["rope_type"], _scaling_remedy(rope, is_latent)
    is_yarn = getattr(module, "scaling_factor", 1) != 1
    if is_yarn and kind == "yarn":
        yield from _yarn(rope, module, is_latent)
    elif is_yarn or kind not in ("default", "linear", "llama3"):
        yield Setting("rope_type", kind, "rotary scaling", "yarn" if is_yarn else "another", remedy)
    else:
        frequencies = module.inv_freq.tolist()
        interpolation = module.seq_len_interpolation_factor or 1
        key = f"divisor of a rotary frequency, by its rope_type {kind},"
        option = "divisor by rope_scaling and seq_len_interpolation_factor"
        plain = (base ** (-index / len(frequencies)) for index in range(len(frequencies)))
        found = [
            Setting(key, float(_stated_slowing(rope, each)), option, interpolation * each / used)
            for each, used in zip(plain, frequencies, strict=True)
        ]
        worst = max(found, key=lambda each: abs(math.log(each.stated / each.used)))
        yield worst._replace(used=round(worst.used, 5), remedy=remedy)


def _module_settings(rope: Rope, module: Any, options: Any) -> Iterator[Setting]:
    is_latent, frequencies = options.multi_latent_attention, module.inv_freq.tolist()
    width = options.qk_pos_emb_head_dim if is_latent else options.kv_channels
    # With latent attention, the width is already that of the rotated part alone.
    part = 1.0 if is_latent else rope["partial_rotary_factor"] or 1.0
    if math.ceil(int(width * part) / 2) != len(frequencies):
        yield Setting("partial_rotary_factor", part, "rotary_percent", 2 * len(frequencies) / width)
    if len(frequencies) < 2:
        return
    # No scaling changes the ratio of the two highest frequencies.
    base = (frequencies[0] / frequencies[1]) ** len(frequencies)
    if stated := rope["rope_theta"]:
        theta = Setting("rope_theta", float(stated), "rotary_base", float(f"{base:.5g}"))
        yield theta
        base = base if theta.differs() else stated
    yield from _scaling(rope, module, base, is_latent)


def rotary_settings(config: Config, model: Any) -> Iterator[Setting]:
    options, rope = model.config, rope_parameters(config)
    # Other families may have no rotary positions, or parameters for each kind of layer.
    if rope["rope_theta"] is None and config.family not in FAMILIES:
        return
    skipped = [layer for layer, skips in enumerate(options.no_rope_freq or ()) if skips]
    stated = [layer for layer, uses in enumerate(config.get("no_rope_layers", ())) if not uses]
    pattern = [int(layer in stated) for layer in range(options.num_layers)] if stated else None
    key = "list of layers without rotary positions"
    yield Setting(key, stated, "list by no_rope_freq", skipped, f"no_rope_freq={pattern}")
    for owner in latent_attentions(model)[:1] if options.multi_latent_attention else [model]:
        if hasattr(module := getattr(owner, "rotary_pos_emb", None), "inv_freq"):
            yield from _module_settings(rope, module, options)
        elif (kind := getattr(owner, "position_embedding_type", "")) in (
            "learned_absolute",
            "none",
        ):
            yield Setting("kind of positions", "rope", "position_embedding_type", kind)
