"""What a driver's producer is given, for whatever the trainer has given to the driver."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.shards import ShardMapping
from weightsync._tensors.weights import is_module
from weightsync.integrations._driver.lora_base import PROMISE, BaseSource
from weightsync.sources._choose import check_rounding, from_model, is_model
from weightsync.sources._lora.adapter import AdapterSource
from weightsync.sources._lora.merge import MergedSource
from weightsync.sources._model import ModelSource

# How an engine's recorder names a tensor that it has no place for.
_UNWANTED = re.compile(r"(?:has no use for|loader fails at(?=.*lacks that part)) ([^\s,;]+)")
_BREAKS_PROMISE = (
    "a merged LoRA would replace the base that engines_have_base=True vouches for; send "
    "sources.lora_adapter, or leave that option out"
)


def _source_of(weights: Any) -> Any:
    return from_model(weights) if is_model(weights) else weights


class Refused:
    """Weights whose publish fails, so that the other ranks hear why and the failure is noted."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def __iter__(self) -> NoReturn:
        # Its traceback will hold this object, and a cycle would keep the model.
        raise self._errors.pop()


class Outgoing:
    def __init__(self, setting: Callable[[str], str], engines_have_base: bool) -> None:
        """`setting` is the producer's."""
        self._setting = setting
        self._registered: tuple[Any, Any] = None, None
        """As it was given, and its source."""
        self._engines_have_base = engines_have_base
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

    def base_under(self, weights: Any) -> BaseSource | None:
        """None unless the weights are only an adapter, whose base the driver must see to."""
        source = self._registered[1] if weights is None else weights
        is_needed = isinstance(source, AdapterSource) and not self._engines_have_base
        return BaseSource(source) if is_needed else None

    def choose(
        self, weights: Any, options: Mapping[str, Any], why_no_base: str
    ) -> tuple[dict[str, Any], str | None]:
        """Gives the arguments to publish, and the name if they are only a LoRA adapter.

        `why_no_base` is the option that keeps a base from going before an adapter, if any does.
        """
        try:
            return self._choose(weights, options, why_no_base)
        except Exception as error:
            return {**options, "weights": Refused(error)}, None

    def _choose(
        self, weights: Any, options: Mapping[str, Any], why_no_base: str
    ) -> tuple[dict[str, Any], str | None]:
        given, source = self._registered if weights is None else (weights, None)
        is_reshaped = any(options.get(key) is not None for key in ("transform", "tensors"))
        if is_module(given) and is_reshaped:
            # Whoever wrote those had the names of its state_dict in mind.
            weights = source = given
        elif weights is not None:
            weights = source = _source_of(weights)
        self._check_ranks(source)
        check_rounding(source, self._setting)
        if (base := self.base_under(weights)) is not None:
            if why_no_base:
                raise UnsupportedError(
                    f"with {why_no_base} the driver cannot send the base under an adapter; send "
                    f"the model itself, which merges the adapter, or {PROMISE}"
                )
            base.check_unquantised()
        if self._engines_have_base and isinstance(source, MergedSource) and source._includes_lora():
            raise InvalidError(_BREAKS_PROMISE)
        self._is_model = isinstance(source, ModelSource | MergedSource)
        lora_name = source.name if isinstance(source, AdapterSource) else None
        return {**options, "weights": weights}, lora_name

    def advice_on(self, reason: str) -> str:
        """What to add to an engine's refusal."""
        if not self._is_model or not (unwanted := _UNWANTED.search(reason)):
            return ""
        module, dot, _ = unwanted[1].rpartition(".")
        return (
            "; to leave out a part that the engine lacks, such as a value head, pass "
            f'sources.from_model(model, ignore="{module}{dot}*")'
        )
