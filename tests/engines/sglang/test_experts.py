"""A mixture of experts, which transformers 5 holds packed and SGLang's loader takes one by one."""

import pytest
import torch
from serving import PATIENCE, call, drive, generate, serving
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from small_llama import greedy
from weightsync.integrations import EngineError

pytestmark = pytest.mark.timeout(2 * PATIENCE)


def mixture(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = Qwen3MoeConfig(vocab_size=500, initializer_range=0.2, **sizes, **heads, **experts)
    config.architectures = ["Qwen3MoeForCausalLM"]
    return AutoModelForCausalLM.from_config(config)


def experts_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    with serving(mixture(0).config, tmp_path_factory.mktemp("model")):
        yield


def test_unpacked_experts_give_the_trainers_greedy_tokens():
    model = mixture(1)
    with drive(unpack_experts=True) as driver:
        driver.update(model, version=1)
        before = greedy(model)
        assert generate() == (before, "1")
        model.load_state_dict(experts_of(mixture(2)), strict=False)
        driver.update(experts_of(model), version=2, partial=True)
    assert before != generate()[0] == greedy(model)


def test_packed_experts_that_the_loader_passes_over_fail_the_update():
    model = mixture(3)
    with drive(unpack_experts=True) as driver:
        driver.update(model, version=1)
    with drive() as driver, pytest.raises(EngineError, match="set unpack_experts=True"):
        driver.update(model.state_dict() | experts_of(mixture(4)), version=2)
    call("/end_weight_update", {})
    call("/continue_generation", {})
    assert generate() == (greedy(model), "1")
