"""Servers that start with dummy weights must come to hold and answer just as a cold load does."""

import re

import pytest
import torch
from servers import START_SECONDS
from setups import COLD_SEED, MOE, OTHER_SEED, SETUPS
from state import assert_holds, assert_holds_nothing_of, state_of

from weightsync.integrations import Deadlines, Driver, EngineError
from weightsync.integrations.vllm import Vllm

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3 * START_SECONDS)]


def on(*names):
    return pytest.mark.parametrize("name", names)


def driver_of(server, *endpoint, **settings):
    return Driver([Vllm(server.url)], *endpoint, **settings)


def follow(server, cold, name, update):
    """Goes to the cold load's weights, away and back, and gives the workers' last reports."""
    for version, seed in enumerate([COLD_SEED, OTHER_SEED, COLD_SEED], 1):
        report = update(SETUPS[name].weights(seed), version=version)
        (assert_holds if seed == COLD_SEED else assert_holds_nothing_of)(server, cold)
        assert server.get("/weight_info")["weight_version"] == str(version)
    assert len(report.transfer.committed) == SETUPS[name].workers
    return report.transfer.committed


def assert_replayed(workers):
    assert {(each.loader_tensors, each.why_loader) for each in workers} == {(0, "")}


def assert_refused_for_lack_of(missing, driver, server, name):
    server.post("/reset_prefix_cache")
    before, version = state_of(server), server.get("/weight_info")
    weights = SETUPS[name].weights(OTHER_SEED)
    del weights[missing]
    with pytest.raises(EngineError, match=re.escape(missing)):
        driver.update(weights, version=100)
    assert server.get("/is_paused") == {"is_paused": False}
    assert server.get("/weight_info") == version
    # A cached prefix takes other kernels, whose last bits may differ.
    server.post("/reset_prefix_cache")
    assert_holds(server, before)


@on("dense", "tied", "moe")
def test_a_replayed_update_equals_a_cold_load(server, cold, name):
    with driver_of(server) as driver:
        assert_replayed(follow(server, cold, name, driver.update))


@on("dense")
def test_a_registered_model_is_read_in_place(server, cold, name):
    model = SETUPS[name].weights(OTHER_SEED)

    def update(weights, version):
        for key, tensor in model.items():
            tensor.copy_(weights[key])
        return driver.update(version=version)

    with driver_of(server) as driver:
        driver.register(model)
        workers = follow(server, cold, name, update)
    assert [each.transport for each in workers] == ["cuda-direct"]
    assert_replayed(workers)


@on("dense")
def test_an_iterator_is_replayed_once_its_tensors_are_known(server, cold, name):
    def update(weights, version):
        return driver.update(iter(weights.items()), version=version)

    with driver_of(server) as driver:
        assert_replayed(follow(server, cold, name, update))


@on("dense")
def test_a_small_change_over_tcp_arrives_as_a_delta(server, cold, name):
    weights = SETUPS[name].weights(COLD_SEED)
    nearby = {key: tensor.clone() for key, tensor in weights.items()}
    for tensor in nearby.values():
        tensor.view(-1)[::200] += 1
    settings = {"transport": "tcp", "security": "none", "delta": True}
    with driver_of(server, "tcp://127.0.0.1:0", **settings) as driver:
        full = driver.update(nearby, version=1).transfer
        assert_holds_nothing_of(server, cold)
        delta = driver.update(weights, version=2).transfer
    assert_holds(server, cold)
    assert [(each.transport, each.why_full) for each in delta.committed] == [("tcp", "")]
    assert 0 < delta.wire_bytes < full.wire_bytes / 10


@on("moe")
def test_packed_experts_equal_a_cold_load_of_separate_ones(server, cold, name):
    def update(weights, version):
        for layer in range(MOE.layers):
            experts = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack(
                    [weights.pop(f"{experts}.{n}.{kind}.weight") for n in range(MOE.experts)]
                )
                for kind in ("gate_proj", "up_proj", "down_proj")
            )
            weights[f"{experts}.gate_up_proj"] = torch.cat([gate, up], dim=1)
            weights[f"{experts}.down_proj"] = down
        return driver.update(weights, version=version)

    with driver_of(server) as driver:
        assert_replayed(follow(server, cold, name, update))


@on("tied")
def test_a_tied_engine_takes_a_head_only_if_it_equals_the_embedding(server, cold, name):
    def update(weights, version):
        head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
        return driver.update(weights | head, version=version)

    with driver_of(server) as driver:
        with pytest.raises(EngineError, match=r"lm_head\.weight"):
            driver.update(SETUPS["dense"].weights(OTHER_SEED), version=100)
        assert server.get("/weight_info")["weight_version"] != "100"
        follow(server, cold, name, update)


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("dense", "model.layers.1.self_attn.k_proj.weight"),
        ("moe", "model.layers.1.mlp.experts.5.up_proj.weight"),
    ],
)
def test_a_missing_part_of_a_fused_parameter_is_refused(server, cold, name, missing):
    with driver_of(server) as driver:
        driver.update(SETUPS[name].weights(COLD_SEED), version=1)
        assert_refused_for_lack_of(missing, driver, server, name)
        follow(server, cold, name, driver.update)


@on("untouched")
def test_a_missing_matrix_is_refused_after_a_dummy_start(server, cold, name):
    with driver_of(server) as driver:
        assert_refused_for_lack_of("model.layers.0.self_attn.o_proj.weight", driver, server, name)
        follow(server, cold, name, driver.update)


@pytest.mark.parametrize("level", [1, 2])
@on("sleeping")
def test_sleeping_weights_are_refused_and_waking_keeps_the_record(server, cold, name, level):
    weights = SETUPS[name].weights(COLD_SEED)
    with driver_of(server) as driver:
        driver.update(SETUPS[name].weights(OTHER_SEED), version=1)
        assert_holds_nothing_of(server, cold)
        loader_runs = server.probe("counts")[0]["load_weights"]
        server.post(f"/sleep?level={level}")
        try:
            with pytest.raises(EngineError, match="sleep"):
                driver.update(weights, version=2)
            server.post("/wake_up?tags=weights")
            # Waking the cache is what resumes it.
            driver.deadlines = Deadlines(resume=None)
            report = driver.update(weights, version=3)
        finally:
            server.post("/wake_up")
    assert_holds(server, cold)
    assert_replayed(report.transfer.committed)
    assert server.probe("counts")[0]["load_weights"] == loader_runs > 0


@on("pair")
def test_each_of_two_workers_receives_about_half(server, cold, name):
    with driver_of(server) as driver:
        workers = follow(server, cold, name, driver.update)
    whole = sum(each.nbytes for each in SETUPS[name].weights(COLD_SEED).values())
    assert [each.bytes for each in workers] == pytest.approx([whole / 2] * 2, rel=0.02)
    assert_replayed(workers)


@on("block_fp8", "block_fp8_moe", "fp8_cache")
def test_quantising_on_the_way_equals_a_cold_load_of_fp8(server, cold, name):
    with driver_of(server, fp8=["*_proj.weight"]) as driver:
        assert_replayed(follow(server, cold, name, driver.update))


@on("online_fp8")
def test_an_engine_that_quantises_takes_updates_through_its_loader(server, cold, name):
    with driver_of(server) as driver:
        (worker,) = follow(server, cold, name, driver.update)
    assert worker.loader_tensors > 0
    assert worker.why_loader


@on("lora")
def test_an_engine_with_lora_enabled_equals_a_cold_load(server, cold, name):
    with driver_of(server) as driver:
        follow(server, cold, name, driver.update)


@on("compiled")
def test_a_compiled_model_equals_a_cold_load(server, cold, name):
    with driver_of(server) as driver:
        assert_replayed(follow(server, cold, name, driver.update))
