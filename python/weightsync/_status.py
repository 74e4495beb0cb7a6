"""What a producer knows of its consumers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    from weightsync._native import RawOverview, RawStatus

# Each in the order of its enum in the library.
Connection = Literal["connected", "silent", "lost"]
State = Literal["empty", "ready", "updating", "dirty"]
Step = Literal["none", "offered", "checked", "reading", "committed", "failed"]

STATES: tuple[State, ...] = get_args(State)
_CONNECTIONS: tuple[Connection, ...] = get_args(Connection)
_STEPS: tuple[Step, ...] = get_args(Step)


class ConsumerStatus(NamedTuple):
    """One consumer, as the producer last heard from it."""

    id: int
    """Random, and the same for as long as the consumer is open."""
    name: str
    connection: Connection
    state: State
    """It is also "updating" from an abort until the consumer's answer to that."""
    version: int | None
    """None in any state but "ready"."""
    step: Step
    """Its part in the open update; "none" between updates."""
    error: str
    """Why it last missed an update; empty if it never did."""


def make_status(raw: RawStatus) -> ConsumerStatus:
    identity, name, connection, state, version, step, error = raw
    held = version if STATES[state] == "ready" else None
    return ConsumerStatus(
        identity, name, _CONNECTIONS[connection], STATES[state], held, _STEPS[step], error
    )


class Row(NamedTuple):
    """One consumer, as `weightsync status` lists it."""

    name: str
    relay: str
    """Empty unless it is behind one."""
    replica: str
    connection: str
    state: str
    transport: str
    version: int
    """If it is ready."""
    lag_versions: int
    lag_seconds: float


class Totals(NamedTuple):
    """What the producer's updates have added up to since it opened."""

    updates: dict[str, int]
    """By result."""
    failures: dict[str, int]
    """By step."""
    sync_phase_seconds: dict[str, float]
    tensor_bytes: int
    wire_bytes: int
    sync_buckets: bytes
    """A uint64 for each bucket of the histogram."""
    seconds_since_update: float


class Overview(NamedTuple):
    """What `weightsync status` would be told."""

    versions_published: int
    version: int
    consumers_required: int
    rows: list[Row]
    totals: Totals


def make_overview(raw: RawOverview | None) -> Overview | None:
    if raw is None:
        return None
    return Overview(*raw[:3], [Row(*row) for row in raw[3]], Totals(*raw[4]))
