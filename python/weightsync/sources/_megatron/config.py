"""The checkpoint's config, and whether Megatron's model is the one that it describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from weightsync._errors import InvalidError, MismatchError, UnsupportedError
from weightsync.sources._megatron.families import FAMILIES

# Megatron's name for each size, and then the checkpoint's.
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
}
_GROUPED_SIZES = {"num_query_groups": "num_key_value_heads", "kv_channels": "head_dim"}
_LATENT_SIZES = {
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}

# Megatron's description of a tensor shows none of these, and most leave its shape as it was.
_GATE_AND_UP = "stores the rows of gate and up in alternating blocks"
_REFUSED_OPTIONS = {
    "moe_mlp_glu_interleave_size": _GATE_AND_UP,
    "moe_shared_expert_glu_interleave_size": _GATE_AND_UP,
    "use_grouped_gemm_for_dense_mlp": _GATE_AND_UP,
    "attention_output_gate": "stores gates between the heads of attention",
}
# Other families' checkpoints may be stored in just this way.
_OPTIONS_REFUSED_IN_FAMILIES = {
    "layernorm_zero_centered_gamma": "stores each norm's weight less one",
    "rotary_interleaved": "stores the rows of queries and keys in another order",
}


class Config:
    """Reads transformers' object, or the dict of a config.json."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.family: str = self._get("model_type")
        self.vocabulary: int = self._get("vocab_size")
        self.ties_head = bool(self._get("tie_word_embeddings"))
        if not (isinstance(self.family, str) and isinstance(self.vocabulary, int)):
            raise InvalidError(
                "config must be the checkpoint's config of transformers or its dict, with a "
                f"model_type and a vocab_size; this {type(config).__name__} lacks them"
            )

    def _get(self, key: str) -> Any:
        config = self._config
        return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)

    def check(self, model: Any) -> None:
        """Raises if the model's weights would mean something else under the checkpoint's names."""
        self._check_options(model.config)
        self._check_sizes(model.config)
        if self.ties_head and not is_tied(model):
            raise MismatchError(
                "the config has tie_word_embeddings, but the model has a head of its own; build it "
                "with share_embeddings_and_output_weights, or untie them in the engine's config too"
            )

    def _check_options(self, options: Any) -> None:
        refused = _REFUSED_OPTIONS | (
            _OPTIONS_REFUSED_IN_FAMILIES if self.family in FAMILIES else {}
        )
        for option, effect in refused.items():
            if getattr(options, option, None):
                raise UnsupportedError(
                    f"with {option}, Megatron {effect}, unlike a checkpoint of {self.family}; "
                    "turn it off, or publish an iterator of converted tensors"
                )
        if options.multi_latent_attention and self._get("rope_interleave") is False:
            raise MismatchError(
                "Megatron's latent attention rotates neighbouring rows, but the config's "
                "rope_interleave is false; set it, for the engine too"
            )

    def _check_sizes(self, options: Any) -> None:
        sizes = _SIZES | (_LATENT_SIZES if options.multi_latent_attention else _GROUPED_SIZES)
        for option, key in sizes.items():
            if self._get(key) not in (None, getattr(options, option)):
                raise MismatchError(
                    f"the config's {key} is {self._get(key)}, but the model's {option} is "
                    f"{getattr(options, option)}; pass the config of this model's checkpoint"
                )


def is_tied(model: Any) -> bool:
    return bool(getattr(model, "share_embeddings_and_output_weights", False))
