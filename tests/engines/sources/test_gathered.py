"""Updates while a trainer has gathered its parameters, and perhaps changed them."""

from contextlib import nullcontext
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from lora_models import with_lora
from ranks import SIZE, results, wrapped
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

import weightsync
from engine_server import Server
from saved_models import assembled, tiny
from weightsync import sources
from weightsync.integrations import Driver

FLATTENED = ["FSDP1 with original parameters", "FSDP1 by leaves", "ZeRO-3"]


def gathered(model, **options):
    if isinstance(model, FullyShardedDataParallel):
        return model.summon_full_params(model, writeback=False, **options)
    return deepspeed.zero.GatheredParameters(list(model.parameters()))


def assert_arrives(endpoint, weights, expected, world_size=SIZE):
    server = Server("engine") if dist.get_rank() == 0 else None
    place = {"rank": dist.get_rank(), "world_size": world_size}
    try:
        if server:
            server.weights = [tiny("llama", 1).state_dict()]
        with Driver([server.engine] if server else [], endpoint, **place) as driver:
            driver.update(weights, version=1)
        if server:
            torch.testing.assert_close(server.weights[0], expected)
    finally:
        if server:
            server.stop()


def merge_and_update(endpoint, wrapping):
    inner, expected = with_lora(), with_lora().merge_and_unload().state_dict()
    model = wrapped(inner, wrapping)
    source = sources.from_model(model)
    with gathered(model):
        inner.merge_adapter()
        assert_arrives(f"{endpoint}-within", source, expected)
        inner.unmerge_adapter()
    assert_arrives(f"{endpoint}-after", source, expected)


@pytest.mark.parametrize("wrapping", FLATTENED)
def test_a_lora_that_is_merged_into_gathered_weights_arrives(processes, endpoint, wrapping):
    results([each.submit(merge_and_update, endpoint, wrapping) for each in processes])


def change_and_update_alone(endpoint, wrapping, options):
    inner, expected = tiny("llama"), tiny("llama").state_dict()
    expected["lm_head.weight"] += 1
    model = wrapped(inner, wrapping)
    source = sources.from_model(model)
    with gathered(model, **options):
        if dist.get_rank() == 0:
            inner.lm_head.weight.data = inner.lm_head.weight.data + 1
            assert_arrives(endpoint, source, expected, world_size=1)
        elif options:
            with pytest.raises(weightsync.InvalidError, match="only rank 0 has"):
                list(source)
    dist.barrier()


@pytest.mark.parametrize(
    ("wrapping", "options"), [("ZeRO-3", {}), ("FSDP1", {}), ("FSDP1", {"rank0_only": True})]
)
def test_one_rank_sends_what_it_has_gathered_and_changed(processes, endpoint, wrapping, options):
    job = partial(change_and_update_alone, endpoint, wrapping, options)
    results([each.submit(job) for each in processes])


def unshard_and_read(changes):
    model = wrapped(with_lora(), "FSDP2")
    source = sources.from_model(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.unshard()
    if changes:
        model.lm_head.weight.data += 1
    refusal = pytest.raises(weightsync.InvalidError, match="differs from its shard")
    for read in (lambda: source, lambda: sources.from_model(model)):
        with refusal if changes else nullcontext():
            assert len(assembled(read())) == len(tiny("llama").state_dict())


@pytest.mark.parametrize("changes", [False, True])
def test_fsdp2s_gathered_copies_are_refused_only_if_they_were_changed(processes, changes):
    results([each.submit(unshard_and_read, changes) for each in processes])
