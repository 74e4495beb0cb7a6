"""A model's parameters and saved buffers as they are now, and whether they can be read."""

from __future__ import annotations

import sys
from typing import Any

from weightsync import _native
from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.values import Tensor, admit


def _check(name: str, tensor: Tensor) -> None:
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise UnsupportedError(
            f"Megatron's {name!r} is a {type(tensor).__name__}, whose memory is not a plain "
            "matrix; train with parameters that are neither quantised (fp8_param, fp4_param) nor "
            "sharded further, or publish an iterator of converted tensors"
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidError(
            f"Megatron's {name!r} has been offloaded and its memory freed; reload the model's "
            "parameters before the update, and offload them after it"
        )
    admit(name, tensor, False)


class Parameters:
    """It holds no tensor, so that whatever the model lets go of is freed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = _native.ModuleCache()
        self.names: list[str] = []
        """Of the tensors that were last read, as the model's `state_dict` has them."""
        self.outline: list[Any] = []
        """It is replaced whenever one of those has another name, identity or shape."""
        self.table: _native.Table | None = None
        """It is replaced then too, and whenever one has other memory or another dtype."""

    def read(self) -> list[Tensor]:
        tensors = self._cache.tensors(self._model, False)
        if tensors is None:
            self._cache, self.table, self.names = _native.ModuleCache(), None, []
            self._walk(self._model, "")
            tensors = self._cache.tensors(self._model, False)
            if tensors is None:
                raise InvalidError("another thread changed the model while it was being read")
        if self.table is None or not self.table.matches(self.names, tensors):
            self._check_all(tensors)
        return tensors

    def _walk(self, module: Any, prefix: str) -> None:
        members = self._cache.add(module)
        if members is None:
            self._cache = _native.ModuleCache()
            raise UnsupportedError(
                f"the module {prefix[:-1]!r} is a {type(module).__name__}, which hides its "
                "parameters; pass the model with that module as Megatron built it"
            )
        tensors, children = members
        self.names += [prefix + key for key in tensors]
        for key in children:
            self._walk(module._modules[key], f"{prefix}{key}.")

    def _check_all(self, tensors: list[Tensor]) -> None:
        outline = []
        for name, tensor in zip(self.names, tensors, strict=True):
            _check(name, tensor)
            outline.append((name, id(tensor), tensor.shape))
        if outline != self.outline:
            self.outline = outline
        self.table = _native.Table(self.names, tensors, [None] * len(tensors), False)
