"""One rank's part in each of a trainer's syncs."""

from __future__ import annotations

import time
from collections import defaultdict
from statistics import fmean
from typing import Any

from weightsync._errors import InvalidError
from weightsync.integrations.trl._colocated import ColocatedVllm
from weightsync.integrations.trl._constructors import has_our_backend
from weightsync.integrations.trl._ranks import place_of, together
from weightsync.integrations.trl._transfer import WeightTransfer, generator_of
from weightsync.sources._choose import source_without


class Sync:
    """Every rank makes one, and calls it at the same times."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer = trainer
        self._has_own_engine = options.get("engines") is None
        place = place_of(trainer, getattr(generator_of(trainer), "llm", None), options)
        self.transfer = WeightTransfer(trainer, **(options | place)) if place else None
        """None on a rank that sends nothing."""
        self._preserved: list[str] | None = None
        self._registered: tuple[Any, Any] = None, None
        """The driver, and the model that it has."""
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def _ask_server(self) -> list[str]:
        """Gives the names that vLLM keeps across updates, which can be far larger than the rest."""
        client = getattr(generator_of(self._trainer), "vllm_client", None)
        if client is None:
            return []
        info = client.get_server_info()
        if self._has_own_engine and not has_our_backend(info):
            raise InvalidError(
                "the trainer's vLLM server has not got weightsync's backend; start it with "
                """--weight-transfer-config '{"backend": "weightsync"}'"""
            )
        return list(info["model_config"].get("sleep_preserve_parameter_names") or [])

    def _prepare(self) -> None:
        if self.transfer is None:
            return
        driver, model = self.transfer.driver, self._trainer.model
        if self._registered != (driver, model):
            driver.register(source_without(model, tuple(self._preserved or ())))
            driver.connect()
            self._registered = driver, model
        if isinstance(self.transfer._engines, ColocatedVllm):
            self.transfer._engines.begin()

    def _begin(self, version: int) -> int:
        """Waits for all ranks, so that no engine waits for one. Gives the main rank's `version`."""

        def prepare() -> int:
            self._prepare()
            return version

        if self._preserved is None:
            self._preserved = together(self._ask_server)[0]
        return together(prepare)[0]

    def before_generating(self) -> None:
        """For a trainer that generates between its steps."""
        started = time.perf_counter()
        version = self._begin(self._trainer.state.global_step)

        def update() -> None:
            if self.transfer is not None:
                self.transfer.report = self.transfer.driver.update(version=version)

        together(update)
        self._note(time.perf_counter() - started)

    def while_generating(self, started: float) -> tuple[float, float, float]:
        """For an asynchronous trainer. It wants the ends of a pause, a barrier and a transfer."""
        trainer, transfer = self._trainer, self.transfer
        # Only the main rank restores the version from a checkpoint.
        version = self._begin(trainer.model_version) + 1
        met = time.time()

        def update() -> tuple[float, float, float]:
            if transfer is None:
                return started, met, met
            transfer.pause()
            # From here on requests are salted for the new weights, and none runs on the old.
            trainer.model_version = version
            if trainer.rollout_worker:
                trainer.rollout_worker.update_model_version(version)
            paused = time.time()
            transfer.send_weights(None)
            sent = time.time()
            transfer.resume()
            return started + paused - met, paused, sent

        marks = together(update)[int(trainer.accelerator.process_index)]
        self._note(time.time() - started)
        return marks

    def _note(self, seconds: float) -> None:
        report = self.transfer and self.transfer.report
        if report and report.transfer:
            pauses = (each.pause_seconds for each in report.updated + report.failed)
            self._metrics["seconds"].append(seconds)
            self._metrics["pause_seconds"].append(max(pauses, default=0.0))
            self._metrics["bytes"].append(report.transfer.bytes)
            self._metrics["wire_bytes"].append(report.transfer.wire_bytes)

    def take_metrics(self) -> dict[str, float]:
        """The means over the syncs since the last call."""
        means = {f"weightsync/{name}": fmean(values) for name, values in self._metrics.items()}
        self._metrics.clear()
        return means

    def close(self) -> None:
        self._registered = None, None
        if self.transfer is not None:
            self.transfer.destroy()
