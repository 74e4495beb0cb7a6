"""A model's parameters and buffers, and putting back whatever a dry run changes around them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch

from weightsync._recorder.strides import storage_of, view_of
from weightsync._recorder.tracer import tensors_in


class Weight(NamedTuple):
    """A parameter or a persistent buffer. A tied one is several of these."""

    name: str
    module: Any
    attribute: str

    @property
    def tensor(self) -> Any:
        found = self.module._parameters.get(self.attribute)
        return self.module._buffers.get(self.attribute) if found is None else found

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers


def weights_of(model: Any) -> list[Weight]:
    return [
        Weight(f"{prefix}.{attribute}".removeprefix("."), module, attribute)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and attribute not in module._non_persistent_buffers_set
    ]


class Outline:
    """Tells, quickly enough for every update, whether a model still has the same weights.

    Its tensors in the `consulted` storages must also have the same values.
    """

    def __init__(self, model: Any, consulted: Container[int]) -> None:
        self._modules = list(model.modules())
        self._tables = [
            (members, key, value.detach().clone())
            for module in self._modules
            for members in (vars(module), module._buffers, module._parameters)
            for key, value in members.items()
            if isinstance(value, torch.Tensor) and storage_of(value) in consulted
        ]
        self._weights = weights_of(model)
        self._form = self._read_form()

    def _read_form(self) -> list[Any]:
        tree = [(*m._modules.values(), len(m._parameters), len(m._buffers)) for m in self._modules]
        tensors = (weight.tensor for weight in self._weights)
        return [tree, [t if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]]

    def is_current(self) -> bool:
        """Their memory may have moved."""
        return self._read_form() == self._form and all(
            _has_values(members.get(key), values) for members, key, values in self._tables
        )

    def addresses(self) -> list[int]:
        tensors = (weight.tensor for weight in self._weights)
        return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _has_values(tensor: Any, values: Any) -> bool:
    return getattr(tensor, "device", None) == values.device and bool(tensor.equal(values))


def _is_unchanged(container: Any, saved: Any) -> bool:
    if isinstance(container, dict):
        return container.keys() == saved.keys() and all(container[k] is saved[k] for k in saved)
    if isinstance(container, list):
        return list(map(id, container)) == list(map(id, saved))
    return bool(container == saved)


def _changed_attributes(owner: Any, saved: Any) -> list[str]:
    """A cached property that was first read is no change."""
    now = vars(owner)
    return [
        key
        for key in now.keys() | saved.keys()
        if now.get(key, now) is not saved.get(key, saved)
        and (key in saved or not isinstance(getattr(type(owner), key, None), cached_property))
    ]


def _put_back(container: Any, saved: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(saved)


@contextmanager
def helpers_preserved(model: Any) -> Iterator[None]:
    """Takes a dry run's tensors out of the plain objects that the modules hold, such as kernels.

    Their other attributes are left alone, since other threads may use such an object.
    """
    attributes = (each for module in model.modules() for each in vars(module).values())
    members = (getattr(each, "__dict__", None) for each in attributes)
    helpers = {id(each): (each, each.copy()) for each in members if isinstance(each, dict)}
    try:
        yield
    finally:
        for now, saved in helpers.values():
            for key, value in now.copy().items():
                if value is not saved.get(key) and any(t.is_meta for t in tensors_in(value)):
                    del now[key]
                    now.update({key: saved[key]} if key in saved else {})


@contextmanager
def preserved(model: Any) -> Iterator[list[tuple[Any, str]]]:
    """Afterwards the modules' and the weights' attributes are as before, but not their values.

    The list is then filled with each module or tensor that had been changed, and the attribute.
    """
    modules = list(model.modules())
    tensors = {id(weight.tensor): weight.tensor for weight in weights_of(model)}.values()
    memories = [(tensor, tensor.data, view_of(tensor)) for tensor in tensors]
    containers = [
        (owner, key, value, value.copy())
        for owner in (*modules, *tensors)
        for key, value in (("__dict__", vars(owner)), *vars(owner).items())
        if isinstance(value, dict | list | set)
    ]
    changes: list[tuple[Any, str]] = []
    try:
        yield changes
    finally:
        for owner, key, container, saved in containers:
            if not _is_unchanged(container, saved):
                keys = _changed_attributes(owner, saved) if key == "__dict__" else [key]
                changes += [(owner, each) for each in keys]
                _put_back(container, saved)
        for tensor, data, view in memories:
            if view_of(tensor) != view:
                changes.append((tensor, "data"))
                tensor.data = data
