"""Where each kind of trainer calls the sync. TRL has no hook, so its methods are replaced."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from weightsync._errors import InvalidError
from weightsync.integrations.trl._sync import Sync
from weightsync.integrations.trl._transfer import WeightTransfer


def _into_asynchronous(trainer: Any, sync: Sync) -> None:
    trainer._sync_weight_merged = sync.while_generating
    if trainer.accelerator.is_main_process:
        trainer.weight_transfer.destroy()
        trainer.weight_transfer = sync.transfer


def _into_generation(trainer: Any, sync: Sync) -> None:
    """GRPOTrainer, RLOOTrainer and the trainers for distillation share a `VLLMGeneration`."""

    def sync_weights() -> None:
        sync.before_generating()
        trainer.vllm_generation._llm_weights_sleeping = False

    trainer.vllm_generation.sync_weights = sync_weights


def _into_online_dpo(trainer: Any, sync: Sync) -> None:
    trainer._move_model_to_vllm = sync.before_generating
    generate = trainer._generate_vllm_colocate

    def generate_after_sleep(*args: Any, **kwargs: Any) -> Any:
        """It discards the weights after every batch, but would sync only once in a step."""
        trainer._last_loaded_step = -1
        return generate(*args, **kwargs)

    if trainer.args.vllm_enable_sleep_mode:
        trainer._generate_vllm_colocate = generate_after_sleep


def _way_into(trainer: Any) -> Callable[[Any, Sync], None]:
    if isinstance(trainer, type):
        raise InvalidError(f"attach takes a trainer, not a class; make a {trainer.__name__} first")
    if hasattr(trainer, "_sync_weight_merged"):
        return _into_asynchronous
    if getattr(trainer, "vllm_generation", None) is not None:
        return _into_generation
    if hasattr(trainer, "_move_model_to_vllm") and trainer.use_vllm:
        return _into_online_dpo
    raise InvalidError(
        f"this {type(trainer).__name__} has no vLLM to sync; pass an AsyncGRPOTrainer, or an "
        "online trainer such as GRPOTrainer with use_vllm=True"
    )


def _wrap_train_and_log(trainer: Any) -> None:
    train, log = trainer.train, trainer.log

    @wraps(train)
    def train_and_close(*args: Any, **kwargs: Any) -> Any:
        """An open driver would keep the model's memory, and the engine a mapping of it."""
        try:
            return train(*args, **kwargs)
        finally:
            trainer._weightsync.close()

    @wraps(log)
    def log_with_syncs(logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if trainer.model.training:
            logs.update(trainer._weightsync.take_metrics())
        return log(logs, *args, **kwargs)

    trainer.train, trainer.log = train_and_close, log_with_syncs


def take_over(trainer: Any, options: dict[str, Any]) -> WeightTransfer | None:
    """A second call replaces the first."""
    way_in = _way_into(trainer)
    if getattr(trainer, "_lora_sync", False):
        return None
    sync = Sync(trainer, options)
    if hasattr(trainer, "_weightsync"):
        trainer._weightsync.close()
    else:
        _wrap_train_and_log(trainer)
    trainer._weightsync = sync
    way_in(trainer, sync)
    return sync.transfer if trainer.accelerator.is_main_process else None
