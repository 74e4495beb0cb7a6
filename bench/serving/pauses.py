"""Takes a server that is under load through updates, with and without staging and a slow link."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from link import Link
from load import Window
from servers import Server
from trainer import Trainer

from weightsync.integrations import Deadlines, Driver, EngineReport
from weightsync.integrations.vllm import Vllm

# For the kept requests to compute their prefixes again, and for the batch to fill.
_SETTLING_SECONDS = 0.25
_DEADLINES = Deadlines(connect=20, pause=20, check=60, transfer=60)


@dataclass
class Case:
    spare: str | None
    """Its device; None for an update in place."""
    has_link: bool
    pauses: list[float] = field(default_factory=list)
    steps: list[dict[str, float]] = field(default_factory=list)
    staging: list[Window] = field(default_factory=list)
    transport: str = ""
    error: str = ""

    @property
    def title(self) -> str:
        how = {None: "In place", "cpu": "Staged on the host", "cuda": "Staged on the GPU"}
        return f"{how[self.spare]}, {'behind the link' if self.has_link else 'no network'}"


class Updater:
    def __init__(self, server: Server, trainer: Trainer, link: Link, rate: float) -> None:
        """`rate` is the link's, in bytes a second."""
        self._server, self._trainer, self._link, self._rate = server, trainer, link, rate

    def _open(self, case: Case) -> Driver:
        workers = {"apply": "atomic", "spare_device": case.spare} if case.spare else {}
        network = {}
        if case.has_link:
            workers["endpoint"] = self._link.endpoint
            # A trainer on another host would not take turns with the engine on its GPU.
            network = {
                "endpoint": "tcp://127.0.0.1:0",
                "transport": "tcp",
                "snapshot_device": "cpu",
            }
        engine = Vllm(self._server.url, pause_mode="keep")
        driver = Driver([engine], deadlines=_DEADLINES, engine_settings=workers, **network)
        if case.has_link:
            self._link.lead_to(driver.producer.endpoint)
        return driver

    def _update(self, driver: Driver, case: Case) -> tuple[float, EngineReport]:
        version, carried = self._trainer.step(), self._link.carried_bytes
        time.sleep(_SETTLING_SECONDS)
        started = time.monotonic()
        if case.spare:
            report = driver.update(version=version, wait=False).wait()
        else:
            report = driver.update(version=version)
        (worker,) = report.transfer.staged + report.transfer.committed
        case.transport = worker.transport
        if case.has_link and self._link.carried_bytes - carried < report.transfer.bytes:
            raise RuntimeError("the weights did not cross the link")
        if self._server.get("/weight_info")["weight_version"] != str(version):
            raise RuntimeError(f"the server does not name version {version}")
        return started, report.updated[0]

    def measure(self, case: Case, updates: int) -> None:
        with self._open(case) as driver:
            driver.register(self._trainer.weights)
            # The first update allocates and plans, which the link's time would only hide.
            if case.spare or not case.has_link:
                self._link.pace(0)
                self._update(driver, case)
            self._link.pace(self._rate)
            for _ in range(updates):
                started, engine = self._update(driver, case)
                case.pauses.append(engine.pause_seconds)
                case.steps.append(engine.seconds)
                if case.spare:
                    case.staging.append((started, started + engine.seconds["stage"]))
            self._trainer.verify(self._server)
