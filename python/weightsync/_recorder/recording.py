"""What an engine's loader does with one list of tensors, as copies that can be replayed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from weightsync._consumer.update import TensorInfo
from weightsync._errors import MismatchError
from weightsync._recorder import messages
from weightsync._recorder.coverage import Gap, Need, find_gaps
from weightsync._recorder.dry_run import Loader, dry_run
from weightsync._recorder.missing_names import missing_names, unknown_names
from weightsync._recorder.model_state import Weight, weights_of
from weightsync._recorder.origins import Copy
from weightsync._recorder.strides import Ranges, View, storage_of, view_of
from weightsync._recorder.tracer import Trace

# Naming a gap searches the whole model.
_MOST_GAPS_NAMED = 16

_DryRun = Callable[[Sequence[TensorInfo]], Trace]


@dataclass
class Recording:
    """Its views are of `layouts`, which say only where each weight was during the dry run."""

    tensors: Sequence[TensorInfo]
    copies: list[Copy]
    """Of the tensors that need no loader."""
    fills: list[tuple[View, Any]]
    loaded: dict[str, str]
    """The tensors that do need it, each with what it does to them."""
    calls_loader: bool
    """It may have work to do even with no tensors."""
    tied: dict[str, str]
    """Tensors that must equal others, since the engine keeps one copy."""
    unused: list[int]
    """The indices of the tensors whose last element this worker does not read."""
    read_in_part: set[str]
    """Of those, the ones that it reads some of."""
    layouts: list[tuple[Weight, View]]
    """The weights that are written."""
    consulted: set[int]
    """The storages whose values steered the loader, less those that it writes."""
    gaps: list[Gap]
    refusal: str
    """Names the gaps, if there are any."""


def _find_ties(
    trace: Trace, tensors: Sequence[TensorInfo], weights: list[Weight], embedding: Any
) -> dict[str, str]:
    """A loader passes over a tied head, or loads it on top of the embedding."""
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    writes: dict[str, set[Any]] = defaultdict(set)
    for name, start, target in trace.copies:
        writes[name].add((start, target))
    homes = {weight.name: storage_of(weight.tensor) for weight in weights}
    if embedding is not None:
        outside_layers = (name for name in shapes if not any(map(str.isdigit, name.split("."))))
        homes = dict.fromkeys(outside_layers, storage_of(embedding)) | homes
    tied: dict[str, str] = {}
    for name in reversed(shapes):
        others = trace.writers.get(homes.get(name, 0), set()) - {name} - tied.keys()
        if len(others) == 1 and name not in trace.reasons:
            (other,) = others
            if shapes[other] == shapes[name] and writes[name] <= writes[other]:
                tied[name] = other
    return tied


def _overlapping(trace: Trace, copies: list[Copy]) -> set[str]:
    """Replayed copies land in any order, and the loader's do not."""
    writes: dict[int, list[tuple[View, frozenset[str]]]] = defaultdict(list)
    for copy in copies:
        writes[copy.target.storage].append((copy.target, frozenset([copy.name])))
    for view, origin in trace.computed:
        if origin.names:
            writes[view.storage].append((view, origin.names))
    for view in {view for view, _ in trace.fills}:
        writes[view.storage].append((view, frozenset()))
    found: set[str] = set()
    for rows in writes.values():
        if len(rows) > 1:
            found.update(*(rows[i][1] for i in Ranges([view for view, _ in rows]).overlapping()))
    return found


def _repeated(tensors: Sequence[TensorInfo], copies: list[Copy]) -> set[str]:
    """`apply` takes a name's shards in one dtype, and the whole of it only once."""
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    wholes = Counter(name for name, _, target in copies if target.shape == shapes[name])
    dtypes = Counter(name for name, _ in {(copy.name, copy.target.dtype) for copy in copies})
    return {name for name, count in (wholes | dtypes).items() if count > 1}


def _effects(trace: Trace, written: set[int]) -> Counter[Any]:
    """Reading what no checkpoint fills is no effect."""
    return Counter(
        {
            effect: count
            for effect, count in trace.effects.items()
            if effect[0] != "reads it back" or effect[1].storage in written
        }
    )


def _choose_for_loader(
    run: _DryRun, tensors: Sequence[TensorInfo], whole: Trace, loaded: dict[str, str]
) -> dict[str, str]:
    """Adds to `loaded` until the loader, given only those, does all but the others' copies."""
    wanted = _effects(whole, set(whole.writers))
    why = "needs all tensors in one call"
    while wanted or loaded:
        try:
            some = run([tensor for tensor in tensors if tensor.name in loaded])
        except MismatchError:
            break
        done = _effects(some, set(whole.writers))
        is_alike = {*some.copies} == {copy for copy in whole.copies if copy.name in loaded}
        if not is_alike or not {*some.fills} <= {*whole.fills}:
            break
        if done == wanted:
            return loaded
        before = len(loaded)
        for effect in wanted - done:
            why = effect[0]
            for storage in whole.causes[effect]:
                loaded = dict.fromkeys(whole.writers.get(storage, ()), why) | loaded
        if len(loaded) == before:
            break
    else:
        return loaded
    return dict.fromkeys((tensor.name for tensor in tensors), why) | loaded


def _find_unused(tensors: Sequence[TensorInfo], trace: Trace, tied: dict[str, str]) -> list[int]:
    """A loader takes the first rows of a tensor that is too large, and says nothing."""
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    used = {*trace.ends, *tied}
    for name, start, target in trace.copies:
        if tuple(map(sum, zip(start, target.shape, strict=True))) == shapes[name]:
            used.add(name)
    return [i for i, each in enumerate(tensors) if each.name not in used and 0 not in each.shape]


def _refusal(model: Any, gaps: list[Gap], writers: dict[str, set[str]], sent: set[str]) -> str:
    fused = getattr(model, "packed_modules_mapping", None) or {}
    found = (missing_names(gap, writers, sent, fused) for gap in gaps[:_MOST_GAPS_NAMED])
    missing = list(dict.fromkeys(name for names in found for name in names))
    unwritten = [gap.weight.name for gap in gaps]
    return messages.gaps(unwritten, missing, unknown_names(sent, writers), uses_any=bool(writers))


def record(
    model: Any,
    load: Loader,
    tensors: Sequence[TensorInfo],
    need: Callable[[Weight], Need],
    embedding: Any,
    notes: Container[str],
) -> Recording:
    """`embedding` is the weight that the model also uses as its head, or None."""
    run = partial(dry_run, model, load, notes=notes)
    trace = run(tensors)
    weights = weights_of(model)
    tied = _find_ties(trace, tensors, weights, embedding)
    copies = [copy for copy in dict.fromkeys(trace.copies) if copy.name not in tied]
    loaded = dict.fromkeys(_overlapping(trace, copies), "writes over it")
    loaded |= dict.fromkeys(_repeated(tensors, copies), "copies it twice") | trace.reasons
    if trace.rests_on_guess:
        loaded = dict.fromkeys((each.name for each in tensors), "acts on values") | loaded
    loaded = _choose_for_loader(run, tensors, trace, loaded)
    loaded |= {name: loaded[other] for name, other in tied.items() if other in loaded}
    copies += [
        c._replace(name=name) for name, other in tied.items() for c in copies if c.name == other
    ]

    views = [(weight, view_of(weight.tensor)) for weight in weights]
    writers = {w.name: trace.writers[v.storage] for w, v in views if v.storage in trace.writers}
    written = {*trace.writers, *(view.storage for view, _ in trace.fills)}
    unused = _find_unused(tensors, trace, tied)
    read = {*trace.reasons, *(copy.name for copy in copies)}
    gaps = list(find_gaps(trace, weights, need))
    return Recording(
        tensors=tensors,
        copies=[copy for copy in copies if copy.name not in loaded],
        fills=[] if trace.rests_on_guess else trace.fills,
        loaded=loaded,
        calls_loader=bool(loaded or _effects(trace, set(trace.writers))),
        tied=tied,
        unused=unused,
        read_in_part={tensors[index].name for index in unused} & read,
        layouts=[(weight, view) for weight, view in views if view.storage in written],
        consulted=trace.consulted - written,
        gaps=gaps,
        refusal=_refusal(model, gaps, writers, {each.name for each in tensors}) if gaps else "",
    )
