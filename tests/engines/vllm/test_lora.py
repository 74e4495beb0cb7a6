"""LoRA adapters and merged models, into two tensor-parallel workers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import PATIENCE, SYNCED, Client, serve

from engine_lora import *  # noqa: F403
from engine_lora import assert_computes, refusal_of, with_lora
from small_llama import PROMPT, small_model
from weightsync import sources
from weightsync.integrations import Deadlines, Driver
from weightsync.integrations.vllm import Vllm
from weightsync.integrations.vllm._core import KEEP_LORAS

pytestmark = pytest.mark.timeout(3 * PATIENCE)


class LoraClient(Client):
    keeps_requests = "keep"

    def answer(self, adapter, tokens=6):
        body = {"model": adapter, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0}
        choice = self.server.call("/v1/completions", body | {"return_tokens_as_token_ids": True})
        return choice["choices"][0]["token_ids"], choice["choices"][0]["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    small_model(0).config.save_pretrained(folder)
    flags = ["--tensor-parallel-size=2", "--enable-lora", "--max-lora-rank=8"]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(folder, *SYNCED, *flags, "--skip-tokenizer-init", **variables) as started:
        yield LoraClient(started.url)


def test_an_adapter_cannot_have_the_models_name(server):
    with server.drive() as driver:
        assert "own name" in refusal_of(driver, sources.lora_adapter(with_lora(1), "model"))


def test_a_lora_that_vllm_would_pass_over_is_refused(server):
    model = with_lora(1, target_modules=["q_proj", "embed_tokens"])
    with server.drive() as driver:
        driver.update(small_model(1), version=1)
        reason = refusal_of(driver, sources.lora_adapter(model, "policy"))
    assert "applies no LoRA to model.embed_tokens" in reason


class WatchedVllm(Vllm):
    """`kept` has each worker's adapters after the last update, of those called "step..."."""

    def request(self, path, deadline, body=None, method="POST"):
        answer = super().request(path, deadline, body, method)
        if path == "/collective_rpc" and body["method"] == KEEP_LORAS:
            self.kept = [[n for n in names if n.startswith("step")] for names in answer["results"]]
        return answer


def test_a_new_name_for_each_version_leaves_the_workers_only_the_last_few(server):
    engine = WatchedVllm(server.server.url, max_adapters=2, pause_mode="keep")

    def send(step):
        driver.update(sources.lora_adapter(with_lora(step), f"step{step}"), version=step)

    with server.drive() as other:
        other.update(small_model(1), version=0)
        other.update(sources.lora_adapter(with_lora(20), "another"), version=0)
    with Driver([engine], engines_have_base=True) as driver, ThreadPoolExecutor(1) as thread:
        for step in range(1, 6):
            send(step)
        assert engine.kept == [["step3", "step4", "step5"]] * 2
        for name, seed in (("another", 20), ("step4", 4), ("step5", 5)):
            assert_computes(server, name, with_lora(seed), 5)

        # A request waits through several updates, while its adapter is unloaded and evicted.
        expected = server.answer("step5")[0]
        driver.deadlines = Deadlines(resume=None)
        send(6)
        waiting = thread.submit(server.answer, "step5")
        time.sleep(2)
        for step in (7, 8, 9):
            send(step)
        server.resume()
        assert engine.kept == [["step5", "step7", "step8", "step9"]] * 2
        assert waiting.result(PATIENCE)[0] == expected

        driver.deadlines = Deadlines()
        server.server.call("/v1/unload_lora_adapter", {"lora_name": "step8"})
        send(9)
        send(9)
        assert engine.kept == [["step9"]] * 2
