"""A PEFT model on the GPU must be served as its files are, with vLLM's own LoRA kernels."""

import copy

import pytest
import torch
from servers import GRAPHS, SHARED_GPU, START_SECONDS, Server
from setups import SETUPS

from weightsync import sources
from weightsync.integrations import Driver
from weightsync.integrations.vllm import Vllm

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(2 * START_SECONDS)]

# The kernels add in an order that varies.
NOISE = 0.05


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("lora") / "model"
    SETUPS["dense"].write_checkpoint(made)
    return made


@pytest.fixture(scope="module")
def lora_server(folder):
    flags = [*SHARED_GPU, *GRAPHS, "--enable-lora"]
    flags.append('--weight-transfer-config={"backend": "weightsync"}')
    server = Server(folder, folder.with_suffix(".log"), flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    try:
        server.wait()
        yield server
    finally:
        server.stop()


@pytest.fixture
def model(folder):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    return peft.get_peft_model(base.to("cuda"), config)


def train(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.1)


def best_logprobs(server, adapter=None):
    """Of the first token after several prompts. A near tie between tokens does not change them."""
    body = {"model": adapter, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    body |= {"return_tokens_as_token_ids": True}
    prompts = [list(range(first, first + 20)) for first in range(3, 300, 30)]
    answers = [server.post("/v1/completions", body | {"prompt": each}) for each in prompts]
    return [each["choices"][0]["logprobs"]["token_logprobs"][0] for each in answers]


def test_an_adapter_answers_as_its_file_does(lora_server, model, tmp_path):
    last = best_logprobs(lora_server)
    with Driver([Vllm(lora_server.url)]) as driver:
        driver.register(sources.lora_adapter(model, "policy"))
        for version in (1, 2):
            train(model)
            driver.update(version=version)
            model.save_pretrained(tmp_path / str(version))
            body = {"lora_name": f"file-{version}", "lora_path": str(tmp_path / str(version))}
            lora_server.post("/v1/load_lora_adapter", body)
            expected = best_logprobs(lora_server, body["lora_name"])
            assert best_logprobs(lora_server, "policy") == pytest.approx(expected, abs=NOISE)
            assert last != pytest.approx(expected, abs=2 * NOISE)
            last = expected


def test_a_merged_model_answers_as_pefts_own_merge_does(lora_server, model):
    before = best_logprobs(lora_server)
    train(model)
    with Driver([Vllm(lora_server.url)]) as driver:
        driver.update(model, version=3)
        sent = best_logprobs(lora_server)
        driver.update(copy.deepcopy(model).merge_and_unload().state_dict(), version=4)
    assert sent == pytest.approx(best_logprobs(lora_server), abs=NOISE)
    assert sent != pytest.approx(before, abs=2 * NOISE)
