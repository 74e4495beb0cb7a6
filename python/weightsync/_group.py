"""Collectives between the ranks of a group."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from weightsync import _native
from weightsync._checks import checked_integer
from weightsync._errors import InvalidError
from weightsync._handle import Handle, Path
from weightsync._tensors import frameworks
from weightsync._tensors.frameworks import UINT8, FrameworkName
from weightsync._tensors.streams import PINNED
from weightsync._tensors.values import Tensor, admit, owner_of

# As in wsync_reduction.
_REDUCTIONS = {"sum": 1, "min": 2, "max": 3}


def _is_torch(tensor: Tensor) -> bool:
    return hasattr(tensor, "is_contiguous")


def _is_numpy(tensor: Tensor) -> bool:
    return hasattr(tensor, "__array_struct__")


def _contiguous(admitted: Any) -> Any:
    """A capsule is left as it is, for the library to refuse if it must."""
    if _is_torch(admitted):
        return admitted if admitted.is_contiguous() else admitted.detach().contiguous()
    if _is_numpy(admitted) and not admitted.flags.c_contiguous:
        return admitted.copy(order="C")
    return admitted


def _check_writable(name: str, strided: Any) -> None:
    """The library sees only the temporary, and copying that back would fail too late."""
    if _is_numpy(strided) and not strided.flags.writeable:
        raise InvalidError(f"tensor {name!r} is read-only, so it cannot be written in place")
    steps = zip(
        strided.shape, strided.stride() if _is_torch(strided) else strided.strides, strict=True
    )
    if any(length > 1 and stride == 0 for length, stride in steps):
        raise InvalidError(f"tensor {name!r} is expanded, so it cannot be written in place")


@contextmanager
def _written(name: str, admitted: Any) -> Iterator[Any]:
    """Gives contiguous memory with a tensor's values, and afterwards copies it back."""
    memory = _contiguous(admitted)
    if memory is not admitted:
        _check_writable(name, admitted)
    yield memory
    if memory is not admitted:
        (admitted.detach() if _is_torch(admitted) else admitted)[...] = memory


class SharedBuffer:
    """One buffer on each rank, all of one size, and each mapped by every rank.

    Its pointers and tensors are valid until it is freed or the group is closed.
    """

    nbytes: int
    pointers: list[int]
    """By rank, the address in this process of each one's buffer."""

    def __init__(
        self, group: Group, number: int, nbytes: int, device: int, pointers: list[int]
    ) -> None:
        self._group = group
        self._number = number
        self._device = device
        self.nbytes = nbytes
        self.pointers = pointers

    @property
    def device(self) -> str:
        return f"cuda:{self._device - 1}" if self._device else "cpu"

    def tensor(self, rank: int | None = None, *, framework: FrameworkName | None = None) -> Tensor:
        """A rank's buffer, by default this one's, as a writable tensor of bytes."""
        group = self._group
        rank = checked_integer(
            "rank", group.rank if rank is None else rank, 0, group.world_size - 1
        )
        chosen = frameworks.choose(framework)
        if self._device and chosen.cpu_only:
            raise InvalidError(f"the buffer is on {self.device}, which needs PyTorch with CUDA")
        with group._native:
            if not self._number:
                raise InvalidError("this shared buffer has been freed")
            description = ("buffer", UINT8, self._device, (self.nbytes,), None, self.pointers[rank])
            return chosen.borrow(description, self)

    def free(self) -> None:
        """Every rank calls it. It first waits for the work on the current stream."""
        if self._number:
            if self._device:
                self._group.synchronize()
            with self._group._native as native:
                number, self._number, self.pointers = self._number, 0, []
                native.free(number)
            self._group._owners.pop(number, None)


class Group(Handle[_native.Group]):
    """Waits for all ranks, which then make the same calls in the same order.

    The name is its endpoint. It, `rank` and `world_size` default from torchrun's variables. A call
    on host memory is complete when it returns; one on a GPU's is queued on the current stream.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        if settings.get("endpoint") is None:
            settings["endpoint"] = name
        elif name is not None:
            raise InvalidError("a group's name is its endpoint, so give only one of the two")
        super().__init__(
            _native.Group, config, {"rank": rank, "world_size": world_size, **settings}
        )
        self._rank, self._world_size = self._native.place()
        self._owners: dict[int, object] = {}
        self._native.keep(self._owners)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    def _stream(self, place: int) -> int:
        stream = self._streams.after(place)
        if place != PINNED:
            return stream
        if stream:
            _native.synchronize(self._native, self._streams.gpu(), stream)
        return 0

    def barrier(self) -> None:
        """Returns once every rank has called it. It does not wait for GPU work."""
        with self._native as native:
            native.barrier()

    def synchronize(self) -> None:
        """Waits for the current stream, and raises if the group has failed. Not collective."""
        with self._native as native:
            native.synchronize(self._streams.after(PINNED))

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Writes rank `src`'s tensor into every other rank's, and gives it."""
        src = checked_integer("src", src, 0, self._world_size - 1)
        receives = src != self._rank
        admitted, place = admit("tensor", tensor, receives)
        with self._native as native:
            stream = self._stream(place)
            if not receives:
                native.broadcast(("tensor", _contiguous(admitted), False), src, stream)
                return tensor
            with _written("tensor", admitted) as memory:
                native.broadcast(("tensor", memory, True), src, stream)
        return tensor

    def all_reduce(
        self, tensor: Tensor, op: Literal["sum", "min", "max"] = "sum", out: Tensor | None = None
    ) -> Tensor:
        """Combines the ranks' tensors into `out`, or else in place, and gives the result.

        For float32, float16, bfloat16, int32 and int64. Every rank gets the same bits.
        """
        if not isinstance(op, str) or op not in _REDUCTIONS:
            raise InvalidError(f"op must be 'sum', 'min' or 'max', not {op!r}")
        out = tensor if out is None else out
        return self._combine(_native.Group.all_reduce, tensor, out, _REDUCTIONS[op])

    def all_gather(self, tensor: Tensor, dim: int = -1, out: Tensor | None = None) -> Tensor:
        """Concatenates the ranks' tensors along `dim`, into `out` or else into a new one."""
        admitted, _ = admit("tensor", tensor, False)
        shape = list(getattr(tensor, "shape", ())) or [1]
        if out is not None:
            dim = checked_integer("dim", dim, -(2**31), 2**31 - 1)
        elif _is_torch(admitted) or _is_numpy(admitted):
            dim = checked_integer("dim", dim, -len(shape), len(shape) - 1)
            shape[dim] *= self._world_size
            if _is_torch(admitted):
                out = admitted.new_empty(size=shape)
            else:
                out = sys.modules["numpy"].empty(shape, admitted.dtype)
        else:
            raise InvalidError(f"cannot make a new {type(tensor).__name__}; pass out=")
        return self._combine(_native.Group.all_gather, tensor, out, dim)

    def _combine(self, call: Any, tensor: Tensor, out: Tensor, number: int) -> Tensor:
        name = "tensor" if out is tensor else "out"
        output, place = admit(name, out, True)
        source, source_place = (output, place) if out is tensor else admit("tensor", tensor, False)
        with self._native as native:
            stream = self._stream(max(place, source_place))
            with _written(name, output) as memory:
                source = memory if out is tensor else _contiguous(source)
                call(native, ("tensor", source, False), ("out", memory, True), number, stream)
        return out

    def _device_of(self, device: object) -> int:
        kind, _, number = str(device).partition(":")
        if kind not in ("cpu", "cuda") or (number and not (number.isascii() and number.isdigit())):
            raise InvalidError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
        if kind == "cpu":
            return 0
        gpu = (
            checked_integer("the GPU's number", int(number), 0, 2**16)
            if number
            else self._streams.gpu()
        )
        self._streams.after(gpu)
        return gpu + 1

    def prepare(self, device: object = "cuda") -> None:
        """Sets the group up for this rank's GPU, as its first call there would. Every rank calls
        it, before capturing a CUDA graph."""
        with self._native as native:
            native.prepare(self._device_of(device))

    def shared_buffer(self, nbytes: int, device: object = "cpu") -> SharedBuffer:
        """Every rank allocates `nbytes` of zeros, and maps all the others'. They share one host."""
        nbytes = checked_integer("nbytes", nbytes, 0)
        with self._native as native:
            where = self._device_of(device)
            number, pointers = native.share(where, 0, nbytes)
        return SharedBuffer(self, number, nbytes, where, pointers)

    def register(self, tensor: Tensor) -> SharedBuffer:
        """Shares a contiguous PyTorch tensor on a GPU, which a large `all_reduce` then reads where
        it lies. Every rank calls it. The memory is kept alive until the buffer is freed."""
        admitted, place = admit("tensor", tensor, True)
        if (
            place < 0
            or not _is_torch(admitted)
            or not admitted.is_contiguous()
            or not admitted.nbytes
        ):
            raise InvalidError("only a contiguous, non-empty PyTorch tensor on a GPU can be shared")
        with self._native as native:
            self._streams.after(place)
            number, pointers = native.share(place + 1, admitted.data_ptr(), admitted.nbytes)
        self._owners[number] = owner_of(admitted)
        return SharedBuffer(self, number, admitted.nbytes, place + 1, pointers)

    def close(self) -> None:
        super().close()
        self._owners = {}

    def __repr__(self) -> str:
        return f"<weightsync.Group, rank {self._rank} of {self._world_size}>"
