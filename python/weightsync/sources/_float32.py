"""Finds the tensors that transformers keeps in float32."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from weightsync._tensors.source import HALVES


def dtypes_to_avoid(model: Any) -> Callable[[str], tuple[str, ...]]:
    """For a name in a model of transformers, the dtypes in which that would still load float32."""

    def expression(attribute: str) -> re.Pattern[str]:
        parts = (each.replace("*", ".*") for each in getattr(model, attribute, None) or ())
        return re.compile("|".join(parts) or "(?!)")

    always, in_float16 = map(expression, ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"))
    return lambda name: (
        HALVES if always.search(name) else ("float16",) if in_float16.search(name) else ()
    )
