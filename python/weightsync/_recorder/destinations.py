"""A recording's copies, as views of the memory that the model has now."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from weightsync._errors import MismatchError
from weightsync._recorder.dry_run import dtype_of
from weightsync._recorder.recording import Recording
from weightsync._recorder.strides import View, view_of
from weightsync._tensors.shards import FixedShards, Shard

# The tensors that need the loader wait for it in the model's memory, or else in the host's.
_MOST_ON_DEVICE = 32 << 20
MOST_STAGED = 2 << 30


def staged_bytes(recording: Recording) -> int:
    return sum(
        torch.Size(each.shape).numel() * dtype_of(each).itemsize
        for each in recording.tensors
        if each.name in recording.loaded
    )


def places_of(recording: Recording) -> list[Any]:
    """Where the weights that it writes are now, and how they lie there."""
    tensors = (weight.tensor for weight, _ in recording.layouts)
    return [t if t is None else (t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]


class Destinations:
    """The model must be as its loader expects it. This keeps that memory alive."""

    def __init__(self, recording: Recording) -> None:
        self.places = places_of(recording)
        self._storages = _find_storages(recording)
        self._bases: dict[tuple[int, Any], Any] = {}
        shapes = {each.name: each.shape for each in recording.tensors}
        shards: dict[str, list[Shard]] = defaultdict(list)
        for name, start, target in recording.copies:
            shards[name].append(Shard(self._tensor_at(target), shapes[name], start))
        devices = [storage.device for storage, _ in self._storages.values()]
        device = devices[0] if devices and staged_bytes(recording) <= _MOST_ON_DEVICE else "cpu"
        self.staged = {
            each.name: torch.empty(each.shape, dtype=dtype_of(each), device=device)
            for each in recording.tensors
            if each.name in recording.loaded
        }
        for name, tensor in self.staged.items():
            shards[name] = [Shard(tensor, tensor.shape, [0] * tensor.ndim)]
        self.shards = FixedShards(dict(shards))
        self._fills = [(self._tensor_at(view), value) for view, value in recording.fills]

    def _tensor_at(self, view: View) -> Any:
        storage, shift = self._storages[view.storage]
        base = self._bases.get((view.storage, view.dtype))
        if base is None:
            base = torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage)
            self._bases[view.storage, view.dtype] = base
        return base.as_strided(view.shape, view.strides, view.offset + shift // view.dtype.itemsize)

    def fill_padding(self) -> None:
        """Every time: an engine that sleeps gets other memory at the same address."""
        with torch.inference_mode():
            for tensor, value in self._fills:
                tensor.fill_(value)


def _find_storages(recording: Recording) -> dict[int, tuple[Any, int]]:
    """For each storage of the dry run, the present one, and how many bytes further on it starts."""
    storages: dict[int, tuple[Any, int]] = {}
    for weight, then in recording.layouts:
        tensor = weight.tensor
        if tensor is not None and not tensor.is_meta:
            now = view_of(tensor)
            found = storages.setdefault(
                then.storage, (tensor.untyped_storage(), now.start - then.start)
            )
            is_together = (found[0]._cdata, found[1]) == (now.storage, now.start - then.start)
            if is_together and now._replace(storage=then.storage, offset=then.offset) == then:
                continue
        raise MismatchError(f"the engine's {weight.name} is no longer as its loader was recorded")
    return storages
