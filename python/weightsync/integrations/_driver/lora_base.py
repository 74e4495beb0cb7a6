"""The weights under a LoRA adapter, as the trainer has them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from weightsync._errors import UnsupportedError
from weightsync._tensors.values import Tensor
from weightsync.sources._checkpoint import Checkpoint, current
from weightsync.sources._lora.adapter import AdapterSource
from weightsync.sources._model import ModelSource

PROMISE = "if the engines have loaded that very base, pass engines_have_base=True to the driver"
# The most elements that are copied at once, where a tensor cannot be read as whole words.
_STEP_ELEMENTS = 64 << 20


def _row_sums(tensor: Tensor) -> Iterable[Tensor]:
    """Of the bits, as words of 64. In narrower ones, a change to every exponent would wrap to 0."""
    try:
        words = tensor.view(sys.modules["torch"].int64)
    except RuntimeError:
        return _copied_row_sums(tensor)
    return [words.sum(-1).reshape(-1)]


def _copied_row_sums(tensor: Tensor) -> Iterator[Tensor]:
    """For a tensor whose rows are not whole, aligned words."""
    torch = sys.modules["torch"]
    tensor = torch.atleast_2d(tensor)
    width = tensor.shape[-1] * tensor.element_size()
    for block in tensor.split(max(1, _STEP_ELEMENTS * len(tensor) // tensor.numel())):
        flat = block.contiguous().as_strided((block.numel(),), (1,))
        rows = flat.view(torch.int8).view(-1, width)
        if width % 8 or rows.storage_offset() % 8:
            rows = torch.nn.functional.pad(rows, (0, 8 - width % 8))
        yield rows.view(torch.int64).sum(-1)


def _mixed(sums: list[Tensor]) -> int:
    """One number, which depends on the place of each sum too."""
    torch = sys.modules["torch"]
    words = torch.cat(sums)
    words *= torch.arange(1, 2 * len(words), 2, device=words.device)
    return int((words ^ (words >> 32)).sum())


class BaseSource(ModelSource):
    """An adapter's model with no LoRA added, in the model's own memory."""

    # The adapter is always offered first, and its source checks the patterns.
    _is_part_of_model = True

    def __init__(self, adapter: AdapterSource) -> None:
        super().__init__(adapter._model, adapter._ignore)
        self.adapter_name = adapter.name

    def _current(self) -> tuple[Checkpoint, list[Any]]:
        return current(self._model, self._ignore)

    def check_unquantised(self) -> None:
        """An engine may give the same bytes of a quantised weight another meaning."""
        checkpoint, values = self._current()
        for entry in checkpoint.entries:
            dtype = values[entry.position].dtype
            if entry.loras and (not dtype.is_floating_point or dtype.itemsize < 2):
                raise UnsupportedError(
                    f"{entry.name!r} is quantised, as {dtype}, so the base under the adapter "
                    f"cannot be sent; {PROMISE}"
                )

    def checksum(self) -> object:
        """Of this rank's part. PEFT merges through `.data`, which PyTorch's change counts miss."""
        checkpoint, values = self._current()
        rows, layout = checkpoint.memory.rows(values), []
        sums: dict[Any, list[Tensor]] = {}
        for row, name in enumerate(rows.names):
            for tensor, start in checkpoint.memory.boxes(rows, row):
                layout.append((name, tensor.dtype, tensor.shape, start))
                if tensor.numel():
                    sums.setdefault(tensor.device, []).extend(_row_sums(tensor))
        return layout, [_mixed(each) for each in sums.values()]
