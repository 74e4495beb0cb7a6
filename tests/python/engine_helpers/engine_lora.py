"""LoRA, and models in wrappers, which every real engine must take in the same way.

An engine's test module imports these tests, and has a `server` fixture that starts with dummy
weights for `small_model`, and takes adapters up to rank 8. The server has `drive()`, `version()`,
and `answer(adapter, tokens=6)`, which gives the greedy tokens and their log-probabilities. Its
`keeps_requests` is a `pause_mode` for `drive` that lets requests in flight go on.
"""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import LlamaForCausalLM

from small_llama import PROMPT, greedy, small_model
from support import Peer
from weightsync import InvalidError, Relay, UnsupportedError, sources
from weightsync.integrations import EngineError

# An answer of this many tokens takes long enough for a pause to come within it.
LONG = 80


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


def send(driver, server, model, version):
    """Gives whether the base went too."""
    report = driver.update(sources.lora_adapter(model, "policy"), version=version)
    assert_computes(server, "policy", model, version)
    return report.base_transfer is not None


def test_an_adapter_is_refused_over_dummy_weights_that_the_user_vouches_for(server):
    with server.drive(engines_have_base=True) as driver, pytest.raises(EngineError, match="dummy"):
        driver.update(sources.lora_adapter(with_lora(2), "policy"), version=1)


def test_each_version_of_an_adapter_is_served_beside_the_unchanged_model(server):
    model = with_lora(2)
    adapter, seen = sources.lora_adapter(model, "policy"), [greedy(small_model(1))]
    with server.drive() as driver:
        driver.register(adapter)
        for version in (2, 3, 4):
            train(model, version)
            report = driver.update(version=version)
            assert_computes(server, "policy", model, version)
            assert (report.base_transfer is not None) == (version == 2)
            seen.append(server.answer("policy")[0])
    assert_computes(server, None, small_model(1), 4)
    assert len(set(map(tuple, seen))) == 4
    assert report.transfer.bytes == sum(each.nbytes for each in adapter.values())


def test_a_model_and_its_adapters_arrive_through_a_relay(server, endpoint):
    model = with_lora(25, small_model(2))
    with Relay(endpoint, endpoint + "-site") as relay, server.drive(endpoint) as driver:
        driver.engines[0].relay = relay.endpoint
        report = driver.update(small_model(3), version=1)
        assert (len(report.transfer.staged), len(relay.status())) == (1, 2)
        assert_computes(server, None, small_model(3), 1)
        assert send(driver, server, model, 2)
        assert "raise --max-lora-rank" in refusal_of(
            driver, sources.lora_adapter(with_lora(26, small_model(2), r=16), "policy")
        )
        assert_computes(server, "policy", model, 2)
        send(driver, server, model, 3)
        train(model, 27)
        assert not send(driver, server, model, 4)
    assert_computes(server, None, small_model(2), 4)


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


def test_an_adapter_is_staged_in_the_background_only_over_a_base_that_is_vouched_for(server):
    model, atomic = with_lora(25), {"engine_settings": {"apply": "atomic"}}
    adapter = sources.lora_adapter(model, "policy")
    with server.drive(**atomic) as driver:
        report = driver.update(model, version=1)
        assert_computes(server, None, model, 1)
        for wait in (True, False):
            with pytest.raises(UnsupportedError, match="engines_have_base=True"):
                driver.update(adapter, version=2, wait=wait)
        driver.update(small_model(1), version=2)
    assert len(report.transfer.staged) == 2
    with server.drive(engines_have_base=True, **atomic) as driver:
        for version in (3, 4):
            train(model, version)
            driver.update(adapter, version=version, wait=False).wait()
            assert_computes(server, "policy", model, version)
        deeper = sources.lora_adapter(with_lora(7, other_model(num_hidden_layers=3)), "policy")
        assert "applies no LoRA to model.layers.2." in refusal_of(driver, deeper)
        assert_computes(server, "policy", model, 4)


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
    with server.drive() as driver:
        send(driver, server, model, 1)
        driver.update(torch.compile(model), version=2)
        assert_computes(server, None, model, 2)
        assert send(driver, server, model, 3)
        driver.update(model, version=4)
    with server.drive() as restarted:
        assert send(restarted, server, model, 5)


def test_the_base_goes_again_only_when_the_trainers_has_changed(server):
    model = with_lora(13)
    with server.drive() as driver:
        assert send(driver, server, model, 1)
        assert not send(driver, server, with_lora(14), 2)
        assert send(driver, server, with_lora(15, model.merge_and_unload()), 3)
        model = with_lora(16, small_model(2))
        assert send(driver, server, model, 4)
        model.base_model.model.lm_head.weight.data[7, 7] += 1
        assert send(driver, server, model, 5)
        assert not send(driver, server, model, 6)


def assert_unloaded(server, adapter):
    with pytest.raises(EngineError, match=adapter):
        server.answer(adapter)


def test_an_adapter_is_unloaded_once_its_base_has_been_replaced(server):
    critic, model = with_lora(20), with_lora(21, small_model(2))
    with server.drive() as driver:
        driver.update(sources.lora_adapter(critic, "critic"), version=1)
        # After a failure the base goes again, but it is the same.
        refusal_of(driver, sources.lora_adapter(with_lora(22, r=16), "policy"))
        assert send(driver, server, with_lora(22), 2)
        assert_computes(server, "critic", critic, 2)

        assert send(driver, server, model, 3)
        assert_unloaded(server, "critic")
        driver.update(model, version=4)
        assert_unloaded(server, "policy")

        driver.update(sources.lora_adapter(critic, "critic"), version=5)
        assert_computes(server, "critic", critic, 5)
    with server.drive() as other:
        assert send(other, server, model, 6)
    assert_unloaded(server, "critic")


def test_a_request_in_flight_is_aborted_if_its_adapter_loses_its_base(server):
    model = with_lora(24, small_model(2))
    with server.drive(pause_mode=server.keeps_requests) as driver, ThreadPoolExecutor(2) as threads:
        for name in ("critic", "policy"):
            driver.update(sources.lora_adapter(with_lora(23), name), version=1)
        requests = [threads.submit(server.answer, name, LONG) for name in ("critic", "policy")]
        time.sleep(0.2)
        driver.pause()
        assert not any(each.done() for each in requests)
        driver.transfer(sources.lora_adapter(model, "policy"), version=2)
        driver.resume()
        lengths = [len(each.result()[0]) for each in requests]
    assert lengths[0] < LONG == lengths[1]


def test_the_base_goes_again_after_another_driver_has_had_the_engine(server):
    model = with_lora(17)
    with server.drive() as driver:
        send(driver, server, model, 1)
        with server.drive() as other:
            other.update(small_model(2), version=2)
        with pytest.raises(EngineError, match="another trainer has connected"):
            send(driver, server, model, 3)
        assert send(driver, server, model, 3)


def test_jobs_that_vouch_for_the_base_share_an_engine(server):
    jobs = {"first": with_lora(21), "second": with_lora(22)}
    with server.drive() as driver:
        send(driver, server, jobs["first"], 1)
    with server.drive(engines_have_base=True) as one, server.drive(engines_have_base=True) as two:
        for version in (2, 3):
            for driver, name in zip((one, two), jobs, strict=True):
                driver.update(sources.lora_adapter(jobs[name], name), version=version)
    for name, model in jobs.items():
        assert_computes(server, name, model, 3)


def test_an_engine_stays_paused_if_it_gets_a_new_base_but_not_its_adapter(server, monkeypatch):
    model = with_lora(18, small_model(2))
    with server.drive() as driver, monkeypatch.context() as patch:
        send(driver, server, with_lora(18), 1)
        (engine,) = driver.engines
        transfer = engine.transfer

        def only_the_base(version, deadline):
            if engine.lora_name:
                raise EngineError("no adapter")
            transfer(version, deadline)

        patch.setattr(engine, "transfer", only_the_base)
        with pytest.raises(EngineError, match="no adapter; it stays paused"):
            driver.update(sources.lora_adapter(model, "policy"), version=2)
        assert server.version() == "none"
        patch.undo()
        assert send(driver, server, model, 3)


def test_a_base_that_cannot_be_sent_needs_the_users_word(server):
    model, quantised = with_lora(19), with_lora(19)
    layer = quantised.base_model.model.model.layers[0].self_attn.q_proj.base_layer
    layer.weight.data = layer.weight.data.to(torch.float8_e4m3fn)
    headless = sources.lora_adapter(model, "policy", ignore="lm_head.*")
    with server.drive() as driver:
        send(driver, server, with_lora(1), 1)
        with pytest.raises(UnsupportedError, match=r"is quantised.*engines_have_base=True"):
            driver.update(sources.lora_adapter(quantised, "policy"), version=2)
        assert "engines_have_base=True" in refusal_of(driver, headless)
    assert_computes(server, "policy", with_lora(1), 1)
    with server.drive(engines_have_base=True) as driver:
        with pytest.raises(InvalidError, match="would replace the base"):
            driver.update(model, version=2)
        assert not driver.update(sources.lora_adapter(quantised, "policy"), version=2).base_transfer
    assert_computes(server, "policy", model, 2)


def train_on_two_ranks(server, rank, store, is_merged):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model, mesh = with_lora(12), init_device_mesh("cpu", (2,))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh)
    with server.drive(rank=rank, world_size=2) as driver:
        weights = model if is_merged else sources.lora_adapter(model, "sharded")
        head = model.base_model.model.lm_head.weight.to_local().data
        reports = []
        # Each change of the base is one that only a single rank can see.
        for changer in (None, None, 1, 0, 1, 0):
            if rank == changer:
                head.neg_()
            reports.append(driver.update(weights, version=2))
        went = [each.base_transfer is not None for each in reports]
        assert is_merged or went == [True, False, True, True, True, True], went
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


def test_another_model_is_not_taken_for_one_with_a_part_too_many(server):
    resized = small_model(11)
    resized.resize_token_embeddings(1000)
    with server.drive() as driver:
        refusals = [refusal_of(driver, each) for each in (resized, torch.nn.Linear(4, 4))]
    assert not any("from_model" in each for each in refusals), refusals
    assert "the engine runs the trainer's model" in refusals[1]
