"""Staging and healing, with two tensor-parallel workers, and with other kinds of parallelism."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from serving import PATIENCE, SYNCED, Client, Server, serve

from engine_faults import checkpoint_of, mixture
from engine_staging import *  # noqa: F403
from engine_staging import ATOMIC
from small_llama import PROMPT, greedy, small_model
from weightsync.integrations import Deadlines, EngineError

pytestmark = pytest.mark.timeout(3 * PATIENCE)


class RestartingClient(Client):
    keeps_requests = "keep"

    def __init__(self, folder, running):
        self._folder, self._running, self._port = folder, running, 0
        self.restart()

    def restart(self):
        self._running.close()
        flags = [*SYNCED, "--tensor-parallel-size=2", "--skip-tokenizer-init", "--enable-scale-out"]
        started = self._running.enter_context(serve(self._folder, *flags, port=self._port))
        self._port = started._port
        super().__init__(started.url)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    mixture(0).config.save_pretrained(folder)
    with ExitStack() as running:
        yield RestartingClient(folder, running)


def test_a_partial_update_is_refused_before_it_is_staged(server):
    tensors = checkpoint_of(mixture(1))
    with server.drive(**ATOMIC) as driver:
        driver.update(tensors, version=1)
        with pytest.raises(EngineError, match=r"at check.*only whole models") as refusal:
            driver.update({"lm_head.weight": tensors["lm_head.weight"]}, version=2, partial=True)
    assert refusal.value.report.wire_bytes == 0


def test_each_token_of_a_kept_request_is_labelled_with_the_version_that_computed_it(server):
    models = {str(version): mixture(version) for version in range(20, 24)}
    sampling = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    body = {"token_ids": PROMPT, "sampling_params": sampling}

    def ask():
        answers = []
        while not answers or server.version() != "23":
            answers.append(server.server.call("/inference/v1/generate", body)["choices"][0])
        return answers

    with server.drive(pause_mode="keep", **ATOMIC) as driver, ThreadPoolExecutor(1) as thread:
        driver.update(models["20"], version=20)
        asked = thread.submit(ask)
        for version in (21, 22, 23):
            driver.update(models[str(version)], version=version)
    assert any(len(each["weight_versions"]) > 1 for each in asked.result())
    for answer in asked.result():
        tokens = answer["token_ids"]
        for span in answer["weight_versions"]:
            logits = models[span["version"]](torch.tensor([PROMPT + tokens])).logits[0]
            expected = logits[len(PROMPT) - 1 :].argmax(-1).tolist()
            assert tokens[span["start"] : span["end"]] == expected[span["start"] : span["end"]]


@pytest.mark.parametrize("parallelism", ["pipeline", "data"])
def test_workers_that_hold_other_layers_or_have_other_cores_switch_together(parallelism, tmp_path):
    small_model(0).config.save_pretrained(tmp_path)
    flags = [f"--{parallelism}-parallel-size=2", "--skip-tokenizer-init", "--api-server-count=1"]
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    with serve(tmp_path, *SYNCED, *flags) as started, Client(started.url).drive(**ATOMIC) as driver:
        for version in (1, 2):
            driver.update(small_model(version), version=version)
        for rank in range(2 if parallelism == "data" else 1):
            client = Server(started.url, headers={"X-data-parallel-rank": str(rank)})
            answer = client.call("/v1/completions", body | {"ignore_eos": True})
            assert answer["choices"][0]["token_ids"] == greedy(small_model(2))
        assert started.get("/weight_info") == {"weight_version": "2"}


def test_data_parallel_ranks_stage_only_their_own_experts_and_refuse_what_none_uses(tmp_path):
    """On the CPU, such a server loads, but can neither generate nor pause."""
    mixture(0).config.save_pretrained(tmp_path)
    flags = ["--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
    unpaused = Deadlines(pause=None, reset_cache=None, resume=None)
    with (
        serve(tmp_path, *SYNCED, *flags, "--skip-tokenizer-init") as started,
        Client(started.url).drive(transport="tcp", deadlines=unpaused, **ATOMIC) as driver,
    ):
        report = driver.update(mixture(1), version=1).transfer
        tensors, bias = checkpoint_of(mixture(2)), "model.layers.1.mlp.experts.1.up_proj.bias"
        assert bias.replace("bias", "weight") in tensors
        with pytest.raises(EngineError, match=rf"at check.*{bias}"):
            driver.update(tensors | {bias: torch.ones(128)}, version=2)
        assert started.get("/weight_info") == {"weight_version": "1"}
        for version in (2, 3):
            driver.update(tensors, version=version)
        assert started.get("/weight_info") == {"weight_version": "3"}
    assert [each.bytes < 0.9 * report.bytes for each in report.staged] == [True, True]


def test_a_staged_version_that_goes_through_the_loader_says_so(tmp_path):
    small_model(0).config.save_pretrained(tmp_path)
    flags = [*SYNCED, "--skip-tokenizer-init"]
    with serve(tmp_path, *flags, VLLM_RELOAD_MODE="layerwise") as started:
        client = Client(started.url)
        with client.drive(**ATOMIC) as driver:
            for version in (1, 2):
                (engine,) = driver.update(small_model(version), version=version).updated
        assert client.generate() == greedy(small_model(2))
    assert (engine.loader_tensors > 0, "layer by layer" in engine.why_loader) == (True, True)
