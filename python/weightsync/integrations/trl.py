"""TRL: the `weight_transfer` object of its asynchronous trainers. This does not import TRL."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from weightsync._errors import InvalidError
from weightsync._tensors.values import Tensor
from weightsync.integrations._driver.deadlines import Deadlines
from weightsync.integrations._driver.driver import Driver
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.report import DriverReport
from weightsync.integrations.vllm import Vllm

__all__ = ["WeightTransfer", "attach"]


class WeightTransfer:
    """Takes a trainer's engines through each sync. Only its main process has one.

    The arguments after `trainer` are a `Driver`'s. By default the engine is the trainer's vLLM
    server, treated as TRL treats it: requests in flight are kept, and so is the prefix cache, which
    TRL salts with the version. The first sync resets it, as an earlier run used the same versions.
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
        if engines is None:
            engines = [Vllm(trainer.vllm_client.server_url, pause_mode="keep")]
        self._trainer = trainer
        self._arguments = list(engines), endpoint
        self._options = {"deadlines": deadlines, **options}
        self._preserved: list[str] = []
        self._driver: Driver | None = None
        self.report: DriverReport | None = None
        """Of the last sync that enough engines came through."""

    @property
    def driver(self) -> Driver:
        """It opens on use, since TRL initialises only once but destroys after every `train`."""
        if self._driver is None:
            self._driver = Driver(*self._arguments, **self._options)
        return self._driver

    def init_weight_transfer(self) -> None:
        server = self._trainer.vllm_client
        server.wait_for_server_ready()
        # vLLM keeps these across updates, and they can be far larger than the rest.
        config = server.get_server_info()["model_config"]
        self._preserved = config.get("sleep_preserve_parameter_names") or []
        self.driver.connect()

    def pause(self) -> None:
        self.driver.pause()

    def send_weights(self, iterator: Iterable[tuple[str, Tensor]]) -> None:
        """An engine's failure is raised by `resume`, which lets the other engines go on first."""

        def unless_preserved(name: str, tensor: Tensor) -> Tensor | None:
            return None if any(fnmatchcase(name, each) for each in self._preserved) else tensor

        self.driver.transfer(
            iterator,
            version=self._trainer.model_version,
            transform=unless_preserved if self._preserved else None,
        )

    def resume(self) -> None:
        self.report = self.driver.resume()
        if self._options["deadlines"] is None and not self.report.failed:
            self.driver.deadlines = Deadlines(reset_cache=None)

    def destroy(self) -> None:
        if self._driver is not None:
            self._driver.close()
            self._driver = None


def attach(trainer: Any, endpoint: str | None = None, **options: Any) -> WeightTransfer | None:
    """Makes `trainer` sync through weightsync. Call it on every rank, before `train`.

    The arguments are `WeightTransfer`'s. It gives None where TRL sends no weights: on ranks other
    than the main one, and when it syncs only a LoRA adapter, which goes by a file.
    """
    if not hasattr(trainer, "weight_transfer"):
        raise InvalidError(
            f"a {type(trainer).__name__} has no weight_transfer; pass an AsyncGRPOTrainer"
        )
    if trainer.weight_transfer is None:
        return None
    transfer = WeightTransfer(trainer, endpoint, **options)
    trainer.weight_transfer.destroy()
    trainer.weight_transfer = transfer
    return transfer
