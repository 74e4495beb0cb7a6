"""The fused, tensor-parallel layouts that engines give the Llama and Qwen families."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from weightsync._errors import InvalidError, UnsupportedError
from weightsync.layouts._layout import Layout, Patterns
from weightsync.layouts._parts import Part, fuse, source, stack

ExpertForm = Literal["packed", "separate"]
Parts = dict[str, Part]

_FAMILIES = ("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _Config:
    """Reads transformers' object, or the dict of a config.json."""

    def __init__(self, config: Any) -> None:
        if isinstance(config, str | os.PathLike):
            raise InvalidError(
                f"config must be a config of transformers or its dict, not the path {config!r}"
            )
        self._config = config
        self.family = self.get("model_type", None)
        if self.family not in _FAMILIES:
            raise UnsupportedError(
                f"there is no recipe for the model_type {self.family!r}, only for "
                f"{', '.join(_FAMILIES)}; write its Layout with source, fuse and stack"
            )

    def get(self, key: str, default: Any) -> Any:
        config = self._config
        value = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise InvalidError(f"the config's {key} must be a positive integer, not {value!r}")
        return value

    def experts_in(self, layer: int) -> int:
        if not self.family.endswith("_moe") or layer in self.get("mlp_only_layers", ()):
            return 0
        if (layer + 1) % self.size("decoder_sparse_step", 1) or self.get("num_experts", None) == 0:
            return 0
        # transformers 5 saves it under the second name.
        return self.size("num_experts", self.get("num_local_experts", None))


@dataclass(frozen=True)
class _Recipe:
    config: _Config
    place: tuple[int, int]
    """The rank and the number of ranks, for tensor parallelism."""
    expert_place: tuple[int, int] | None
    form: ExpertForm | None

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def whole(self, name: str, *shape: int) -> Parts:
        return {name: source(name, shape)}

    def by_rows(
        self, prefix: str, fused: str, members: Mapping[str, tuple[int, int | None]], bias: bool
    ) -> Parts:
        """Each member has a number of rows, and of heads if they must stay whole."""
        kinds = {"weight": (self.hidden,), "bias": ()} if bias else {"weight": (self.hidden,)}
        return {
            f"{prefix}{fused}.{kind}": fuse(
                source(f"{prefix}{member}.{kind}", (rows, *rest)).split(0, *self.place, heads=heads)
                for member, (rows, heads) in members.items()
            )
            for kind, rest in kinds.items()
        }

    def by_columns(self, layer: str, columns: int, bias: bool) -> Parts:
        name = f"{layer}.weight"
        parts = {name: source(name, (self.hidden, columns)).split(1, *self.place)}
        return parts | self.whole(f"{layer}.bias", self.hidden) if bias else parts

    def attention(self, prefix: str) -> Parts:
        config, family = self.config, self.config.family
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        width = config.size("head_dim", 128 if family == "qwen3" else self.hidden // heads)
        if heads % self.place[1]:
            raise InvalidError(
                f"the {heads} attention heads cannot be shared equally by {self.place[1]} ranks"
            )
        is_qwen2 = family.startswith("qwen2")
        output_bias = not is_qwen2 and config.get("attention_bias", False)
        input_bias = config.get("qkv_bias", True) if is_qwen2 else output_bias
        key = kv_heads * width, kv_heads
        members = {"q_proj": (heads * width, None), "k_proj": key, "v_proj": key}
        parts = self.by_rows(prefix, "qkv_proj", members, input_bias)
        parts |= self.by_columns(f"{prefix}o_proj", heads * width, output_bias)
        if family.startswith("qwen3"):
            parts |= self.whole(f"{prefix}q_norm.weight", width)
            parts |= self.whole(f"{prefix}k_norm.weight", width)
        return parts

    def dense(self, prefix: str, width: int) -> Parts:
        bias = self.config.family == "llama" and self.config.get("mlp_bias", False)
        members = dict.fromkeys(("gate_proj", "up_proj"), (width, None))
        parts = self.by_rows(prefix, "gate_up_proj", members, bias)
        return parts | self.by_columns(f"{prefix}down_proj", width, bias)

    def experts(self, prefix: str, count: int) -> Parts:
        hidden, width = self.hidden, self.config.size("moe_intermediate_size")
        if self.form == "packed":
            both = source(f"{prefix}gate_up_proj", (count, 2 * width, hidden))
            gate, up = both.narrow(1, 0, width), both.narrow(1, width, width)
            down = source(f"{prefix}down_proj", (count, hidden, width))
        elif self.form == "separate":
            shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
            gate, up, down = (
                stack(source(f"{prefix}{e}.{kind}_proj.weight", shape) for e in range(count))
                for kind, shape in shapes.items()
            )
        else:
            raise InvalidError(
                "say how the trainer holds its experts: trainer_experts='packed' for a model of "
                "transformers 5, or 'separate' for a checkpoint or a model of transformers 4"
            )
        if self.expert_place is None:
            w13 = fuse([gate.split(1, *self.place), up.split(1, *self.place)], 1)
            w2 = down.split(2, *self.place)
        else:
            w13, w2 = (part.split(0, *self.expert_place) for part in (fuse([gate, up], 1), down))
        return {f"{prefix}w13_weight": w13, f"{prefix}w2_weight": w2}

    def mlp(self, prefix: str, layer: int) -> Parts:
        count = self.config.experts_in(layer)
        if not count:
            return self.dense(prefix, self.config.size("intermediate_size"))
        parts = self.whole(f"{prefix}gate.weight", count, self.hidden)
        parts |= self.experts(f"{prefix}experts.", count)
        if self.config.family == "qwen2_moe":
            width = self.config.size("shared_expert_intermediate_size")
            parts |= self.dense(f"{prefix}shared_expert.", width)
            parts |= self.whole(f"{prefix}shared_expert_gate.weight", 1, self.hidden)
        return parts

    def vocabulary(self, name: str, multiple: int) -> Parts:
        part = source(name, (self.config.size("vocab_size"), self.hidden)).pad(0, multiple)
        return {name: part.split(0, *self.place)}

    def model(self, vocab_multiple: int) -> Layout:
        parts = self.vocabulary(_EMBEDDING, vocab_multiple)
        for layer in range(self.config.size("num_hidden_layers")):
            prefix = f"model.layers.{layer}."
            parts |= self.attention(f"{prefix}self_attn.")
            parts |= self.mlp(f"{prefix}mlp.", layer)
            parts |= self.whole(f"{prefix}input_layernorm.weight", self.hidden)
            parts |= self.whole(f"{prefix}post_attention_layernorm.weight", self.hidden)
        parts |= self.whole("model.norm.weight", self.hidden)
        if self.config.get("tie_word_embeddings", False):
            return Layout(parts, tied={_HEAD: _EMBEDDING})
        return Layout(parts | self.vocabulary(_HEAD, vocab_multiple))


def from_config(
    config: Any,
    rank: int = 0,
    world_size: int = 1,
    *,
    trainer_experts: ExpertForm | None = None,
    expert_parallel: bool | tuple[int, int] = False,
    vocab_multiple: int = 64,
    fp8: Patterns | None = None,
) -> Layout:
    """The layout of one tensor-parallel rank, from a config of transformers or its dict.

    A mixture of experts needs `trainer_experts`. Each rank has a slice of every expert, or with
    `expert_parallel` some whole experts: by its own rank if that is True, or else by the
    (rank, world_size) given. `fp8` is the producer's setting of that name.
    """
    place = rank, world_size
    if isinstance(expert_parallel, bool):
        expert_place = place if expert_parallel else None
    elif isinstance(expert_parallel, tuple) and len(expert_parallel) == 2:
        expert_place = expert_parallel
    else:
        raise InvalidError(
            f"expert_parallel must be a bool or (rank, world_size), not {expert_parallel!r}"
        )
    layout = _Recipe(_Config(config), place, expert_place, trainer_experts).model(vocab_multiple)
    return layout.with_fp8(fp8) if fp8 else layout
