"""What the adapters know of checkpoints and of engines' releases, whichever the engine."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from weightsync._errors import InvalidError, MismatchError

NO_VERSION = "none"
"""What an engine names between a write and the end of its update."""
DAMAGED = (
    "an update of the weights failed part-way, so the engine cannot serve until a full one succeeds"
)
HELD = (
    "the engine does not have the trainer's weights yet; retry after its next update, or name a "
    "version with /update_weight_version to serve those that it has"
)
RESTARTED = "the engine has restarted since it took the version"
TAKEN = "another trainer has connected to the engine; let one driver at a time update it"

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_scale$")


def release_refusal(engine: str, version: str, tested: Iterable[str]) -> str | None:
    """`tested` are whole versions, or their starts. An adapter relies on its engine's insides."""
    if any(re.match(rf"{re.escape(each)}(?!\d)", version) for each in tested):
        return None
    return (
        f"this weightsync works with {engine} {' and '.join(tested)}, not {version}; "
        f"install one of those, or a release of weightsync that names this {engine}"
    )


def check_same_release(of_engine: str, of_trainer: str) -> None:
    if of_engine != of_trainer:
        raise MismatchError(
            f"the engine has weightsync {of_engine}, and this is {of_trainer}; install the "
            "trainer's release beside it"
        )


def checked_patterns(what: str, patterns: str | Iterable[str]) -> list[str]:
    listed = patterns.split(",") if isinstance(patterns, str) else patterns
    found = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(each, str) for each in found):
        raise InvalidError(f"{what} must be names or shell patterns, not {patterns!r}")
    return found


def check_ignored(names: Sequence[str], rebuilt: Sequence[str], is_from_checkpoint: bool) -> None:
    """`names` are the weights that `ignore` leaves out. A reload would spoil those `rebuilt`."""
    if not is_from_checkpoint:
        raise MismatchError(
            f"ignore= leaves out {names[0]}, but the engine started with dummy weights or has "
            "discarded them; send it too, or let the engine load its checkpoint and keep it"
        )
    if rebuilt:
        raise MismatchError(
            f"ignore= leaves out {rebuilt[0]}, but the engine rebuilds its layer in every update; "
            "send it too"
        )


def tied_embedding(model: Any, configs: Iterable[Any], kind: type) -> Any:
    """The weight of the first module of that kind, if a configuration ties the head to it."""
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return None
    embeddings = (each for each in model.modules() if isinstance(each, kind))
    return getattr(next(embeddings, None), "weight", None)


def is_spare(name: str, text_config: Any) -> bool:
    """Layers that predict further tokens serve only a draft model, and scales only an FP8 cache."""
    predictors = getattr(text_config, "num_nextn_predict_layers", None) or 0
    layer = _LAYER.search(name) if predictors else None
    if layer and 0 <= int(layer[1]) - text_config.num_hidden_layers < predictors:
        return True
    return "mtp" in name.split(".") or _CACHE_SCALE.search(name) is not None


def without_others_experts(unused: Iterable[int], names: Sequence[str]) -> list[int]:
    """For a worker that holds only some experts, and cannot ask those that hold the rest.

    Experts are alike, so another worker uses an expert's tensor if this one uses the same tensor of
    its own experts in that layer. `unused` and the result are indices into `names`.
    """
    listed, kinds = set(unused), [_EXPERT_NUMBER.sub("", name) for name in names]
    used_kinds = {kind for index, kind in enumerate(kinds) if index not in listed}
    return sorted(index for index in listed if kinds[index] not in used_kinds)
