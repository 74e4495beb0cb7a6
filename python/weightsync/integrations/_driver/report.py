"""What a driver tells about an update."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from weightsync._errors import PeerError
from weightsync._report import Report


@dataclass(frozen=True)
class EngineReport:
    """How one engine fared."""

    name: str
    step: str
    """The step that failed; empty if none did."""
    reason: str
    pause_seconds: float
    """From the request to pause until it resumed, or else until the update ended."""
    seconds: dict[str, float]
    """For each step that it began."""
    is_paused: bool = False
    """Whether the driver has left it paused."""
    loader_tensors: int = 0
    """How many tensors went through the engine's own loader, on the worker that had the most."""
    why_loader: str = ""


@dataclass(frozen=True)
class DriverReport:
    """One update. On a trainer's ranks above 0 it lists no engines."""

    version: int | None
    """None if the engines were paused and resumed with no transfer."""
    stall_seconds: float
    """How long the trainer spent in the driver's calls."""
    transfer: Report | None
    """The producer's report, if the update was offered at all."""
    updated: list[EngineReport]
    failed: list[EngineReport]
    """Those that wrote nothing serve their old version, and the others stay paused."""
    base_transfer: Report | None = None
    """The producer's report of the base, if that was offered before an adapter."""


def combined(first: Report | None, second: Report | None) -> Report | None:
    """Of two offers of one version: their times, wire bytes and consumers together."""
    if first is None or second is None:
        return first or second
    added = {each.name for each in fields(Report)} - {"version", "tensors", "bytes"}
    return replace(first, **{key: getattr(first, key) + getattr(second, key) for key in added})


class EngineError(PeerError):
    """An engine refused a request, or too few engines came through an update."""

    status: int | None = None
    """From a request: the HTTP status, if there was an answer."""
    engines: DriverReport | None = None
    """From an update: how each engine fared."""
