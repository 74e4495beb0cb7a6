"""Ranks that would wait for each other in a merge's collective calls."""

from contextlib import nullcontext

import pytest
import torch.distributed as dist
from lora_models import with_lora
from ranks import SIZE, results, wrapped

import weightsync
from engine_server import Server
from support import producer_on
from weightsync import sources
from weightsync.integrations import Driver

WRAPPINGS = ["FSDP2", "FSDP1 by leaves"]


def refusal_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except weightsync.InvalidError as error:
        return str(error)
    return ""


def refusal_of_update(endpoint, model, world_size):
    server = Server("engine")
    try:
        with Driver([server.engine], endpoint, rank=dist.get_rank(), world_size=world_size) as own:
            reason = refusal_of(own.update, model, version=1)
        assert "pause" not in server.steps
        return reason
    finally:
        server.stop()


def update_alone(endpoint, wrapping):
    model = wrapped(with_lora(), wrapping)
    if dist.get_rank():
        return []
    source = sources.from_model(model)
    with producer_on(f"{endpoint}-bare") as producer:
        return [
            refusal_of(producer.register, source),
            refusal_of(producer.publish, source, version=1),
            refusal_of_update(endpoint, model, 1),
        ]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_one_rank_alone_is_refused_before_it_waits_for_the_others(processes, endpoint, wrapping):
    reasons, *_ = results([each.submit(update_alone, endpoint, wrapping) for each in processes])
    assert [f"{SIZE} ranks must merge" in each for each in reasons] == [True] * 3


def disable_on_one_rank(endpoint, wrapping, rank):
    inner = with_lora()
    model = wrapped(inner, wrapping)
    with inner.disable_adapter() if dist.get_rank() == rank else nullcontext():
        return refusal_of_update(endpoint, model, SIZE)


@pytest.mark.parametrize(("wrapping", "rank"), zip(WRAPPINGS, (1, 0), strict=True))
def test_ranks_whose_adapters_differ_all_fail(processes, endpoint, wrapping, rank):
    ranks = [each.submit(disable_on_one_rank, endpoint, wrapping, rank) for each in processes]
    assert all("differ in their active adapters" in reason for reason in results(ranks))
