"""The README and the guides to vLLM, FSDP and LoRA, from their own text."""

from contextlib import contextmanager

import pytest
import torch
from serving import PATIENCE, serve

import manual
from engine_guides import MODEL, assert_is_trained, save_model, train
from manual import Page
from small_llama import PROMPT, small_model

pytestmark = pytest.mark.timeout(2 * PATIENCE)

URL = "http://127.0.0.1:8000"
GUIDE, LORA = "docs/guides/vllm.md", "docs/guides/lora.md"


@contextmanager
def server_of(path, folder):
    variables, (model, *flags) = Page(path).command("vllm serve")
    assert model == MODEL
    # Only the page may turn on dev mode.
    variables = {"VLLM_SERVER_DEV_MODE": "0"} | variables
    with serve(save_model(folder), "--skip-tokenizer-init", *flags, **variables) as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_of(GUIDE, tmp_path_factory.mktemp("server")) as started:
        yield started


def assert_serves(server, expected, model="model"):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = server.call("/v1/completions", body)["choices"][0]
    assert_is_trained(*choice["token_ids"], *choice["logprobs"]["token_logprobs"], expected)
    assert server.get("/weight_info")["weight_version"] == "3"


def test_vllm(server, tmp_path):
    page = Page(GUIDE, {URL: server.url})
    manual.run(page.block("weightsync doctor"), tmp_path)
    assert_serves(server, train(page, "train.py", tmp_path))


def test_the_readme(server):
    page, model = Page("README.md", {URL: server.url}), small_model(0)
    variables, (_, *flags) = page.command("vllm serve")
    guides_variables, (_, *guides_flags) = Page(GUIDE).command("vllm serve")
    assert (variables, flags) == (guides_variables, guides_flags[: len(flags)])

    def step(model):
        model.lm_head.weight.data *= 1.1

    exec(page.program("train.py"), {"model": model, "train": step})
    assert_serves(server, model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).detach())


def test_shorter_pauses(server):
    one_server = {f'"{URL}", "http://127.0.0.1:8001"': f'"{server.url}"'}
    page, model = Page("docs/guides/shorter-pauses.md", one_server), small_model(0)

    def step(model):
        model.lm_head.weight.data *= 1.2

    exec(page.program("train_staged.py"), {"model": model, "train": step})
    assert_serves(server, model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).detach())


def test_fsdp(server, tmp_path):
    # Its ranks would otherwise meet at this host's name.
    on_loopback = {"--standalone": "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"}
    on_loopback["--standalone"] += " --local-addr 127.0.0.1"
    page = Page("docs/guides/fsdp.md", {URL: server.url} | on_loopback)
    assert_serves(server, train(page, "train_fsdp.py", tmp_path, page.block("torchrun")))


def test_a_merged_lora(server, tmp_path):
    page = Page(LORA, {URL: server.url, 'sources.lora_adapter(model, "policy")': "model"})
    assert_serves(server, train(page, "train_lora.py", tmp_path))


def test_only_the_adapter(tmp_path):
    with server_of(LORA, tmp_path) as server:
        expected = train(Page(LORA, {URL: server.url}), "train_lora.py", tmp_path)
        assert_serves(server, expected, "policy")
