"""The checkpoint's config, and the settings that it shares with Megatron's model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightsync._errors import InvalidError

_INTERLEAVED = ("cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "glm", "glm4", "helium")
_ZERO_CENTRED = ("gemma", "gemma2", "gemma3_text", "nemotron", "qwen3_next")

# What a family's code does, though its config need not say so.
_IMPLIED: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "mixtral": {"scoring_func": "softmax", "norm_topk_prob": True},
    "qwen2_moe": {"scoring_func": "softmax"},
    "qwen3_moe": {"scoring_func": "softmax"},
    **{family: {"rotary_interleaved": True} for family in _INTERLEAVED},
    **{family: {"layernorm_zero_centered_gamma": True} for family in _ZERO_CENTRED},
}


class Setting(NamedTuple):
    """The config's `key` is `stated`, and the model's `option` is `used`, in the same terms."""

    key: str
    stated: Any
    option: str
    used: Any
    remedy: str = ""
    """What to build the model with, unless that is `option=stated`."""

    def differs(self) -> bool:
        if isinstance(self.stated, float) and isinstance(self.used, int | float):
            return not math.isclose(self.stated, self.used, rel_tol=1e-4)
        return bool(self.stated != self.used)


class Config:
    """Reads transformers' object, or the dict of a config.json."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.family: str = self._own("model_type")
        self.vocabulary: int = self._own("vocab_size")
        self.ties_head = bool(self._own("tie_word_embeddings"))
        if not (isinstance(self.family, str) and isinstance(self.vocabulary, int)):
            raise InvalidError(
                "config must be the checkpoint's config of transformers or its dict, with a "
                f"model_type and a vocab_size; this {type(config).__name__} lacks them"
            )

    def _own(self, key: str) -> Any:
        config = self._config
        return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._own(key)
        return _IMPLIED.get(self.family, {}).get(key, default) if value is None else value

    def first_stated(self, *keys: str) -> str | None:
        """Families have different keys for one setting."""
        return next((key for key in keys if self.get(key) is not None), None)

    def compared(self, options: Any, table: Mapping[str, tuple[str, ...]]) -> Iterator[Setting]:
        """`table` has the config's keys for each option. One that it doesn't state is left out."""
        for option, keys in table.items():
            if key := self.first_stated(*keys):
                yield Setting(key, self.get(key), option, getattr(options, option))


def is_tied(model: Any) -> bool:
    return bool(getattr(model, "share_embeddings_and_output_weights", False))
