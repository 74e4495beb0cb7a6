"""Works out what a checkpoint calls the tensors that would fill a gap. Only messages use it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from weightsync._recorder.coverage import Gap

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_ENGINES_OWN = re.compile(r"\.(base_layer|routed_experts)(?=\.)")
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "w13": ["w1", "w3"],
}
_STACKED = {"w13_": ["0.gate_proj.", "0.up_proj."], "w2_": ["0.down_proj."]}


def _form(name: str) -> str:
    return _NUMBER.sub("#", name)


def _filled(form: str, numbers: Iterable[object]) -> str:
    for number in numbers:
        form = form.replace("#", str(number), 1)
    return form


def _from_other_layers(gap: Gap, writers: Mapping[str, set[str]]) -> Iterator[str]:
    own = _NUMBER.findall(gap.weight.name)
    for weight, names in writers.items():
        for name in names if _form(weight) == _form(gap.weight.name) else ():
            numbers = _NUMBER.findall(name)
            if numbers[: len(own)] == _NUMBER.findall(weight):
                yield _filled(_form(name), own + numbers[len(own) :])


def _from_same_weight(gap: Gap, fused: Mapping[str, list[str]]) -> Iterator[str]:
    """Each expert has every kind of matrix, and a fused matrix has all of its parts."""
    forms = set(map(_form, gap.writers))
    numbers = {tuple(map(int, _NUMBER.findall(name))) for name in gap.writers}
    if gap.rows and all(numbers):
        *layer, first = min(numbers)
        numbers.add((*layer, first + gap.rows[1] - gap.rows[0]))
    for form, parts in product(list(forms), fused.values()):
        if present := next((part for part in parts if f".{part}." in form), None):
            forms.update(form.replace(f".{present}.", f".{part}.") for part in parts)
    return (_filled(form, each) for form, each in product(forms, numbers))


def _renamed(name: str, writers: Mapping[str, set[str]]) -> str:
    """With the prefix that the checkpoint gives to the most closely related weight."""
    parts = name.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        prefix = ".".join(parts[:depth]) + "."
        for weight, names in writers.items():
            rest = weight[len(prefix) :]
            if weight.startswith(prefix) and (other := min(names)).endswith("." + rest):
                return other.removesuffix(rest) + name[len(prefix) :]
    return name


def _from_own_name(gap: Gap, fused: Mapping[str, list[str]]) -> list[str]:
    module, _, attribute = _ENGINES_OWN.sub("", gap.weight.name).rpartition(".")
    parent, dot, last = module.rpartition(".")
    for prefix, parts in _STACKED.items():
        if attribute.startswith(prefix):
            return [f"{module}.{part}{attribute.removeprefix(prefix)}" for part in parts]
    names = [f"{parent}{dot}{part}.{attribute}" for part in fused.get(last, [last])]
    return [name.removeprefix(".") for name in names]


def unknown_names(sent: set[str], writers: Mapping[str, set[str]]) -> list[str]:
    """Those that go nowhere, and are not just another rank's layer or expert."""
    known = {_form(name) for names in writers.values() for name in names}
    return sorted(name for name in sent if _form(name) not in known)


def missing_names(
    gap: Gap, writers: Mapping[str, set[str]], sent: set[str], fused: Mapping[str, list[str]]
) -> list[str]:
    """`writers` has the tensors that go into each weight, and `fused` the model's own fusions."""
    fused = {**_FUSED, **fused}
    found = set(_from_other_layers(gap, writers)) - sent
    if not found and gap.writers:
        found = set(_from_same_weight(gap, fused)) - sent
    elif not found:
        found = {_renamed(name, writers) for name in _from_own_name(gap, fused)} - sent
    return sorted(found)
