"""LoRA adapters and merged models, into two tensor-parallel workers."""

import pytest
from serving import PATIENCE, SYNCED, Client, serve

from engine_lora import *  # noqa: F403
from engine_lora import refusal_of, with_lora
from small_llama import PROMPT, small_model
from weightsync import sources

pytestmark = pytest.mark.timeout(3 * PATIENCE)


class LoraClient(Client):
    def answer(self, adapter):
        body = {"model": adapter, "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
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
