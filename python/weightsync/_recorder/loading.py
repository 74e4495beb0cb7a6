"""Gives real tensors to a model's own loader."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from weightsync._consumer.update import Batch, TensorInfo
from weightsync._errors import Error
from weightsync._recorder import messages
from weightsync._recorder.dry_run import Loader, Tensors, run_loader
from weightsync._recorder.model_state import weights_of

_ROWS_AT_ONCE = 1024


def _fingerprint(matrix: Any) -> Any:
    """The sums of the bytes in each row and in each column."""
    slabs = (slab.contiguous().view(torch.uint8) for slab in matrix.split(_ROWS_AT_ONCE))
    sums = [[slab.sum(dim, dtype=torch.int32) for dim in (0, 1)] for slab in slabs]
    return torch.cat([sum(columns for columns, _ in sums), *(rows for _, rows in sums)]).cpu()


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _room_on(device: Any) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return int(free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)) // 2


class _Held:
    """Some loaders collect all their tensors before they load one, which a GPU has no room for."""

    def __init__(self) -> None:
        self._tensors: deque[tuple[StorageWeakRef, int]] = deque()
        self._bytes = 0
        self._room: int | None = None

    def admit(self, tensor: Any) -> Any:
        """Gives the tensor, or if the loader holds too much, a copy in the host's memory."""
        if tensor.is_cpu:
            return tensor
        if self._room is None:
            self._room = _room_on(tensor.device)
        if self._bytes > self._room:
            self._tensors = deque(each for each in self._tensors if not each[0].expired())
            self._bytes = sum(size for _, size in self._tensors)
        if self._bytes > self._room:
            return tensor.cpu()
        self._tensors.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        self._bytes += tensor.nbytes
        return tensor


class Loading:
    """One call of the loader. `may_be_tied` is true of the names that `check_ties` may need."""

    def __init__(self, model: Any, load: Loader, may_be_tied: Any) -> None:
        self._model = model
        self._load = load
        self._may_be_tied = may_be_tied
        self._fingerprints: dict[str, Any] = {}
        self._last: TensorInfo | None = None
        self.given: list[TensorInfo] = []

    def _tensors(self, batches: Iterable[Batch]) -> Tensors:
        held = _Held()
        for batch in batches:
            # What the loader has finished with can then be freed.
            batch.reverse()
            while batch:
                name, tensor = batch.pop()
                self._last = TensorInfo(name, _dtype_name(tensor), tuple(tensor.shape))
                self.given.append(self._last)
                if tensor.ndim and tensor.numel() and self._may_be_tied(name):
                    self._fingerprints[name] = _fingerprint(tensor.reshape(len(tensor), -1))
                tensor = held.admit(tensor)
                yield name, tensor
                del tensor
        self._last = None

    def run(self, batches: Iterable[Batch]) -> None:
        tensors = self._tensors(batches)
        try:
            with torch.no_grad():
                run_loader(self._load, tensors)
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as error:
            weights = weights_of(self._model)
            raise messages.loader_failure(self._last, self.given, error, weights) from error
        # A loader may stop before the end.
        deque(tensors, 0)

    def check_ties(self, tied: Mapping[str, str]) -> None:
        for name, other in tied.items():
            first, second = self._fingerprints.get(name), self._fingerprints.get(other)
            if first is not None and second is not None and not torch.equal(first, second):
                raise messages.untied(name, other)
