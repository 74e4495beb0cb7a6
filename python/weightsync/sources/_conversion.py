"""Traces how transformers turns a model's tensors into its checkpoint's, so no model needs a table.

It runs the conversion of `save_pretrained` on tensors that have no data.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from weightsync._checks import Sizes
from weightsync._errors import UnsupportedError
from weightsync._recorder.strides import NotBoxesError, View, storage_of, view_of
from weightsync.sources._moves import Move, copied, row_major
from weightsync.sources._wrappers import own_class

_CONVERTER = "transformers.core_model_loading"

Inputs = tuple[tuple[str, Sizes, Any], ...]
"""The name, whole shape and dtype of each of a model's tensors."""


class Output(NamedTuple):
    """A tensor of the checkpoint."""

    name: str
    shape: Sizes
    same_as: int | None
    """The input that it is, if it is only renamed."""
    moves: list[Move] | None
    """Each one's storage is an input's number. None if the conversion does more than copy."""


def _copies_in(op: Any, arguments: Any, keywords: Any, result: Any) -> list[tuple[Any, Any]]:
    """Each tensor that the op has copied, and where to."""
    if op is torch.ops.aten.clone.default:
        return [(arguments[0], result)]
    if op not in (torch.ops.aten.cat.default, torch.ops.aten.stack.default):
        return []
    parts, dim = arguments[0], arguments[1] if len(arguments) > 1 else keywords.get("dim", 0)
    if op is torch.ops.aten.stack.default:
        return list(zip(parts, result.unbind(dim), strict=True))
    return list(zip(parts, result.split([part.shape[dim] for part in parts], dim), strict=True))


class _Contents(NamedTuple):
    tensor: Any
    """It keeps the storage's identity from being given to another."""
    whole: Sizes
    moves: list[Move]


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    """A view needs no tracing, since its strides say what it is."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self._contents: dict[int, _Contents] = {}
        for number, tensor in enumerate(inputs):
            whole = tuple(tensor.shape)
            moves = [Move((0,) * len(whole), row_major(whole, number))]
            self._contents[storage_of(tensor)] = _Contents(tensor, whole, moves)

    def moves_into(self, whole: Sizes, copies: list[tuple[Any, View]]) -> list[Move] | None:
        moves: list[Move] = []
        for source, target in copies:
            known = self._contents.get(storage_of(source))
            if known is None or not known.tensor.dtype == source.dtype == target.dtype:
                return None
            try:
                moves += copied(known.whole, known.moves, view_of(source), whole, target)
            except NotBoxesError:
                return None
        return moves

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = op(*arguments, **keywords or {})
        if op._schema.is_mutable:
            for tensor in torch.utils._pytree.tree_leaves((arguments, keywords)):
                if isinstance(tensor, torch.Tensor):
                    self._contents.pop(storage_of(tensor), None)
        elif copies := _copies_in(op, arguments, keywords or {}, result):
            by_stride = sorted(zip(result.stride(), result.shape, strict=True), reverse=True)
            whole = tuple(size for _, size in by_stride)
            moves = self.moves_into(whole, [(source, view_of(to)) for source, to in copies])
            if moves is not None:
                self._contents[storage_of(result)] = _Contents(result, whole, moves)
        return result


def _stand_in(models: list[tuple[str, Any]], tensors: dict[str, Any]) -> Any:
    """The model as it was before it was wrapped. Conversions go by classes, names and shapes."""
    copies: list[tuple[str, Any]] = [
        (name, object.__new__(own_class(model))) for name, model in models
    ]
    for (_, copy), (_, model) in zip(copies, models, strict=True):
        vars(copy).update(vars(model))
    root = copies[0][1]
    vars(root).update(named_modules=lambda **_: iter(copies), get_parameter=tensors.__getitem__)
    return root


def _converted(models: list[tuple[str, Any]], tensors: dict[str, Any]) -> dict[str, Any]:
    model = models[0][1]
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    saved = {name: tensor for name, tensor in tensors.items() if name not in unsaved}
    if importlib.util.find_spec(_CONVERTER) is None:  # before transformers 5
        return saved
    stand_in = _stand_in(models, tensors)
    try:
        return dict(importlib.import_module(_CONVERTER).revert_weight_conversion(stand_in, saved))
    except Exception as error:
        raise UnsupportedError(
            f"transformers cannot convert this {own_class(model).__name__} to its checkpoint's "
            f"form without its values ({type(error).__name__}: {error}); pass a mapping or an "
            "iterator of the checkpoint's tensors"
        ) from error
    finally:
        # It refers to itself, and would keep the model's memory until garbage is collected.
        del vars(stand_in)["named_modules"]


def trace(models: list[tuple[str, Any]], inputs: Inputs) -> Iterator[Output]:
    """`models` are a model of transformers and those within it, by their names."""
    tensors = {name: torch.empty(shape, dtype=kind, device="meta") for name, shape, kind in inputs}
    numbers = {id(tensor): number for number, tensor in enumerate(tensors.values())}
    tracer = _Tracer(list(tensors.values()))
    with tracer:
        outputs = _converted(models, tensors)
    for name, tensor in outputs.items():
        shape = tuple(tensor.shape)
        moves = tracer.moves_into(shape, [(tensor, row_major(shape)._replace(dtype=tensor.dtype))])
        yield Output(name, shape, None if moves is None else numbers.get(id(tensor)), moves)
