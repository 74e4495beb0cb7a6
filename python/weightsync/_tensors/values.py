"""Checks that a value is a tensor with real memory, and puts it in a form the extension reads.

No framework is imported here: a value can belong only to one that the process already has.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from weightsync import _native
from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.streams import PAGEABLE, PINNED, current_stream, torch_with_cuda

Tensor = Any
"""A PyTorch tensor, a NumPy array, or any other array with `__dlpack__`."""

Admitted = tuple[Any, int]
"""What the extension is given, which must outlive its use; and the place of its memory."""

# As in DLPack.
_DEVICE_CUDA, _DEVICE_PINNED = 2, 3

_admitters: dict[type, Callable[[str, Any, bool], Admitted]] = {}
_numpy_dtypes: dict[Any, int] = {}


def admit(name: str, value: Tensor, writable: bool) -> Admitted:
    """Raises an error that names the tensor, unless the library can read it (or write it)."""
    admitter = _admitters.get(type(value))
    if admitter is None:
        admitter = _admitters[type(value)] = _choose_admitter(name, value)
    return admitter(name, value, writable)


@cache
def torch_dtypes() -> dict[int, Any]:
    """PyTorch's dtypes by the library's numbers. Also introduces PyTorch to the extension."""
    torch = sys.modules["torch"]
    found = {}
    for name, (number, bits) in _native.DTYPES.items():
        dtype = getattr(torch, f"{name}_x2" if bits == 4 else name, None)
        if dtype is not None:
            found[number] = dtype
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    numbers = {dtype: number for number, dtype in found.items()}
    example = torch.empty(0, device="cpu")
    _native.use_torch(torch.Tensor, torch.nn.Parameter, numbers, exchange, example, example._cdata)
    return found


def note_numpy_dtype(dtype: Any) -> bool:
    """Tells the extension about a dtype of NumPy or ml_dtypes. False if the library lacks it."""
    number, bits = _native.DTYPES.get(dtype.name, (0, 0))
    if bits != 8 * dtype.itemsize or not number or not dtype.isnative:
        return False
    _numpy_dtypes[dtype] = number
    _native.use_numpy(sys.modules["numpy"].ndarray, _numpy_dtypes)
    return True


def _choose_admitter(name: str, value: Any) -> Callable[[str, Any, bool], Admitted]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        torch_dtypes()
        return _choose_torch_admitter(torch, name, type(value))
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return _admit_numpy if isinstance(value, numpy.ndarray) else _admit_numpy_scalar
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return _admit_dlpack
    raise InvalidError(
        f"{name!r} is a {type(value).__name__}, not a PyTorch tensor, a NumPy array "
        "or a DLPack array; give only tensors, in a flat mapping as state_dict() does"
    )


def _choose_torch_admitter(
    torch: Any, name: str, kind: Any
) -> Callable[[str, Any, bool], Admitted]:
    ancestors = {ancestor.__name__ for ancestor in kind.__mro__}
    if ancestors & {"DTensor", "ShardedTensor"}:
        raise UnsupportedError(
            f"tensor {name!r} is a {kind.__name__}, where only a plain tensor will do; pass its "
            "local tensor, in a weightsync.Shard if it is a part of a weight"
        )
    if "AsyncCollectiveTensor" in ancestors:
        return lambda name, tensor, writable: admit(name, tensor.wait(), writable)
    if "UninitializedTensorMixin" in ancestors:
        raise InvalidError(f"tensor {name!r} has no storage yet; run its lazy module once first")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidError(
            f"tensor {name!r} is a {kind.__name__}, which has no real storage of its own; "
            "pass the plain tensors that it stands for"
        )
    return _admit_torch


def _bytes_reached(tensor: Any) -> int:
    """How much of its storage a tensor needs."""
    size: int = tensor.nbytes
    if size and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize
    return size and size + tensor.storage_offset() * tensor.itemsize


def _admit_torch(name: str, tensor: Any, writable: bool) -> Admitted:
    gpu = _native.ordinary_device(tensor)
    if gpu is None:
        tensor = _checked_closely(name, tensor, writable)
        gpu = tensor.get_device()
    if gpu >= 0:
        return tensor, gpu
    return tensor, PINNED if torch_with_cuda() and tensor.is_pinned() else PAGEABLE


def _checked_closely(name: str, tensor: Any, writable: bool) -> Any:
    if tensor.is_meta:
        raise InvalidError(
            f"tensor {name!r} is on the meta device, so it has no storage; load it first, or on a "
            "consumer allocate it with to_empty()"
        )
    if not tensor.is_cuda and not tensor.is_cpu:
        raise UnsupportedError(f"tensor {name!r} is on {tensor.device}, not the CPU or a CUDA GPU")
    try:
        held = tensor.untyped_storage().nbytes()
    except RuntimeError as error:
        raise InvalidError(
            f"tensor {name!r} has no plain storage (its layout is {tensor.layout}): {error}"
        ) from None
    if tensor.is_nested:
        raise InvalidError(f"tensor {name!r} is nested, so it has no one shape")
    if held < _bytes_reached(tensor):
        raise InvalidError(
            f"tensor {name!r} needs {_bytes_reached(tensor)} bytes of storage, but has {held}; "
            "was it freed by sharding or offloading?"
        )
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise InvalidError(f"tensor {name!r} is a conjugated or negated view of its memory")
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor


def _admit_numpy(name: str, array: Any, writable: bool) -> Admitted:
    if array.dtype not in _numpy_dtypes and not note_numpy_dtype(array.dtype):
        raise InvalidError(f"tensor {name!r} has the dtype {array.dtype}, which is not supported")
    return array, PAGEABLE


def _admit_numpy_scalar(name: str, scalar: Any, writable: bool) -> Admitted:
    if writable:
        raise InvalidError(f"tensor {name!r} is a NumPy scalar, which cannot be written in place")
    return _admit_numpy(name, sys.modules["numpy"].asarray(scalar), writable)


def _admit_dlpack(name: str, array: Any, writable: bool) -> Admitted:
    try:
        kind, number = array.__dlpack_device__()
        # The array's framework makes this stream wait for its own work.
        options = {"stream": current_stream(number)} if kind == _DEVICE_CUDA else {}
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidError(f"tensor {name!r} could not be exported by DLPack: {error}") from error
    return capsule, {_DEVICE_CUDA: number, _DEVICE_PINNED: PINNED}.get(kind, PAGEABLE)


def is_capsule(admitted: Any) -> bool:
    return type(admitted).__name__ == "PyCapsule"


def owner_of(admitted: Any) -> Any:
    """What keeps the memory alive, even if the tensor is later given other memory."""
    return admitted.untyped_storage() if hasattr(admitted, "untyped_storage") else admitted
