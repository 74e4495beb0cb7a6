"""What a driver's producer is given, for whatever the trainer has given to the driver."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from weightsync._tensors.shards import ShardMapping
from weightsync._tensors.weights import is_module
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.progress import Progress
from weightsync.sources._adapter import AdapterSource
from weightsync.sources._choose import check_rounding, from_model, is_model
from weightsync.sources._merged import MergedSource
from weightsync.sources._model import ModelSource

# How an engine's recorder names a tensor that it has no place for.
_UNWANTED = re.compile(r"(?:has no use for|loader fails at) ([^\s,;]+)")
_APPLIED_TWICE = (
    "an earlier update merged the LoRA into its weights, so it would apply it twice; first update "
    "it with the model, within disable_adapter()"
)


def _source_of(weights: Any) -> Any:
    return from_model(weights) if is_model(weights) else weights


class _Refused:
    """Weights whose publish fails, so that the other ranks hear why and the failure is noted."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def __iter__(self) -> NoReturn:
        # Its traceback will hold this object, and a cycle would keep the model.
        raise self._errors.pop()


class Outgoing:
    def __init__(self, setting: Callable[[str], str]) -> None:
        """`setting` is the producer's."""
        self._setting = setting
        self._registered: tuple[Any, Any] = None, None
        """As it was given, and its source."""
        self._merged: weakref.WeakSet[Engine] = weakref.WeakSet()
        """The engines whose weights may include a LoRA."""
        self._replaces_merged = False
        self._is_model = False

    def _check_ranks(self, source: Any) -> None:
        if isinstance(source, ShardMapping):
            source._check_ranks(int(self._setting("world_size").replace("auto", "1")))

    def source_to_register(self, weights: Any) -> Any:
        source = _source_of(weights)
        self._check_ranks(source)
        return source

    def note_registered(self, weights: Any, source: Any) -> None:
        self._registered = weights, source

    def choose(
        self, weights: Any, options: Mapping[str, Any], engines: list[Progress]
    ) -> dict[str, Any]:
        """Gives the arguments to publish, and tells the engines if it is only a LoRA adapter."""
        try:
            return self._choose(weights, options, engines)
        except Exception as error:
            return {**options, "weights": _Refused(error)}

    def _choose(
        self, weights: Any, options: Mapping[str, Any], engines: list[Progress]
    ) -> dict[str, Any]:
        given, source = self._registered if weights is None else (weights, None)
        is_reshaped = any(options.get(key) is not None for key in ("transform", "tensors"))
        if is_module(given) and is_reshaped:
            # Whoever wrote those had the names of its state_dict in mind.
            weights = source = given
        elif weights is not None:
            weights = source = _source_of(weights)
        self._check_ranks(source)
        check_rounding(source, self._setting)
        lora_name = source.name if isinstance(source, AdapterSource) else None
        merges = isinstance(source, MergedSource) and source._includes_lora()
        self._replaces_merged = not (lora_name or merges or options.get("partial"))
        self._is_model = isinstance(source, ModelSource | MergedSource)
        for progress in engines:
            progress.engine.lora_name = lora_name
            if merges:
                self._merged.add(progress.engine)
            elif lora_name and progress.engine in self._merged:
                progress.fail("check", _APPLIED_TWICE)
        if isinstance(source, MergedSource) and not is_reshaped:
            # As an iterator, since merged tensors that reuse an address would seem to be tied.
            return {**options, "weights": iter(source), "tensors": source.tensors}
        return {**options, "weights": weights}

    def note_outcome(self, engines: list[Progress]) -> None:
        if self._replaces_merged:
            self._merged -= {each.engine for each in engines if not each.failure}

    def advice_on(self, reason: str) -> str:
        """What to add to an engine's refusal."""
        if not self._is_model or not (unwanted := _UNWANTED.search(reason)):
            return ""
        module, dot, _ = unwanted[1].rpartition(".")
        return (
            "; to leave out a part that the engine lacks, such as a value head, pass "
            f'sources.from_model(model, ignore="{module}{dot}*")'
        )
