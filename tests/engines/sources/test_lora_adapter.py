"""A LoRA alone. The engines' own tests take it into real servers."""

from functools import partial

import peft
import pytest
import torch
from lora_models import EXPERTS, merged, products, with_lora
from ranks import assert_took_step, original, results, run, step, zero3

import weightsync
from saved_models import assert_equal, saved, tiny
from weightsync import sources

source_of = partial(sources.lora_adapter, name="policy")
build = partial(with_lora, use_rslora=True, r=4, rank_pattern={"k_proj": 1})


def applied(adapter):
    base, added = saved(tiny("llama")), products(adapter)
    return {name: weight + added.get(name, 0) for name, weight in base.items()}


def test_its_tensors_need_no_scaling_and_keep_their_addresses(link):
    model = build()
    source = source_of(model)
    assert_equal(applied(link.load(source)), merged(model))
    first = [each.data_ptr() for each in source.values()]
    assert [each.data_ptr() for each in source.values()] == first


@pytest.mark.parametrize(
    "wrapping", ["DDP", "FSDP2 outside", "FSDP1 by leaves", "FSDP1 inside", "ZeRO-3"]
)
def test_ranks_send_it_with_no_collective_call(processes, endpoint, wrapping):
    versions, collectives = run(processes, endpoint, build, wrapping, source_of)
    before, after = map(applied, versions)
    model = build()
    assert_equal(before, merged(model))
    step(model)
    assert_took_step(before, after, merged(model))
    assert collectives == (0, 0)


NOT_ALONE = {
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "has a DoRA": {"use_dora": True},
    "trains biases": {"bias": "all"},
    "has a lora_bias": {"sizes": {"attention_bias": True}, "lora_bias": True},
    "'pissa'": {"init_lora_weights": "pissa"},
    "gate_up_proj' has a LoRA": {"family": "mixtral", "target_parameters": EXPERTS},
}


@pytest.mark.parametrize("message", NOT_ALONE)
def test_an_adapter_that_does_not_give_the_model_by_itself_is_refused(message):
    with pytest.raises(weightsync.UnsupportedError, match=message):
        list(source_of(with_lora(**NOT_ALONE[message])))


def test_another_trained_tensor_is_refused_unless_it_is_ignored():
    model = with_lora()
    model.base_model.model.lm_head.requires_grad_()
    with pytest.raises(weightsync.UnsupportedError, match=r"'lm_head\.weight' is trained too"):
        list(source_of(model))
    assert len(source_of(model, ignore="lm_head.*")) == 16


@pytest.mark.parametrize(
    ("ignore", "message"),
    [("*v_*", r"v_proj\.weight', whose LoRA"), ("lm_head.*,vhead.*", "'vhead.*matches none")],
)
def test_ignore_may_neither_drop_a_lora_nor_match_nothing(ignore, message):
    with pytest.raises(weightsync.InvalidError, match=message):
        list(source_of(with_lora(), ignore=ignore))


def test_ignore_may_drop_the_lora_of_a_value_head():
    model = torch.nn.ModuleDict({"policy": tiny("llama"), "v_head": torch.nn.Linear(32, 1)})
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_head"]), model)
    assert len(source_of(model, ignore="v_head.*")) == 4


def refusal_of_trained_head(wrap):
    model = with_lora()
    model.base_model.model.lm_head.requires_grad_()
    with pytest.raises(weightsync.UnsupportedError) as refusal:
        list(source_of(wrap(model)))
    return str(refusal.value)


@pytest.mark.parametrize("wrap", [original, zero3])
def test_another_trained_tensor_is_found_among_flattened_ones(processes, wrap):
    for reason in results([each.submit(refusal_of_trained_head, wrap) for each in processes]):
        assert "'lm_head.weight' is trained too" in reason


def test_an_adapter_that_is_absent_disabled_or_merged_is_refused():
    model = with_lora()
    with model.disable_adapter():
        for each in (model, tiny("llama")):
            with pytest.raises(weightsync.InvalidError, match="no active LoRA"):
                list(source_of(each))
    model.merge_adapter()
    with pytest.raises(weightsync.UnsupportedError, match="unmerge_adapter"):
        list(source_of(model))
