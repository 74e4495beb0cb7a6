"""Sends an iterator's tensors one at a time, and runs it to its end whatever happens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from weightsync import _native
from weightsync._errors import InvalidError, reason_for_peer
from weightsync._producer.iterator_origins import IteratorOrigins, Ties, check_ties
from weightsync._producer.tensor_list import RankRows, parts_of
from weightsync._tensors.shards import is_sharded, whole_tensor
from weightsync._tensors.streams import Streams
from weightsync._tensors.values import Tensor, admit, is_capsule
from weightsync._tensors.weight_changes import StepCheck, has_other_threads

Transform = Callable[[str, Tensor], Any]
"""Gives a tensor; a (name, tensor) pair; a mapping or an iterable of such pairs; or None."""


def _pair_of(item: Any) -> tuple[str, Tensor]:
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str):
        return item[0], item[1]
    raise InvalidError(
        f"expected a pair of a name and a tensor, not a {type(item).__name__}; give the module "
        "itself, or pairs as named_parameters() does"
    )


def _transformed(item: Any, transform: Transform) -> Iterable[Any]:
    name, tensor = _pair_of(item)
    result = transform(name, tensor)
    if result is None:
        return ()
    if isinstance(result, Mapping):
        return result.items()
    if isinstance(result, tuple) and result and isinstance(result[0], str):
        return (result,)
    if hasattr(result, "__dlpack__") or not isinstance(result, Iterable) or is_sharded(result):
        return ((name, result),)
    return result


def list_pairs(items: Iterator[Any]) -> RankRows:
    """Keeps only a list of what the pairs hold."""
    rows = RankRows()
    for item in items:
        rows.add(*_pair_of(item))
    return rows


def _add_any(producer: _native.Producer, streams: Streams, item: Any, takes_shards: bool) -> bool:
    """Gives whether the update goes on."""
    name, value = _pair_of(item)
    for part, region in (
        parts_of(name, value) if takes_shards else [(whole_tensor(name, value), None)]
    ):
        tensor, place = admit(name, part, False)
        stream = streams.after(place)
        if not producer.add(name, tensor, stream, *(region or ())):
            return False
        if place >= 0 and is_capsule(tensor):
            # Its framework may overwrite it on a stream that does not wait for ours.
            _native.synchronize(producer, place, stream)
    return True


class IteratorSender:
    """Other ranks may be inside an all-gather that the iterator or the transform takes part in,
    so both go on being run after a failure. Only an interrupt or the iterator itself stops that.
    """

    def __init__(
        self,
        items: Iterator[Any],
        transform: Transform | None,
        *,
        are_all_at_hand: bool = False,
        partial_of: Ties | None = None,
    ) -> None:
        """A partial update is `partial_of` a model with those ties."""
        self.sources = IteratorOrigins(are_all_at_hand)
        self._ties = partial_of
        self._steps: StepCheck | None = None
        self._items: Iterator[Any] | None = items
        self._transform = transform
        self._target: tuple[_native.Producer, Streams] | None = None
        self._failure: Exception | None = None
        self._names: list[Any] | None = None if partial_of is None else []
        self._has_ended = False
        self._takes_shards = False

    def send(self, producer: _native.Producer, streams: Streams, takes_shards: bool) -> None:
        """Ends by raising the first failure, unless it is the library's, which `finish` reports."""
        self._target = producer, streams
        self._takes_shards = takes_shards
        self._steps = StepCheck() if has_other_threads() else None
        self.drain()
        if self._target is None:
            return
        if self._steps:
            self._steps.check(lambda: self.sources.names_by_address)
        if self._ties:
            check_ties(self._ties, set(self._names or ()))

    def drain(self) -> None:
        """Runs what `send` would, for an update that could not begin. It does so only once."""
        items, self._items = self._items, None
        if items is None:
            return
        try:
            for item in items:
                if self._transform is None:
                    self._add(item)
                else:
                    self._add_transformed(item, self._transform)
                # Otherwise two gathered tensors would be alive at once.
                del item
            self._has_ended = True
            if self._failure is not None:
                raise self._failure
        finally:
            # Its traceback holds this sender and the caller's weights, which a cycle would keep.
            self._failure = None

    def all_names(self) -> list[str] | None:
        """Of the tensors that were given, sent or not. None if there may have been others."""
        return self._names if self._has_ended else None

    def _add_transformed(self, item: Any, transform: Transform) -> None:
        try:
            self.sources.note(*_pair_of(item))
            sent = self.sources.renamed[item[0]] = []
            for pair in _transformed(item, transform):
                self._add(pair)
                sent.append(_pair_of(pair)[0])
                del pair
        except Exception as error:
            self._names = None
            self._fail(error)

    def _add(self, item: Any) -> None:
        if self._names is not None:
            self._names.append(item[0] if isinstance(item, tuple | list) and item else None)
        if self._target is None:
            return
        producer, streams = self._target
        try:
            addresses = None if self._transform else self.sources.names_by_address
            outcome = producer.add_ordinary(item, streams.known_gpu, self._steps, addresses)
            if outcome is None:
                outcome = _add_any(producer, streams, item, self._takes_shards)
                if addresses is not None:
                    self.sources.note(*item)
            if outcome is False:
                self._target = None
            elif outcome is not True:
                self.sources.note_repeat(outcome, *item)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._target is not None:
            producer, _ = self._target
            self._target, self._failure = None, error
            producer.abort(reason_for_peer(error))
