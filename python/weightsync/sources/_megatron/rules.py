"""Rules, which give the checkpoint's names for a key of Megatron's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from weightsync._errors import InvalidError

Rule = str | Sequence[str] | None
"""A name; or one for each of some equal blocks of rows; or None, to leave the tensor out."""


def _checked_names(pattern: object, rule: object) -> list[str]:
    if not isinstance(pattern, str):
        raise InvalidError(f"a rule's pattern must be a str, not {pattern!r}")
    if rule is None:
        return []
    names: list[Any] = list(rule) if isinstance(rule, list | tuple) else [rule]
    if not names or not all(name and isinstance(name, str) for name in names):
        raise InvalidError(
            f"the rule for {pattern!r} must be a name, a list of names or None, not {rule!r}"
        )
    for name in names:
        if name.count("*") != pattern.count("*"):
            raise InvalidError(f"{name!r} needs one * for each of those in its pattern {pattern!r}")
    return names


def _filled(name: str, texts: Sequence[str]) -> str:
    return "".join(part + text for part, text in zip(name.split("*"), [*texts, ""], strict=True))


def expression_of(pattern: str) -> re.Pattern[str]:
    return re.compile("(.+?)".join(map(re.escape, pattern.split("*"))))


class Rules:
    """A * in a pattern matches any text, and a name's own stand for the same texts, in order."""

    def __init__(self, *tables: Mapping[str, Rule]) -> None:
        """The first pattern that matches is the one that counts."""
        self._rules: list[tuple[re.Pattern[str], list[str]]] = []
        for table in tables:
            if not isinstance(table, Mapping):
                raise InvalidError(f"rules must be a mapping, not a {type(table).__name__}")
            for pattern, rule in table.items():
                names = _checked_names(pattern, rule)
                self._rules.append((expression_of(pattern), names))

    def names(self, key: str) -> list[str] | None:
        """One for each block of rows. It is empty if the key is left out, and None if unknown."""
        for expression, names in self._rules:
            if match := expression.fullmatch(key):
                return [_filled(name, match.groups()) for name in names]
        return None
