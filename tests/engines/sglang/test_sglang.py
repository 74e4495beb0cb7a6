"""The adapter and the driver, against a server of a small Llama."""

import json

import pytest
import requests
from serving import PATIENCE, URL, serving

import weightsync
from small_llama import greedy, small_model
from weightsync.integrations import Deadlines, Driver, EngineError
from weightsync.integrations.sglang import Sglang

pytestmark = pytest.mark.timeout(2 * PATIENCE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(small_model(0).config, tmp_path_factory.mktemp("model")) as started:
        yield started


def test_a_synced_engine_gives_the_trainers_greedy_tokens(server):
    first, second = small_model(1), small_model(2)
    server.name_version("dummy")
    assert server.generate() != greedy(first) != greedy(second)
    with server.drive() as driver:
        report = driver.update(first, version=1)
        assert server.answer() == (greedy(first), "1")
        driver.update(iter(second.state_dict().items()), version=2)
        assert server.answer() == (greedy(second), "2")
    assert sorted(each.name for each in report.transfer.committed) == ["engine/0", "engine/1"]
    assert report.updated[0].loader_tensors == 0


@pytest.mark.parametrize(
    ("pause_mode", "reset_cache", "ending"),
    [("abort", 60, "abort"), ("retract", 60, "length"), ("in_place", None, "length")],
)
def test_a_request_in_flight_fares_as_the_pause_mode_says(server, pause_mode, reset_cache, ending):
    sampling = {"temperature": 0, "max_new_tokens": 400, "ignore_eos": True}
    body = {"input_ids": [7, 7, 7], "sampling_params": sampling, "stream": True}
    model, deadlines = small_model(7), Deadlines(reset_cache=reset_cache)
    with server.drive(pause_mode=pause_mode, deadlines=deadlines) as driver:
        driver.update(model, version=0)
        with requests.post(f"{URL}/generate", json=body, stream=True, timeout=PATIENCE) as answer:
            lines = answer.iter_lines(chunk_size=None)
            next(lines)
            driver.update(model, version=len(pause_mode))
            *_, last = (line for line in lines if line.startswith(b"data: {"))
    assert json.loads(last.removeprefix(b"data: "))["meta_info"]["finish_reason"]["type"] == ending
    assert server.answer() == (greedy(model), str(len(pause_mode)))


def test_connecting_leaves_an_engine_serving(server):
    before = server.answer()
    with server.drive() as driver:
        driver.connect()
        assert server.answer() == before


def test_an_update_with_no_tensors_is_refused(server):
    with server.drive() as driver:
        with pytest.raises(weightsync.InvalidError, match="must have some weights"):
            driver.update(iter(()), version=1)
        driver.update(small_model(6), version=2)


@pytest.mark.parametrize("part", ["lm_head", "layers.1.self_attn.k_proj"])
def test_a_partial_update_keeps_the_other_tensors(server, part):
    model = small_model(10)
    some = {name: each for name, each in small_model(11).state_dict().items() if part in name}
    with server.drive() as driver:
        driver.update(model, version=1)
        before = server.generate()
        driver.update(some, version=2, partial=True)
    model.load_state_dict(some, strict=False)
    assert before != server.generate() == greedy(model)


def test_released_weights_are_refused_and_then_need_a_full_update(server):
    model, tags = small_model(12), {"tags": ["weights"]}
    with server.drive() as driver:
        driver.update(small_model(13), version=1)
        server.call("/release_memory_occupation", tags)
        with pytest.raises(EngineError, match="resume_memory_occupation"):
            driver.update(model, version=2)
        server.call("/resume_memory_occupation", tags)
        with pytest.raises(EngineError, match="partial"):
            driver.update({"lm_head.weight": model.lm_head.weight}, version=3, partial=True)
        driver.update(model, version=4)
    assert server.answer() == (greedy(model), "4")


def test_a_key_that_the_workers_lack_fails_only_the_connection(server, tmp_path):
    before = server.answer()
    elsewhere = {"endpoint": "tcp://127.0.0.1:30001", "key_file": tmp_path / "absent"}
    with (
        server.drive(engine_settings=elsewhere) as driver,
        pytest.raises(EngineError, match=r"failed at connect.*absent"),
    ):
        driver.connect()
    assert server.answer() == before


def test_a_missing_admin_key_is_explained(server):
    with (
        Driver([Sglang(URL)]) as driver,
        pytest.raises(EngineError, match=r"--admin-api-key.*headers="),
    ):
        driver.connect()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dp_size": 2}, "--dp-size"),
        ({"pp_size": 2}, "--pp-size"),
        ({"enable_lora": True, "tokenizer_worker_num": 2}, "drop --tokenizer-worker-num"),
        ({"custom_weight_loader": []}, "--custom-weight-loader"),
        ({"version": "1.0.10"}, "works with SGLang 1.0.1, not 1.0.10"),
    ],
)
def test_a_server_that_cannot_load_is_refused_before_any_pause(
    server, changes, message, monkeypatch
):
    info = server.call("/server_info", method="GET") | changes
    monkeypatch.setattr(Sglang, "request", lambda *_, **__: info)
    with server.drive() as driver, pytest.raises(EngineError, match=f"at connect: .*{message}"):
        driver.connect()
