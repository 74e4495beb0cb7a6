"""The adapter and the driver, against a server of a small Llama."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from serving import PATIENCE, URL, call, drive, generate, serving

from small_llama import greedy, small_model
from weightsync.integrations import Deadlines, Driver, EngineError, sglang
from weightsync.integrations.sglang import Sglang

pytestmark = pytest.mark.timeout(2 * PATIENCE)


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    with serving(small_model(0).config, tmp_path_factory.mktemp("model")):
        yield


def test_a_synced_engine_gives_the_trainers_greedy_tokens():
    first, second = small_model(1), small_model(2)
    assert generate()[0] != greedy(first) != greedy(second)
    with drive() as driver:
        report = driver.update(first, version=1)
        assert generate() == (greedy(first), "1")
        driver.update(iter(second.state_dict().items()), version=2)
        assert generate() == (greedy(second), "2")
    assert sorted(each.name for each in report.transfer.committed) == ["engine/0", "engine/1"]


def test_a_loaders_error_reaches_the_trainer_and_the_scheduler_lives():
    model = small_model(3)
    misshapen = {"model.layers.1.self_attn.k_proj.weight": torch.ones(64, 3)}
    with drive() as driver:
        with pytest.raises(EngineError, match=r"0 of its 2 workers committed.*AssertionError"):
            driver.update(small_model(4).state_dict() | misshapen, version=1)
        driver.update(model, version=2)
    assert generate() == (greedy(model), "2")


def test_one_workers_failure_fails_the_replica_and_another_trainer_repairs_it():
    model = small_model(5)
    # Only rank 0 has rows in it to stumble on: on a CPU, SGLang pads the rest with zeros.
    short = {"model.layers.1.self_attn.k_proj.weight": torch.ones(32, 3)}
    with drive() as driver, pytest.raises(EngineError, match="0 of its 2 workers committed"):
        driver.update(model.state_dict() | short, version=1)
    with ThreadPoolExecutor(1) as thread, drive() as driver:
        answer = thread.submit(generate)
        driver.connect()
        assert not answer.done()
        driver.update(model, version=2)
        assert answer.result() == (greedy(model), "2")


@pytest.mark.parametrize(
    ("pause_mode", "reset_cache", "ending"),
    [("abort", 60, "abort"), ("retract", 60, "length"), ("in_place", None, "length")],
)
def test_a_request_in_flight_fares_as_the_pause_mode_says(pause_mode, reset_cache, ending):
    sampling = {"temperature": 0, "max_new_tokens": 200, "ignore_eos": True}
    body = {"input_ids": [7, 7, 7], "sampling_params": sampling, "stream": True}
    model = small_model(7)
    with drive(pause_mode, deadlines=Deadlines(reset_cache=reset_cache)) as driver:
        driver.connect()
        with requests.post(f"{URL}/generate", json=body, stream=True, timeout=PATIENCE) as answer:
            lines = answer.iter_lines(chunk_size=None)
            next(lines)
            driver.update(model, version=len(pause_mode))
            *_, last = (line for line in lines if line.startswith(b"data: {"))
    assert json.loads(last.removeprefix(b"data: "))["meta_info"]["finish_reason"]["type"] == ending
    assert generate() == (greedy(model), str(len(pause_mode)))


def test_connecting_leaves_an_engine_serving():
    before = generate()
    with drive() as driver:
        driver.connect()
        assert generate() == before


def test_an_update_with_no_tensors_is_refused():
    with drive() as driver:
        with pytest.raises(EngineError, match="version 1 has no tensors"):
            driver.update(iter(()), version=1)
        driver.update(small_model(6), version=2)


def test_names_that_the_loader_passes_over_are_not_served_as_a_new_version():
    model = small_model(8)
    wrapped = {f"module.{name}": tensor for name, tensor in small_model(9).state_dict().items()}
    with drive() as driver:
        driver.update(model, version=1)
        with pytest.raises(EngineError, match="found none of the model's norms"):
            driver.update(wrapped, version=2)
    call("/end_weight_update", {})
    call("/continue_generation", {})
    assert generate() == (greedy(model), "1")


@pytest.mark.parametrize(("part", "partial"), [("lm_head", True), ("layers.1.", False)])
def test_tensors_that_are_left_out_keep_their_values(part, partial):
    model = small_model(10)
    some = {name: each for name, each in small_model(11).state_dict().items() if part in name}
    with drive() as driver:
        driver.update(model, version=1)
        before = generate()[0]
        driver.update(some, version=2, partial=partial)
    model.load_state_dict(some, strict=False)
    assert before != generate()[0] == greedy(model)


def test_a_key_that_the_workers_lack_fails_only_the_connection(tmp_path):
    before = generate()
    elsewhere = {"endpoint": "tcp://127.0.0.1:30001", "key_file": tmp_path / "absent"}
    options = {"engine_settings": elsewhere, "deadlines": Deadlines(connect=15)}
    with drive(**options) as driver, pytest.raises(EngineError, match="failed at connect"):
        driver.connect()
    assert generate() == before


def test_a_server_without_the_loader_is_not_asked_for_it(monkeypatch):
    before = generate()
    monkeypatch.setattr(sglang, "_LOADER", "another.loader")
    with drive() as driver, pytest.raises(EngineError, match="--custom-weight-loader"):
        driver.connect()
    assert generate() == before


def test_a_missing_admin_key_is_explained():
    engines = [Sglang(URL)]
    with (
        Driver(engines, f"test-{uuid.uuid4().hex[:16]}") as driver,
        pytest.raises(EngineError, match=r"--admin-api-key.*headers="),
    ):
        driver.connect()


@pytest.mark.parametrize("kind", ["dp", "pp"])
def test_a_layout_that_cannot_load_is_refused_before_any_pause(kind, monkeypatch):
    info = call("/server_info", method="GET") | {f"{kind}_size": 2}
    monkeypatch.setattr(Sglang, "request", lambda *_, **__: info)
    with drive() as driver, pytest.raises(EngineError, match=f"at connect: .*--{kind}-size"):
        driver.connect()
