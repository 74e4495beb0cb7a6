"""A model that three ranks have wrapped and sharded, beside the same model in one process."""

from functools import partial

import pytest
import torch
from ranks import WRAPPINGS, assert_took_step, float8, fsdp1, original, results, run, step, zero3

import weightsync
from saved_models import assembled, assert_equal, saved, tiny
from support import producer_on
from weightsync import sources

OPTIONS = {
    "FSDP2 by columns": {"intermediate_size": 60, "family": "llama"},
    # Its kernels take multiples of 16, and its gathers only even shards.
    "FSDP2 in float8": {"family": "llama", "vocab_size": 48, "hidden_size": 96}
    | {"intermediate_size": 48},
}
# These compute the step's gradients with fewer bits than the one process does.
TOLERANCES = {"FSDP2 in float8": 0.3, "FSDP1 in bfloat16": 0.1, "FSDP1 with no shards": 0.1}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_ranks_send_the_checkpoint_with_no_collective_call(processes, endpoint, wrapping):
    build = partial(tiny, **{"family": "mixtral"} | OPTIONS.get(wrapping, {}))
    (before, after), collectives = run(processes, endpoint, build, wrapping)
    model = build()
    assert_equal(before, saved(model))
    step(model)
    assert_took_step(before, after, saved(model), TOLERANCES.get(wrapping, 1e-4))
    assert collectives == (0, 0)


def tied():
    return tiny("qwen3_moe", tie_word_embeddings=True)


@pytest.mark.parametrize("wrapping", ["FSDP1", "FSDP2", "ZeRO-3"])
def test_a_tied_head_and_fewer_experts_than_ranks(processes, endpoint, wrapping):
    (before, _), _ = run(processes, endpoint, tied, wrapping)
    expected = saved(tied())
    assert_equal(before, expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})


def test_float8_wrappers_give_the_optimisers_values_without_fsdp():
    model = tiny("llama", vocab_size=64, intermediate_size=48)
    expected = saved(model)
    assert_equal(assembled(sources.from_model(float8(model)).items()), expected)


def publish_alone(endpoint, wrap):
    source = sources.from_model(wrap(tiny("mixtral")))
    with producer_on(endpoint) as producer, pytest.raises(weightsync.InvalidError) as refusal:
        producer.publish(source, version=1)
    return str(refusal.value)


@pytest.mark.parametrize("wrap", [fsdp1, zero3])
def test_one_rank_alone_cannot_send_its_part_as_the_model(processes, endpoint, wrap):
    ranks = [
        each.submit(publish_alone, f"{endpoint}-{n}", wrap) for n, each in enumerate(processes)
    ]
    assert all("holds only a part" in reason for reason in results(ranks))


def give_other_memory():
    model = original(tiny("llama"))
    source = sources.from_model(model)
    step(model)
    for parameter in model.parameters():
        parameter.data = torch.full_like(parameter, 7)
    tensors = torch.cat([each.flatten() for each in assembled(source.items()).values()])
    return tensors[~tensors.isnan()].unique().tolist()


def test_a_parameter_that_fsdp1_has_yet_to_take_in_is_sent(processes):
    assert results([each.submit(give_other_memory) for each in processes]) == [[7]] * 3


def offload_to_nvme():
    engine = zero3(tiny("llama"))
    engine.module.lm_head.weight.ds_tensor.final_location = "nvme"
    with pytest.raises(weightsync.UnsupportedError) as refusal:
        sources.from_model(engine)
    return str(refusal.value)


def test_a_partition_that_is_marked_as_on_nvme_is_refused_by_name(processes):
    for reason in results([each.submit(offload_to_nvme) for each in processes]):
        assert "'lm_head.weight' on NVMe" in reason
