"""LoRA adapters and merged models, into two tensor-parallel workers."""

import pytest
from serving import PATIENCE, Client, serving

from engine_lora import *  # noqa: F403
from small_llama import PROMPT, small_model

pytestmark = pytest.mark.timeout(2 * PATIENCE)


class LoraClient(Client):
    keeps_requests = "retract"

    def answer(self, adapter, tokens=6):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
        answer = self.call("/generate", body | {"lora_path": adapter})
        logprobs = [each[0] for each in answer["meta_info"]["output_token_logprobs"]]
        return answer["output_ids"], logprobs


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--enable-lora", "--lora-backend=torch_native", "--max-lora-rank=8"]
    flags += ["--max-device-loras=1", "--lora-target-modules", "qkv_proj", "o_proj"]
    flags += ["gate_up_proj", "down_proj"]
    with serving(small_model(0).config, tmp_path_factory.mktemp("model"), *flags):
        yield LoraClient()
