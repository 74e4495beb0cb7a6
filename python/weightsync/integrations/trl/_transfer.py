"""One rank's driver, which is open while its trainer trains."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from weightsync._errors import InvalidError
from weightsync.integrations._driver.deadlines import Deadlines
from weightsync.integrations._driver.driver import Driver
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.report import DriverReport
from weightsync.integrations.trl._colocated import ColocatedDriver, ColocatedVllm
from weightsync.integrations.vllm import Vllm


def generator_of(trainer: Any) -> Any:
    """What holds the trainer's `llm`, or on the main rank its `vllm_client`."""
    return getattr(trainer, "vllm_generation", trainer)


def _server_of(trainer: Any, patterns: dict[str, Any]) -> list[Engine]:
    client = getattr(generator_of(trainer), "vllm_client", None)
    if client is None:
        return []
    url = getattr(client, "server_url", None) or client.base_url
    return [Vllm(url, pause_mode="keep", **patterns)]


def _refuse(reason: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise InvalidError(f"leave out {name}=, since {reason}")


class WeightTransfer:
    """Takes a trainer's engines through each sync.

    `ignore` and `spare` are as for `Vllm`, and apply to the trainer's own vLLM, which is the engine
    by default. The other arguments after `trainer` are a `Driver`'s.
    """

    def __init__(
        self,
        trainer: Any,
        endpoint: str | None = None,
        *,
        engines: Iterable[Engine] | None = None,
        deadlines: Deadlines | None = None,
        **options: Any,
    ) -> None:
        patterns = {key: options.pop(key) for key in options.keys() & {"ignore", "spare"}}
        self._trainer = trainer
        self._options = {"endpoint": endpoint, **options}
        self._deadlines = deadlines
        self._engines: list[Engine] | ColocatedVllm
        if (llm := getattr(generator_of(trainer), "llm", None)) is not None:
            _refuse("vLLM is colocated", engines=engines, deadlines=deadlines)
            _refuse("vLLM is colocated", required=options.get("required"))
            self._engines = ColocatedVllm(llm, patterns)
        elif engines is None:
            self._engines = _server_of(trainer, patterns)
        else:
            _refuse("each of the engines takes its own", **patterns)
            self._engines = list(engines)
        self._driver: Driver | ColocatedDriver | None = None
        self.report: DriverReport | None = None
        """Of the last sync that enough engines came through."""

    @property
    def driver(self) -> Any:
        """It opens on use, and closes after every `train`."""
        if self._driver is None:
            if isinstance(self._engines, ColocatedVllm):
                self._driver = ColocatedDriver(self._engines, **self._options)
            else:
                self._driver = Driver(self._engines, deadlines=self._deadlines, **self._options)
        return self._driver

    def destroy(self) -> None:
        if self._driver is not None:
            self._driver.close()
            self._driver = None

    # ---- The steps of an asynchronous trainer ----

    def init_weight_transfer(self) -> None:
        self._trainer.vllm_client.wait_for_server_ready()

    def pause(self) -> None:
        self.driver.pause()

    def send_weights(self, iterator: Any) -> None:
        """None sends the registered model.

        An engine's failure is raised by `resume`, which lets the other engines go on first.
        """
        self.driver.transfer(iterator, version=self._trainer.model_version)

    def resume(self) -> None:
        """TRL salts the prefix cache with the version, so only an earlier run's must be reset."""
        self.report = report = self.driver.resume()
        if self._deadlines is None and not report.failed:
            self.driver.deadlines = Deadlines(reset_cache=None)
