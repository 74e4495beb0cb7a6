"""A Megatron model through a driver, into a server that holds whole tensors."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from checkpoints import random_checkpoint, small_config
from loading import load
from megatron_models import build
from ranks import assert_equal, on_ranks, place
from training import Trainer

from engine_server import Server
from weightsync import Error, InvalidError, Producer, sources
from weightsync.integrations import Driver

CONFIG = small_config("qwen3_moe", num_hidden_layers=2)
WEIGHTS = random_checkpoint(CONFIG, 1)


@contextmanager
def engines_that_end_with(expected):
    """Only rank 0 has one."""
    if dist.get_rank():
        yield []
        return
    server = Server("engine")
    server.weights = [{name: torch.zeros_like(each) for name, each in expected.items()}]
    try:
        yield [server.engine]
    finally:
        server.stop()
    assert_equal(server.weights[0], expected)


def test_a_dtype_that_would_round_one_stages_router_bias_is_refused_on_all_ranks():
    config = small_config("deepseek_v3", num_hidden_layers=2)
    weights, bias = random_checkpoint(config, 1), "model.layers.1.mlp.gate.e_score_correction_bias"
    expected = {name: each.bfloat16() for name, each in weights.items()} | {bias: weights[bias]}
    remedy = "model.layers.*.mlp.gate.e_score_correction_bias"

    def job():
        source = sources.megatron(load(build(config, pp=2), weights), config)
        with engines_that_end_with(expected) as engines:
            with Driver(engines, dtype="bfloat16", **place()) as driver:
                driver.register(source)
                with pytest.raises(Error, match=f"would round {bias}") as refusal:
                    driver.update(version=1)
            assert f'add "{remedy}" to keep_dtype' in str(refusal.value)
            dist.barrier()
            with Driver(engines, dtype="bfloat16", keep_dtype=remedy, **place()) as driver:
                driver.update(source, version=1)

    on_ranks(2, job)


@pytest.mark.parametrize("tp", [1, 2])
def test_one_data_parallel_copy_is_refused_while_the_others_must_gather_with_it(endpoint, tp):
    expected = {name: each.bfloat16() for name, each in WEIGHTS.items()}

    def job():
        trainer = Trainer(CONFIG, WEIGHTS, overlaps=True, tp=tp)
        source = sources.megatron(trainer.model, CONFIG)
        own = {"rank": dist.get_rank(), "world_size": tp}
        if dist.get_rank() < tp:
            with Driver([], endpoint, required=0, **own) as driver:
                with pytest.raises(InvalidError, match=f"{2 * tp} ranks must gather"):
                    driver.register(source)
                with pytest.raises(Error, match="start_param_sync"):
                    driver.update(source, version=1)
        if dist.get_rank() == 0:
            with Producer(endpoint) as alone, pytest.raises(InvalidError, match="world_size 1;"):
                alone.publish(source, version=1)
        dist.barrier()
        trainer.model.start_param_sync(force_sync=True)
        if dist.get_rank() < tp:
            with (
                engines_that_end_with(expected) as engines,
                Driver(engines, endpoint, **own) as driver,
            ):
                driver.update(source, version=1)

    on_ranks(2 * tp, job)


def test_chunks_need_their_config_and_from_model_takes_it():
    def job():
        chunks = load(build(CONFIG, pp=2), WEIGHTS)
        with pytest.raises(InvalidError, match="leave tensors out with rules="):
            sources.from_model(chunks, config=CONFIG, ignore="lm_head.*")
        with engines_that_end_with(WEIGHTS) as engines, Driver(engines, **place()) as driver:
            for model in (chunks, chunks[0]):
                with pytest.raises(Error, match=r"pass sources\.megatron\(model, config\)"):
                    driver.update(model, version=1)
            driver.update(sources.from_model(chunks, config=CONFIG), version=1)

    on_ranks(2, job)
