"""Makes PyTorch tensors or NumPy arrays: new ones, and views of the library's memory."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from weightsync import _native
from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.values import Tensor, note_numpy_dtype, torch_dtypes

if TYPE_CHECKING:
    from weightsync._native import Description

FrameworkName = Literal["torch", "numpy"]

DTYPE_NAMES = {number: name for name, (number, _) in _native.DTYPES.items()}
UINT8 = _native.DTYPES["uint8"][0]
_FLOAT4 = _native.DTYPES["float4_e2m1fn"][0]
# Older releases of PyTorch have these dtypes but do not import them by DLPack.
_BORROWED_AS_BYTES = {n for n, name in DTYPE_NAMES.items() if name.startswith(("float8", "float4"))}


class Framework(Protocol):
    cpu_only: bool

    def allocate(self, description: Description) -> Tensor:
        """A contiguous tensor with memory of its own."""

    def borrow(self, description: Description, owner: object = None) -> Tensor:
        """A view of the described memory, which keeps `owner` alive."""


class _Torch:
    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self._dtypes = torch_dtypes()
        self._device = cache(lambda n: self._torch.device(f"cuda:{n - 1}" if n else "cpu"))
        self.cpu_only = self._torch.version.cuda is None

    def _dtype(self, name: str, number: int) -> Any:
        if number not in self._dtypes:
            raise UnsupportedError(f"tensor {name!r} is {DTYPE_NAMES[number]}, which PyTorch lacks")
        return self._dtypes[number]

    @staticmethod
    def _in_pairs(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape or shape[-1] % 2:
            raise UnsupportedError(f"tensor {name!r} has rows of an odd number of 4-bit elements")
        return (*shape[:-1], shape[-1] // 2)

    def allocate(self, description: Description) -> Tensor:
        name, dtype, device, shape, _, _ = description
        if dtype == _FLOAT4:
            shape = self._in_pairs(name, shape)
        # By position, the shape would take as long to parse as all the rest.
        return self._torch.empty(
            size=shape, dtype=self._dtype(name, dtype), device=self._device(device)
        )

    def borrow(self, description: Description, owner: object = None) -> Tensor:
        name, dtype, device, shape, strides, address = description
        wanted = self._dtype(name, dtype)
        if not address or 0 in shape:
            return self.allocate(description)
        if strides and min(strides) < 0:
            raise UnsupportedError(f"tensor {name!r} has a negative stride, which PyTorch lacks")
        if dtype not in _BORROWED_AS_BYTES:
            capsule = _native.borrow(address, dtype, device, shape, strides, owner)
            return self._torch.from_dlpack(capsule)
        if dtype == _FLOAT4:
            shape = self._in_pairs(name, shape)
        capsule = _native.borrow(address, UINT8, device, shape, strides, owner)
        return self._torch.from_dlpack(capsule).view(wanted)


class _NumPy:
    cpu_only = True

    def __init__(self) -> None:
        self._numpy = importlib.import_module("numpy")
        self._dtypes: dict[int, Any] = {}

    def _dtype(self, name: str, number: int) -> Any:
        if number not in self._dtypes:
            text = DTYPE_NAMES[number]
            scalar = self._numpy.sctypeDict.get(text)
            if scalar is None and importlib.util.find_spec("ml_dtypes"):
                scalar = getattr(importlib.import_module("ml_dtypes"), text, None)
            if scalar is None or not note_numpy_dtype(self._numpy.dtype(scalar)):
                raise UnsupportedError(
                    f"tensor {name!r} is {text}, which NumPy lacks; ml_dtypes adds bfloat16 "
                    "and the 8-bit floats"
                )
            self._dtypes[number] = self._numpy.dtype(scalar)
        return self._dtypes[number]

    def allocate(self, description: Description) -> Tensor:
        name, dtype, _, shape, _, _ = description
        return self._numpy.empty(shape, self._dtype(name, dtype))

    def borrow(self, description: Description, owner: object = None) -> Tensor:
        name, number, _, shape, strides, address = description
        if not address or 0 in shape:
            return self.allocate(description)
        dtype = self._dtype(name, number)
        interface = {
            "version": 3,
            "data": (address, owner is None),  # only a batch's memory has no owner
            "typestr": f"|V{dtype.itemsize}",
            "shape": shape,
            "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
        }
        memory = SimpleNamespace(__array_interface__=interface, owner=owner)
        return self._numpy.asarray(memory).view(dtype)


@cache
def _load(name: str) -> Framework:
    try:
        return _Torch() if name == "torch" else _NumPy()
    except ImportError as error:
        raise UnsupportedError(f"framework {name!r} cannot be imported: {error}") from error


def check_name(name: str | None) -> None:
    if name not in (None, "torch", "numpy"):
        raise InvalidError(f"framework must be 'torch' or 'numpy', not {name!r}")


def choose(name: FrameworkName | None) -> Framework:
    """By default, PyTorch where it is installed."""
    check_name(name)
    if name is None:
        has_torch = sys.modules.get("torch") or importlib.util.find_spec("torch")
        name = "torch" if has_torch else "numpy"
    return _load(name)
