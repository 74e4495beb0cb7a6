"""Finds users' rules that match nothing on any rank, as far as one rank can know that."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from weightsync._errors import InvalidError
from weightsync.layouts._parts import sample
from weightsync.sources._megatron.rules import expression_of

_EXPERT = re.compile(r"(?<=\bexperts\.experts\.)\d+")
_LAYER = re.compile(r"decoder\.layers\.\d+\.")


def _is_known_here(pattern: str, keys: set[str], options: Any) -> bool:
    """Another pipeline stage may have any module at all, except for this rank's layers."""
    if options.pipeline_model_parallel_size == 1:
        return True
    layer = _LAYER.match(pattern)
    return layer is not None and any(key.startswith(layer[0]) for key in keys)


def check_rules_are_used(patterns: Iterable[str], keys: set[str], options: Any) -> None:
    """`keys` are those of all this rank's chunks, and `options` is Megatron's TransformerConfig."""
    # Other ranks' experts differ from this one's only in their numbers.
    first = {_EXPERT.sub("0", key) for key in keys if _EXPERT.search(key)}
    experts = range(options.num_moe_experts or 0)
    keys = keys | {_EXPERT.sub(str(number), key) for key in first for number in experts}
    unused = [
        pattern
        for pattern in patterns
        if _is_known_here(pattern, keys, options)
        and not any(map(expression_of(pattern).fullmatch, keys))
    ]
    if unused:
        raise InvalidError(
            f"no key of the model matches {sample(unused)} in rules=; correct or remove each, "
            f"given that a pattern must match a whole key, such as {min(keys, default='')!r}"
        )
