"""The consumer of an engine's worker that stages each version while the engine generates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from weightsync._consumer.consumer import Consumer
from weightsync._consumer.update import TensorInfo, Update
from weightsync._errors import InvalidError, MismatchError, OutOfMemoryError
from weightsync._handle import settings_in_effect
from weightsync.integrations._models import without_others_experts

if TYPE_CHECKING:
    from weightsync._recorder.recorder import Recorder

_PLACE_KEYS = ("replica", "rank", "world_size")
# For the activations of batches that are larger than any so far.
_MARGIN_BYTES = 2 << 30


def open_consumer(settings: Mapping[str, Any]) -> Consumer:
    given = dict(settings)
    config = given.pop("config", None)
    found = settings_in_effect("consumer", config, given)
    if found["apply"] != "atomic":
        return Consumer(framework="torch", config=config, **given)
    given = {key: value for key, value in given.items() if key not in _PLACE_KEYS}
    # An engine fills its GPU with its cache, and counts on what it has left free.
    if found["spare_device"] == "auto":
        given["spare_device"] = "cpu"
    return StagingConsumer(framework="torch", config=config, **given)


def unused_by_all(unused: Iterable[Sequence[int]]) -> list[int]:
    """From each worker's `StagingConsumer.unused`."""
    return sorted(set.intersection(*map(set, unused)))


class _StagedUpdate(Update):
    _consumer: StagingConsumer

    def find_unused(self, unused: Iterable[int]) -> list[int]:
        own = self._consumer
        own.note_unused(self._listing() or (), list(unused))
        return own.unused_by_all or []

    def report_loader(self, count: int, why: str) -> None:
        self._consumer.use_of_loader = count, why

    def commit(self) -> None:
        self._consumer.unused_by_all = None
        super().commit()


class StagingConsumer(Consumer):
    """It is in no replica: the ranks of one would have to meet, and may be on several hosts.

    The engine keeps its workers in step instead. Each checks the staged version, which reserves it,
    and gives its `unused`. If none has failed, each is told `unused_by_all`, and checks again
    unless that is empty. Only then may they switch.
    """

    has_all_experts = True
    """Whether the workers that compare their tensors hold every expert between them."""
    unused: Sequence[int] = ()
    unused_by_all: list[int] | None = None
    use_of_loader = 0, ""
    _gpu_bytes = 0
    _last_noted: tuple[Sequence[TensorInfo], list[int]] | None = None

    def note_unused(self, tensors: Sequence[TensorInfo], unused: list[int]) -> None:
        """A repeated update has the same of both, so its names are not read again in the pause."""
        if self.has_all_experts:
            self.unused = unused
        elif (tensors, unused) != self._last_noted:
            self.unused = without_others_experts(unused, [each.name for each in tensors])
            self._last_noted = tensors, unused

    def poll(self, timeout: float | None = None) -> Update | None:
        """It never waits, since a driver asks only for a version that has been staged."""
        update = super().poll(0)
        if update is None:
            raise InvalidError("no version is staged; with apply = atomic, update through a driver")
        return _StagedUpdate(self, self._receiver, update.version, update.partial)

    def check_agreed(self) -> None:
        if self.unused_by_all is None:
            raise InvalidError(
                "the workers have not agreed on a staged version; with apply = atomic, update "
                "through a driver"
            )
        self.use_of_loader = 0, ""

    def prepare(
        self,
        recorder: Recorder | None,
        rows: Iterable[Sequence[Any]] | None,
        is_partial: bool,
        remedy: str,
        budget: int | None = None,
    ) -> None:
        """Lays out the spare for the model's shards of these tensors, or else for whole ones.

        `budget` is the GPU memory that the engine has left to others, if it says, and `remedy` how
        to make it leave more.
        """
        tensors = tuple(TensorInfo(name, dtype, tuple(shape)) for name, dtype, shape in rows or ())
        shards: Mapping[str, Any] = {}
        if recorder and is_partial:
            recorder._check_partial(recorder._record(tensors) if tensors else None)
        elif recorder and tensors:
            shards = _shards_of(recorder, tensors)
        # A partial update goes on top of what the spare holds.
        if is_partial:
            return
        if self.setting("spare_device") == "cuda":
            self._check_room(_bytes_of(shards, tensors), budget, remedy)
        self.bind(shards, strict=False, cast=True)

    def _check_room(self, size: int, budget: int | None, remedy: str) -> None:
        import torch

        if not size:
            raise InvalidError(
                "the size of a spare copy on the GPU must be known ahead; list the iterator's "
                "tensors in tensors=, pass wait=False, or set spare_device to cpu"
            )
        free = torch.cuda.mem_get_info(self._streams.gpu())[0] + self._gpu_bytes - _MARGIN_BYTES
        room = max(free if budget is None else min(free, budget), 0)
        if size > room:
            raise OutOfMemoryError(
                f"the spare copy takes {size / 2**30:.2f} GiB, but the engine leaves "
                f"{room / 2**30:.2f} GiB of its GPU for it; {remedy}, or set spare_device to cpu"
            )
        self._gpu_bytes = size


def _shards_of(recorder: Recorder, tensors: Sequence[TensorInfo]) -> Mapping[str, Any]:
    """Empty if the model will need whole tensors."""
    from weightsync._recorder.destinations import Destinations

    recording = recorder._record(tensors)
    recorder._check_full(recording)
    if recorder._why_no_replay:
        return {}
    if recorder._writes_before_start:
        return recorder._bind_before_start(recording).shards
    # The spare takes only their shapes, so it does not matter that the model's memory will move.
    try:
        with recorder._as_for_loading():
            return Destinations(recording).shards
    except MismatchError:
        return {}


def _bytes_of(shards: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> int:
    import torch

    from weightsync._recorder.dry_run import dtype_of

    if not shards:
        return sum(torch.Size(each.shape).numel() * dtype_of(each).itemsize for each in tensors)
    # Tied names share their part of the spare.
    parts = (each.tensor for listed in shards.values() for each in listed)
    return sum({each.data_ptr(): each.nbytes for each in parts if not each.is_cpu}.values())
