"""Refuses a `dtype` that would round tensors which the checkpoint keeps in float32.

A producer's `keep_dtype` is fixed when it opens, before it sees a model, and may have no pattern
that matches nothing. So it can be neither filled in later nor given a default.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from weightsync._errors import SettingsError
from weightsync.layouts._layout import _matcher

_HALVES = ("bfloat16", "float16")


def dtypes_to_avoid(model: Any) -> Callable[[str], tuple[str, ...]]:
    """For a name in a model of transformers, the dtypes in which that would still load float32."""

    def expression(attribute: str) -> re.Pattern[str]:
        parts = (each.replace("*", ".*") for each in getattr(model, attribute, None) or ())
        return re.compile("|".join(parts) or "(?!)")

    always, in_float16 = map(expression, ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"))
    return lambda name: (
        _HALVES if always.search(name) else ("float16",) if in_float16.search(name) else ()
    )


def check_dtype(names_for: Callable[[str], list[str]], setting: Callable[[str], str]) -> None:
    """`names_for` gives the tensors that must not become a dtype. `setting` is a producer's."""
    dtype = setting("dtype")
    if dtype not in _HALVES:
        return
    is_spared = _matcher(f"{setting('keep_dtype')},{setting('fp8')}")
    if rounded := [name for name in names_for(dtype) if not is_spared(name)]:
        patterns = sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in rounded})
        raise SettingsError(
            f"dtype = {dtype} would round {rounded[0]}, which the checkpoint keeps in float32; "
            f'leave dtype unset, or add "{",".join(patterns)}" to keep_dtype'
        )
