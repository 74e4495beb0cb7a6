"""LoRA, and models in wrappers, which every real engine must take in the same way.

An engine's test module imports these tests, and has a `server` fixture that starts with dummy
weights for `small_model`, and takes adapters up to rank 8. The server has `drive()`, `version()`,
and `answer(adapter)`, which gives the greedy tokens and their log-probabilities.
"""

from concurrent.futures import as_completed

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import LlamaForCausalLM

from small_llama import PROMPT, greedy, small_model
from support import Peer
from weightsync import sources
from weightsync.integrations import EngineError


def with_lora(seed, base=None, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(base or small_model(1), config)
    train(model, seed)
    return model


def train(model, seed):
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.15)


def assert_computes(server, adapter, model, version):
    tokens, logprobs = server.answer(adapter)
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].detach()
    assert tokens == logits.argmax(-1).tolist()
    assert logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2e-3)
    assert server.version() == str(version)


def refusal_of(driver, weights):
    with pytest.raises(EngineError) as refusal:
        driver.update(weights, version=99)
    (engine,) = refusal.value.engines.failed
    assert (engine.step, engine.pause_seconds) == ("check", 0)
    return str(refusal.value)


def test_an_adapter_is_refused_over_dummy_weights(server):
    with server.drive() as driver:
        assert "has dummy" in refusal_of(driver, sources.lora_adapter(with_lora(2), "policy"))


def test_each_version_of_an_adapter_is_served_beside_the_unchanged_model(server):
    model = with_lora(2)
    adapter, seen = sources.lora_adapter(model, "policy"), [greedy(small_model(1))]
    with server.drive() as driver:
        with model.disable_adapter():
            driver.update(model, version=1)
        driver.register(adapter)
        for version in (2, 3, 4):
            train(model, version)
            report = driver.update(version=version)
            assert_computes(server, "policy", model, version)
            seen.append(server.answer("policy")[0])
    assert_computes(server, None, small_model(1), 4)
    assert len(set(map(tuple, seen))) == 4
    assert report.transfer.bytes == sum(each.nbytes for each in adapter.values())


def test_adapters_of_mixed_ranks_and_of_parts_of_fused_layers_are_served_in_turn(server):
    mixed = {"use_rslora": True, "rank_pattern": {"k_proj": 8}, "alpha_pattern": {"up_proj": 1}}
    models = {
        "mixed": with_lora(5, **mixed),
        "parts": with_lora(6, target_modules=["k_proj", "up_proj"]),
    }
    with server.drive() as driver:
        driver.update(small_model(1), version=1)
        for name, model in models.items():
            driver.update(sources.lora_adapter(model, name), version=2)
    # The engine has room for one, so each request evicts the other.
    for name in [*models, *models]:
        assert_computes(server, name, models[name], 2)


def other_model(**sizes):
    config = small_model(1).config
    config.update(sizes)
    return LlamaForCausalLM(config)


MISFITS = {
    "raise --max-lora-rank": lambda: with_lora(7, r=16),
    "applies no LoRA to model.layers.2.": lambda: with_lora(7, other_model(num_hidden_layers=3)),
    "but the engine's has": lambda: with_lora(7, other_model(num_key_value_heads=1)),
}


@pytest.mark.parametrize("message", MISFITS)
def test_an_adapter_that_does_not_fit_is_refused_and_the_last_one_is_served(server, message):
    model = with_lora(8)
    with server.drive() as driver:
        driver.update(small_model(1), version=1)
        driver.update(sources.lora_adapter(model, "policy"), version=2)
        assert message in refusal_of(driver, sources.lora_adapter(MISFITS[message](), "policy"))
        assert_computes(server, "policy", model, 2)
        train(model, 9)
        driver.update(sources.lora_adapter(model, "policy"), version=3)
    assert_computes(server, "policy", model, 3)


def test_a_merged_model_is_served_and_its_adapter_is_not_applied_twice(server):
    model = with_lora(10)
    adapter = sources.lora_adapter(model, "policy")
    with server.drive() as driver:
        driver.update(torch.compile(model), version=1)
        assert "apply it twice" in refusal_of(driver, adapter)
        assert_computes(server, None, model, 1)
        with model.disable_adapter():
            driver.update(model, version=2)
        driver.update(adapter, version=3)
    assert_computes(server, "policy", model, 3)


def train_on_two_ranks(server, rank, store, is_merged):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model, mesh = with_lora(12), init_device_mesh("cpu", (2,))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh)
    with server.drive(rank=rank, world_size=2) as driver:
        with model.disable_adapter():
            driver.update(model, version=1)
        driver.update(model if is_merged else sources.lora_adapter(model, "sharded"), version=2)
    torch.distributed.destroy_process_group()


def test_an_fsdp2_trainer_of_two_ranks_sends_its_lora_either_way(server, tmp_path):
    with Peer() as first, Peer() as second:
        for adapter in (None, "sharded"):
            arguments = tmp_path / str(adapter), adapter is None
            ranks = [
                peer.submit(train_on_two_ranks, server, rank, *arguments)
                for rank, peer in enumerate((first, second))
            ]
            for rank in as_completed(ranks):
                rank.result()
            assert_computes(server, adapter, with_lora(12), 2)


def test_a_value_head_is_named_with_how_to_leave_it_out(server):
    model = torch.nn.ModuleDict({"policy": small_model(11), "v_head": torch.nn.Linear(128, 1)})
    with server.drive() as driver:
        assert 'sources.from_model(model, ignore="v_head.*")' in refusal_of(driver, model)
        driver.update(sources.from_model(model, ignore="v_head.*"), version=1)
    assert_computes(server, None, model.policy, 1)
