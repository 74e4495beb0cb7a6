"""Real servers that start with dummy weights must come to answer as a cold load does."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from serving import PATIENCE, PROMPTS, SYNCED, Client, serve
from transformers import AutoModelForCausalLM

from small_llama import PROMPT, greedy, small_model
from weightsync import Relay
from weightsync.integrations import Deadlines, Driver, EngineError
from weightsync.integrations.vllm import Vllm

pytestmark = pytest.mark.timeout(3 * PATIENCE)


class Checkpoint(NamedTuple):
    folder: Path
    weights: dict
    answers: list


def cold_load(folder):
    with serve(folder) as server:
        return Checkpoint(folder, load_file(folder / "model.safetensors"), server.answers())


@pytest.fixture(scope="module")
def pretrained():
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    return cold_load(Path(folder))


@pytest.fixture(scope="module")
def changed(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    for path in pretrained.folder.glob("*.json"):
        shutil.copy(path, folder)
    torch.manual_seed(0)
    weights = {
        name: tensor * (1 + 0.3 * torch.randn(tensor.shape[-1])).to(tensor.dtype)
        for name, tensor in pretrained.weights.items()
    }
    save_file(weights, folder / "model.safetensors")
    return cold_load(folder)


@pytest.fixture(scope="module")
def server(pretrained, changed):
    with serve(pretrained.folder, *SYNCED) as started:
        yield started


def tokens_of(answers):
    return [tokens for tokens, _ in answers]


def assert_answers(server, expected):
    answers = server.answers()
    assert tokens_of(answers) == tokens_of(expected)
    for (_, actual), (_, wanted) in zip(answers, expected, strict=True):
        assert actual == pytest.approx(wanted, abs=1e-3)


def test_a_synced_engine_answers_as_a_cold_load_does(pretrained, changed, server, endpoint):
    assert pretrained.answers[0][0][0] == " Paris"
    assert tokens_of(changed.answers) != tokens_of(pretrained.answers)
    server.call("/update_weight_version", {"new_version": "dummy"})
    assert tokens_of(server.answers()) != tokens_of(pretrained.answers)
    model = AutoModelForCausalLM.from_pretrained(pretrained.folder)
    with Driver([server], endpoint) as driver:
        driver.update(model, version=1)
        assert_answers(server, pretrained.answers)
        report = driver.update(iter(changed.weights.items()), version=2)
        assert_answers(server, changed.answers)
    assert server.get("/weight_info") == {"weight_version": "2"}
    assert [engine.name for engine in report.updated] == [server.name]


def test_an_engine_behind_a_relay_is_checked_and_synced(tmp_path, endpoint):
    models = [small_model(seed) for seed in (1, 2)]
    models[0].config.save_pretrained(tmp_path)
    with (
        serve(tmp_path, "--skip-tokenizer-init", *SYNCED) as server,
        Relay(endpoint, endpoint + "-site") as relay,
        Driver([Vllm(server.url, relay=relay.endpoint)], endpoint) as driver,
    ):
        client = Client(server.url)
        driver.update(models[0], version=1)
        assert client.generate() == greedy(models[0])
        with pytest.raises(EngineError, match="failed at check"):
            driver.update({"no.such.weight": torch.ones(3)}, version=2)
        assert (client.generate(), client.version()) == (greedy(models[0]), "1")
        driver.update(iter(models[1].state_dict().items()), version=3)
        assert (client.generate(), client.version()) == (greedy(models[1]), "3")


def test_an_engine_is_filled_again_between_sleep_and_wake(pretrained, server, endpoint):
    with Driver([server], endpoint, deadlines=Deadlines(resume=None)) as driver:
        driver.connect()
        server.call("/sleep?level=2")
        server.call("/wake_up?tags=weights")
        # Sleep discards nothing on a CPU.
        server.call("/weight_checker", {"action": "reset"})
        driver.update(pretrained.weights, version=1)
        server.call("/wake_up?tags=kv_cache")
    assert_answers(server, pretrained.answers)


def test_another_trainer_repairs_an_engine_that_one_left_paused(changed, server, endpoint):
    with Driver([Vllm(server.url)], endpoint) as driver, pytest.raises(EngineError, match="typo"):
        driver.update(iter((changed.weights | {"typo.weight": torch.ones(3)}).items()), version=1)
    assert server.get("/is_paused") == {"is_paused": True}
    with Driver([Vllm(server.url)], endpoint) as driver:
        driver.update(changed.weights, version=1)
    assert_answers(server, changed.answers)


def test_a_request_that_is_kept_ends_after_the_update(pretrained, server, endpoint):
    with (
        Driver([Vllm(server.url, pause_mode="keep")], endpoint) as driver,
        ThreadPoolExecutor(1) as thread,
    ):
        driver.pause()
        answer = thread.submit(server.generate, PROMPTS[0])
        driver.transfer(pretrained.weights, version=1)
        assert not answer.done()
        driver.resume()
        assert answer.result()[0] == pretrained.answers[0][0]


def assert_follows(server, model, ranks=1):
    """Against transformers' own greedy tokens, on each data-parallel rank."""
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    for rank in range(ranks):
        client = type(server)(server.url, headers={"X-data-parallel-rank": str(rank)})
        answer = client.call("/v1/completions", body | {"return_token_ids": True})
        assert answer["choices"][0]["token_ids"] == greedy(model)


@pytest.mark.parametrize(
    ("parallelism", "reload_mode", "places"),
    [
        ("tensor", "layerwise", ["0.0", "0.1"]),
        ("pipeline", "direct", ["0.0", "0.1"]),
        ("data", "direct", ["0.0", "1.0"]),
    ],
)
def test_parallel_workers_take_updates_and_recover_from_a_bad_one(
    parallelism, reload_mode, places, tmp_path, endpoint
):
    """SmolLM2's 9 heads do not split in two."""
    first, second = small_model(1), small_model(2)
    first.config.save_pretrained(tmp_path)
    flags = [f"--{parallelism}-parallel-size=2", "--skip-tokenizer-init", "--api-server-count=1"]
    replicas = 2 if parallelism == "data" else 1
    misshapen = {"model.layers.1.self_attn.k_proj.weight": torch.ones(64, 3)}
    with (
        serve(tmp_path, *SYNCED, *flags, VLLM_RELOAD_MODE=reload_mode) as server,
        Driver([server], endpoint, chunk_size="64KiB") as driver,
    ):
        lower_half = {name: each for name, each in first.state_dict().items() if ".1." not in name}
        with pytest.raises(EngineError, match=r"lacks model\.layers\.1\."):
            driver.update(lower_half, version=0)

        report = driver.update(first, version=1)
        assert sorted(each.name.split("/")[1] for each in report.transfer.committed) == places
        assert_follows(server, first, replicas)

        # It comes after its layer's q_proj, and only the last pipeline stage has it.
        with pytest.raises(EngineError, match=r"k_proj.weight \[64, 3\]"):
            driver.update(second.state_dict() | misshapen, version=2)
        assert_follows(server, first, replicas)

        with pytest.raises(EngineError, match=r"0 of its 2 workers.*k_proj.weight \[64, 3\]"):
            driver.update(iter((second.state_dict() | misshapen).items()), version=2)
        assert server.get("/is_paused") == {"is_paused": True}

        driver.update(second, version=3)
        assert_follows(server, second, replicas)


def test_an_engine_with_lora_enabled_refuses_a_lone_norm_and_takes_a_model(tmp_path):
    model = small_model(1)
    model.config.save_pretrained(tmp_path)
    with (
        serve(tmp_path, *SYNCED, "--enable-lora", "--skip-tokenizer-init") as server,
        Driver([server]) as driver,
    ):
        with pytest.raises(EngineError, match="lacks model"):
            driver.update({"model.norm.weight": model.model.norm.weight}, version=1)
        assert server.get("/is_paused") == {"is_paused": False}
        driver.update(small_model(2), version=1)
        driver.update(model, version=2)
        assert_follows(server, model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("small")


@pytest.fixture(scope="module")
def pair(folder):
    """If either worker raised, vLLM would never again pair their replies with the right calls."""
    small_model(0).config.save_pretrained(folder)
    connector = {
        "kv_connector": "OutsideCache",
        "kv_connector_module_path": "outside_cache",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"file": str(folder / "cached")},
    }
    flags = ["--tensor-parallel-size=2", f"--kv-transfer-config={json.dumps(connector)}"]
    with serve(folder, *SYNCED, *flags, "--skip-tokenizer-init") as started:
        yield started


def test_a_connectors_cache_is_reset_too(pair, folder, endpoint):
    Client(pair.url).name_version("dummy")
    pair.call("/v1/completions", {"prompt": PROMPT, "max_tokens": 1, "temperature": 0})
    assert (folder / "cached").exists()
    with Driver([Vllm(pair.url)], endpoint) as driver:
        driver.update(small_model(1), version=1)
    assert not (folder / "cached").exists()


def test_a_key_that_the_workers_lack_fails_only_the_connection(pair, folder, endpoint):
    options = {"engine_settings": {"key_file": folder / "absent"}, "key_file": folder / "key"}
    subprocess.run([sys.executable, "-m", "weightsync", "keygen", folder / "key"], check=True)
    with Driver([Vllm(pair.url)], "tcp://127.0.0.1:0", **options) as driver:
        driver.deadlines = Deadlines(connect=15)
        with pytest.raises(EngineError, match=r"failed at connect.*the key file"):
            driver.connect()
    with Driver([Vllm(pair.url)], endpoint) as driver:
        driver.update(small_model(2), version=2)
    assert_follows(pair, small_model(2))


def test_another_trainer_takes_over_an_update_that_failed(pair, endpoint):
    model = small_model(3)
    with Driver([Vllm(pair.url)], endpoint) as driver, pytest.raises(EngineError, match="typo"):
        driver.update(
            iter((model.state_dict() | {"typo.weight": torch.ones(3)}).items()), version=3
        )
    with Driver([Vllm(pair.url)], endpoint) as driver:
        driver.update(model, version=4)
    assert_follows(pair, model)
