"""What `attach` does between a real trainer's steps, and what it refuses. No step is taken."""

import pytest
import stand_ins
import torch
from serving import PATIENCE
from trl.trainer.async_grpo_trainer import StepIntervalCallback, _TrainBeginCallback
from trl_job import make_trainer

import weightsync
from small_llama import PROMPT, greedy, small_model
from weightsync.integrations import EngineError
from weightsync.integrations.trl import attach
from weightsync.integrations.vllm import Vllm

pytestmark = pytest.mark.timeout(2 * PATIENCE)

stand_ins.install()


@pytest.fixture
def make(checkpoint, server, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_FOLDER", str(tmp_path))
    return lambda kind, **arguments: make_trainer(kind, checkpoint, server.url, **arguments)


@pytest.fixture
def trainer(make):
    trainer = make("async")
    trainer.rollout_worker = None
    yield trainer
    trainer.weight_transfer.destroy()


def fire(trainer, kind, event):
    callback = next(each for each in trainer.callback_handler.callbacks if isinstance(each, kind))
    getattr(callback, event)(trainer.args, trainer.state, trainer.control)


def begin_training(trainer):
    fire(trainer, _TrainBeginCallback, "on_train_begin")


def step_to(trainer, seed):
    trainer.model.load_state_dict(small_model(seed).state_dict(), strict=False)
    trainer.state.global_step += trainer.args.weight_sync_steps
    fire(trainer, StepIntervalCallback, "on_step_end")


def assert_serves(server, seed, version):
    """Against transformers' own greedy tokens. The cache is salted as TRL's rollouts salt it."""
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    answer = server.call(
        "/v1/completions", body | {"return_token_ids": True, "cache_salt": f"v{version}"}
    )
    assert answer["choices"][0]["token_ids"] == greedy(small_model(seed))
    assert server.get("/weight_info") == {"weight_version": str(version)}


def test_the_prefix_cache_is_reset_only_by_the_first_sync(trainer, server):
    transfer = attach(trainer, "my-run")
    begin_training(trainer)
    assert_serves(server, seed=0, version=1)
    assert "reset_cache" in transfer.report.updated[0].seconds
    step_to(trainer, seed=2)
    assert_serves(server, seed=2, version=2)
    assert "reset_cache" not in transfer.report.updated[0].seconds


def test_a_new_run_gets_no_prefix_that_an_earlier_one_cached(trainer, server):
    for seed in (5, 6):
        attach(trainer, "my-run")
        trainer.model_version = 30
        step_to(trainer, seed)
        assert_serves(server, seed, version=31)


def test_a_resumed_run_keeps_counting_after_the_transfer_is_destroyed(trainer, server):
    transfer = attach(trainer)
    trainer.model_version = 40
    begin_training(trainer)
    transfer.destroy()
    step_to(trainer, seed=3)
    assert_serves(server, seed=3, version=42)


def test_a_refused_sync_raises_and_leaves_the_server_serving(trainer, server):
    attach(trainer)
    trainer.model_version = 50
    step_to(trainer, seed=7)
    trainer.model.register_buffer("typo", torch.ones(3))
    with pytest.raises(EngineError, match="typo"):
        step_to(trainer, seed=8)
    assert_serves(server, seed=7, version=51)
    del trainer.model.typo
    step_to(trainer, seed=4)
    assert_serves(server, seed=4, version=53)


def pretend(trainer, monkeypatch, section, **values):
    info = trainer.vllm_client.get_server_info()
    info[section].update(values)
    monkeypatch.setattr(trainer.vllm_client, "get_server_info", lambda: info)


def test_tensors_that_the_server_preserves_are_not_sent(trainer, monkeypatch):
    patterns = ["tab*", "draft.*"]
    pretend(trainer, monkeypatch, "model_config", sleep_preserve_parameter_names=patterns)
    trainer.model.register_buffer("table", torch.ones(3))
    transfer = attach(trainer)
    begin_training(trainer)
    assert transfer.report.transfer.tensors == len(small_model(1).state_dict())


def test_spare_reaches_the_trainers_own_server(trainer, server):
    trainer.model.register_buffer("table", torch.ones(3))
    attach(trainer, spare="table")
    step_to(trainer, seed=9)
    assert_serves(server, seed=9, version=1)


def test_a_server_with_another_backend_is_refused(trainer, monkeypatch):
    pretend(trainer, monkeypatch, "weight_transfer_config", backend="nccl")
    attach(trainer)
    with pytest.raises(weightsync.InvalidError, match="start it with --weight-transfer-config"):
        begin_training(trainer)


def test_a_trainer_that_was_not_attached_is_told_so(make):
    with pytest.raises(weightsync.InvalidError, match=r"call .*attach\(trainer\)"):
        make("grpo").train()


def test_training_ends_with_the_driver_closed_and_can_begin_again(make):
    trainer = make("grpo", max_steps=2)
    attach(trainer, "my-run")
    for _ in range(2):
        trainer.train()
        assert "weightsync/bytes" in trainer.state.log_history[0]
        weightsync.Producer("my-run").close()


def test_mistaken_arguments_are_refused(make, server):
    trainer = make("grpo")
    with pytest.raises(weightsync.InvalidError, match="use_vllm=True"):
        attach(make("grpo", use_vllm=False))
    with pytest.raises(weightsync.InvalidError, match="make a GRPOTrainer first"):
        attach(type(trainer))
    with pytest.raises(weightsync.SettingsError, match="rank comes from the trainer"):
        attach(trainer, rank=0)
    with pytest.raises(weightsync.InvalidError, match="leave out spare="):
        attach(trainer, engines=[Vllm(server.url)], spare="table")
    with pytest.raises(weightsync.SettingsError, match="dtpye"):
        attach(trainer, dtpye="bfloat16")
