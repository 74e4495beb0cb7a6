"""How an engine's workers tell the doctor whether some tensors would load.

It takes no consumer and a recorder of its own, so a trainer that is connected notices nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from weightsync._consumer.update import TensorInfo
from weightsync._errors import reason_for_peer
from weightsync._recorder import messages
from weightsync.integrations._models import without_others_experts

if TYPE_CHECKING:
    from weightsync._recorder.recorder import Recorder


class Finding(NamedTuple):
    """Of one worker."""

    refusal: str
    unused: Sequence[str] = ()
    read_in_part: Sequence[str] = ()
    weights: Sequence[str] = ()


def inspect(
    make_recorder: Callable[[], Recorder],
    rows: Iterable[Sequence[Any]],
    has_all_experts: bool = True,
) -> Finding:
    """`rows` have a name, a dtype and a shape. It never raises, since the other workers wait."""
    from weightsync._recorder.model_state import weights_of

    try:
        tensors = tuple(TensorInfo(name, dtype, tuple(shape)) for name, dtype, shape in rows)
        recorder = make_recorder()
        recording = recorder._record(tensors)
        recorder._check_full(recording)
        names, indices = [each.name for each in tensors], recorder._unused
        if not has_all_experts:
            indices = without_others_experts(indices, names)
        unused = [names[index] for index in indices]
        weights = [weight.name for weight in weights_of(recorder.model)]
    except Exception as error:
        return Finding(reason_for_peer(error).decode() or type(error).__name__)
    return Finding("", unused, list(recording.read_in_part), weights)


def refusal_of(findings: Sequence[Finding]) -> str:
    """What a driver's check would say of these workers; empty if it would pass."""
    if refusals := [each.refusal for each in findings if each.refusal]:
        return min(refusals, key=len)
    first = findings[0]
    shared = set(first.unused).intersection(*(each.unused for each in findings))
    names = [name for name in first.unused if name in shared]
    if not names:
        return ""
    return str(messages.unused(names, names[0] in first.read_in_part, first.weights))
