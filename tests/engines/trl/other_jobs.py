"""Jobs with another trainer, an engine that sleeps, or a fault. Each runs on every rank."""

import os
import socket
from unittest import mock

import pytest
import torch
from trl import DistillationConfig, DistillationTrainer
from trl_job import (
    common_arguments,
    engine_arguments,
    gap,
    logs_of,
    make_trainer,
    prompts,
    watch,
)

import weightsync
from small_llama import small_model
from weightsync.integrations.trl import attach


def train_with_sleep(checkpoint):
    """An evaluation after each step makes the engine wake twice with the same version."""
    arguments = {"vllm_enable_sleep_mode": True, "per_device_eval_batch_size": 4}
    trainer = make_trainer("grpo", checkpoint, **arguments)
    trainer.eval_dataset = prompts().select([0])
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 1
    attach(trainer)
    trainer.train()
    return trainer.state.log_history


def train_without_attach(checkpoint):
    trainer = make_trainer("grpo", checkpoint)
    gaps = watch(trainer, None, trainer.vllm_generation, "sync_weights")
    trainer.train()
    return gaps


def distil(checkpoint, url):
    arguments = common_arguments() | engine_arguments(url)
    config = DistillationConfig(**arguments, max_completion_length=4, vllm_max_model_length=128)
    trainer = DistillationTrainer(checkpoint, small_model(1), config, prompts())
    transfer = attach(trainer)
    gaps = watch(trainer, url, trainer.vllm_generation, "sync_weights")
    trainer.train()
    return {"gaps": gaps, "logs": logs_of(trainer), "report": transfer.report}


def train_online_dpo(checkpoint, url=None, sleeps=False):
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    config = OnlineDPOConfig(
        **common_arguments() | engine_arguments(url),
        max_length=64,
        max_new_tokens=4,
        gradient_accumulation_steps=2,
        vllm_enable_sleep_mode=sleeps,
    )

    def reward(completions, **_):
        return [float(len(str(each))) for each in completions]

    # It asks for the number of its GPU, for the NCCL group that is not opened.
    with mock.patch("torch.cuda.current_device"):
        trainer = OnlineDPOTrainer(checkpoint, None, reward, config, train_dataset=prompts())
    transfer = attach(trainer)
    if sleeps:
        sleep, gaps = trainer.llm.sleep, []
        trainer.llm.sleep = lambda level: (gaps.append(gap(trainer)), sleep(level))
    else:
        gaps = watch(trainer, url, trainer, "_move_model_to_vllm")
    trainer.train()
    return {"gaps": gaps, "logs": logs_of(trainer), "report": transfer.report}


def failure_of(call):
    with pytest.raises(weightsync.Error) as caught:
        call()
    return str(caught.value)


def step(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)


def fail_on_one_rank(checkpoint, url, rank, tensor, **arguments):
    """Gives the error, and the engine's gaps to the trainer before, at and after the failure."""
    trainer = make_trainer("grpo", checkpoint, url, **arguments)
    # A rank that waited for these would outlast the test.
    attach(trainer, timeout="2h", accept_timeout="2h")
    sync, is_faulty = trainer.vllm_generation.sync_weights, os.getenv("RANK", "0") == str(rank)
    sync()
    if is_faulty:
        trainer.model.register_buffer("typo", tensor())
    error = failure_of(sync)
    gaps = [gap(trainer, url)]
    if is_faulty:
        del trainer.model.typo
    step(trainer.model)
    sync()
    return error, [*gaps, gap(trainer, url)]


def unknown_tensor():
    return torch.ones(3)


def tensor_without_data():
    return torch.ones(3, device="meta")


def fail_after_writing(checkpoint):
    trainer = make_trainer("grpo", checkpoint)
    attach(trainer)
    sync = trainer.vllm_generation.sync_weights
    step(trainer.model)
    finish = "vllm.model_executor.model_loader.reload.finish_reload"
    with mock.patch(finish, side_effect=MemoryError("no room to repack")):
        error = failure_of(sync)
    refusal = failure_of(lambda: gap(trainer))
    sync()
    return error, refusal, gap(trainer)


def attach_on_two_hosts(checkpoint, **arguments):
    trainer = make_trainer("grpo", checkpoint, **arguments)
    with mock.patch.object(socket, "gethostname", return_value=f"host-{os.environ['RANK']}"):
        try:
            attach(trainer)
        except weightsync.SettingsError as error:
            return str(error)
    return ""


def attach_to_colocated_with(checkpoint, **options):
    return failure_of(lambda: attach(make_trainer("grpo", checkpoint), **options))


def make_before_import(checkpoint):
    with mock.patch("weightsync.integrations.trl._constructors.release_refusal"):
        trainer = make_trainer("grpo", checkpoint)
    return failure_of(lambda: attach(trainer))
