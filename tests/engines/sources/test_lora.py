"""A LoRA merged on the way, beside what PEFT's own `merge_and_unload` gives."""

import copy
import weakref
from functools import partial

import peft
import pytest
import torch
from lora_models import ATTENTION, EXPERTS, adapters_of, merged, products, with_lora
from peft.utils.hotswap import prepare_model_for_compiled_hotswap
from ranks import assert_took_step, run, step

import weightsync
from engine_server import Server
from saved_models import assembled, assert_equal, randomise, saved, tiny
from weightsync import sources
from weightsync.integrations import Driver
from weightsync.sources._lora import factors, merge

KINDS = {
    "attention": {},
    "all linear layers": {"target_modules": "all-linear"},
    "a float32 adapter over bfloat16": {"dtype": torch.bfloat16},
    "rsLoRA": {"use_rslora": True, "r": 4},
    "ranks by layer": {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 1}},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "biases": {"sizes": {"attention_bias": True}, "lora_bias": True, "bias": "all"},
    "a tied head": {"sizes": {"tie_word_embeddings": True}},
    "modules to save": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "transposed layers": {"family": "gpt2", "target_modules": ["c_attn"], "fan_in_fan_out": True},
    "over experts": {"family": "mixtral"},
    "experts": {"family": "mixtral", "target_parameters": EXPERTS},
    "experts in bfloat16": {"family": "qwen3_moe", "target_parameters": EXPERTS}
    | {"dtype": torch.bfloat16},
    "transposed experts": {"family": "gpt_oss", "target_parameters": EXPERTS}
    | {"sizes": {"num_local_experts": 4, "head_dim": 8}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_merged_as_peft_does_and_the_model_is_untouched(link, kind, monkeypatch):
    monkeypatch.setattr(merge, "_STEP_ELEMENTS", 100)
    monkeypatch.setattr(factors, "_BATCH_BYTES", 1000)
    model = with_lora(**KINDS[kind])
    source = sources.from_model(model)
    link.producer.register(source)
    for seed in (2, 3):
        randomise(adapters_of(model), seed)
        before = copy.deepcopy(model.state_dict())
        assert_equal(link.load(tensors=source.tensors if seed == 3 else None), merged(model))
        assert_equal(model.state_dict(), before)


def test_a_tied_head_is_sent_if_ignore_leaves_out_the_embedding():
    model = with_lora(**KINDS["a tied head"])
    expected = merged(model)
    expected["lm_head.weight"] = expected.pop("model.embed_tokens.weight")
    assert_equal(assembled(sources.from_model(model, ignore="*.embed_tokens.*")), expected)


def test_autocast_does_not_round_the_product():
    model = with_lora(dtype=torch.bfloat16)
    for each in adapters_of(model):
        each.data.normal_()
    with torch.autocast("cpu"):
        sent = assembled(sources.from_model(model))
    assert_equal(sent, merged(model))


def test_only_one_merged_tensor_exists_at_a_time():
    model, earlier = with_lora(target_modules="all-linear"), []
    own = {each.untyped_storage().data_ptr() for each in model.parameters()}
    for _, tensor in sources.from_model(model):
        assert not any(reference() for reference in earlier)
        if tensor.data_ptr() not in own:
            earlier.append(weakref.ref(tensor.untyped_storage()))
    assert len(earlier) == 14


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_during_a_merge_is_noticed(is_fused):
    model = with_lora()
    for each in adapters_of(model):
        each.grad = torch.ones_like(each)
    items = iter(sources.from_model(model))
    next(items)
    optimiser = torch.optim.AdamW(adapters_of(model), fused=is_fused)
    optimiser.step()
    with pytest.raises(weightsync.Error, match=r"q_proj\.lora_A"):
        list(items)


def test_a_partial_update_may_follow_a_drivers_merge():
    model, server = with_lora(target_modules="all-linear"), Server("engine")
    server.weights = [saved(tiny("llama", 1))]
    try:
        with Driver([server.engine]) as driver:
            driver.update(model, version=1)
            assert_equal(server.weights[0], merged(model))
            for version, (name, tensor) in enumerate(saved(tiny("llama", 2)).items(), 2):
                driver.update({name: tensor}, version=version, partial=True)
        assert_equal(server.weights[0], saved(tiny("llama", 2)))
    finally:
        server.stop()


def test_a_source_follows_the_state_of_the_adapters():
    model = with_lora()
    model.add_adapter("second", peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    randomise(adapters_of(model), 2)
    source, seen = sources.from_model(model), []
    for change in [
        lambda: None,
        lambda: model.set_adapter("second"),
        lambda: model.base_model.set_adapter(["default", "second"]),
        lambda: model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(2),
    ]:
        change()
        seen.append(assembled(source)["model.layers.0.self_attn.q_proj.weight"])
        assert_equal(assembled(source), merged(model))
    assert len({each.sum().item() for each in seen}) == 4
    with model.disable_adapter():
        assert_equal(assembled(source), saved(tiny("llama")))
    expected = merged(model)
    model.merge_adapter()
    assert_equal(assembled(source), expected)
    model.unload()
    assert_equal(assembled(source), expected)


def test_a_scaling_that_a_hot_swap_changes_in_place_is_followed():
    model = with_lora()
    prepare_model_for_compiled_hotswap(model)
    source, adapter = sources.from_model(model), sources.lora_adapter(model, "policy")
    before = products(assembled(adapter.items()))
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"].fill_(1)
    assert_equal(assembled(source), merged(with_lora(lora_alpha=2)))
    assert_equal(products(assembled(adapter.items())), {n: t / 4 for n, t in before.items()})


def test_an_adapter_that_transformers_has_added_is_merged():
    model = tiny("llama")
    earlier = sources.from_model(model)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=8, target_modules=ATTENTION))
    randomise(adapters_of(model), 1)
    assert_equal(assembled(sources.from_model(model)), merged(with_lora()))
    with pytest.raises(weightsync.InvalidError, match="given a LoRA since"):
        list(earlier)


LORA = partial(peft.LoraConfig, target_modules=["q_proj"], task_type="CAUSAL_LM")
UNSUPPORTED = {
    "q_proj' has the LoRA variant ALoraLinearVariant": LORA(alora_invocation_tokens=[1]),
    "TrainableTokensWrapper": LORA(trainable_token_indices=[1]),
    "without lora_bias": LORA(lora_bias=True),
    "is IA3": peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    "is LOHA": peft.LoHaConfig(target_modules=["q_proj"]),
    "is PROMPT_TUNING": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_another_kind_of_adapter_is_refused_by_name(message):
    model = peft.get_peft_model(tiny("llama"), UNSUPPORTED[message])
    with pytest.raises(weightsync.UnsupportedError, match=message):
        sources.from_model(model)


def test_the_model_that_a_refusal_recommends_is_taken():
    model = peft.get_peft_model(tiny("llama"), UNSUPPORTED["is IA3"]).merge_and_unload()
    assert_equal(assembled(sources.from_model(model).items()), saved(model))


def test_a_lora_over_quantised_weights_is_refused_by_name():
    model = with_lora()
    layer = model.base_model.model.model.layers[1].self_attn.v_proj.base_layer
    layer.weight.data = layer.weight.data.to(torch.float8_e4m3fn)
    with pytest.raises(weightsync.UnsupportedError, match=r"v_proj\.weight' is quantised"):
        list(sources.from_model(model))


SHARDED = [
    *((each, "all linear layers") for each in ("DDP", "FSDP2 outside", "FSDP2 inside", "ZeRO-3")),
    *((each, "attention") for each in ("FSDP1 by leaves", "FSDP1 with original parameters")),
    *(("FSDP2", each) for each in ("experts", "embedding and head", "biases", "modules to save")),
    *(("FSDP1 with original parameters", each) for each in ("over experts", "a tied head")),
]


@pytest.mark.parametrize(("wrapping", "kind"), SHARDED)
def test_ranks_merge_their_own_shards_and_share_only_the_adapter(
    processes, endpoint, wrapping, kind
):
    build = partial(with_lora, **KINDS[kind])
    (before, after), collectives = run(processes, endpoint, build, wrapping)
    model = build()
    assert_equal(before, merged(model))
    step(model)
    assert_took_step(before, after, merged(model))
    adapter = sum(each.numel() for name, each in model.named_parameters() if "lora_" in name)
    # The second update was given its list. Two more elements show that the ranks agree.
    if wrapping == "ZeRO-3":  # It keeps some parameters gathered.
        assert collectives[1] <= adapter + 2
    else:
        assert collectives[1] == (0 if wrapping == "DDP" else adapter + 2)
