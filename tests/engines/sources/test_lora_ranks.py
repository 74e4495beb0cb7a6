"""Ranks that would wait for each other in a merge's collective calls."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lora_models import merged, with_lora
from ranks import SIZE, results, wrapped

import weightsync
from engine_server import Server
from saved_models import assert_equal
from support import producer_on
from weightsync import sources
from weightsync.integrations import Driver
from weightsync.sources._lora import factors, merge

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


@pytest.mark.parametrize(("wrapping", "rank"), list(zip(WRAPPINGS, (1, 0), strict=True)))
def test_ranks_whose_adapters_differ_all_fail(processes, endpoint, wrapping, rank):
    ranks = [each.submit(disable_on_one_rank, endpoint, wrapping, rank) for each in processes]
    assert all("differ in their active adapters" in reason for reason in results(ranks))


def fail_on_one_rank(endpoint, rank, fault, shapes):
    """Gives the first update's error, and the engine's weights after the second."""
    model = wrapped(with_lora(), "FSDP2")
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    faults = {
        "cannot be sent": mock.patch.dict(layer.lora_variant, default=object()),
        "no memory": mock.patch.object(merge, "_merged", side_effect=MemoryError("no memory")),
    }
    server = Server("engine")
    server.weights = [{name: torch.zeros(shape) for name, shape in shapes.items()}]
    place = {"rank": dist.get_rank(), "world_size": SIZE}
    try:
        with Driver([server.engine], endpoint, **place) as driver:
            with (
                mock.patch.object(factors, "_BATCH_BYTES", 100),
                faults[fault] if dist.get_rank() == rank else nullcontext(),
                pytest.raises((weightsync.Error, MemoryError)) as failure,
            ):
                driver.update(model, version=1)
            assert fault == "no memory" or "pause" not in server.steps
            driver.update(model, version=2)
    finally:
        server.stop()
    return str(failure.value), {name: each.numpy() for name, each in server.weights[0].items()}


@pytest.mark.parametrize(
    ("rank", "fault"), [(0, "cannot be sent"), (1, "cannot be sent"), (2, "no memory")]
)
def test_a_rank_that_cannot_merge_fails_all_and_the_next_update_works(
    processes, endpoint, rank, fault
):
    expected = merged(with_lora())
    job = endpoint, rank, fault, {name: each.shape for name, each in expected.items()}
    ranks = results([each.submit(fail_on_one_rank, *job) for each in processes])
    assert all(fault in reason for reason, _ in ranks)
    assert_equal({name: torch.tensor(each) for name, each in ranks[0][1].items()}, expected)


def publish_without_rank_1(endpoint, publishes):
    source = sources.from_model(wrapped(with_lora(), "FSDP2"))
    place = {"rank": dist.get_rank(), "world_size": SIZE, "accept_timeout": 60 if publishes else 1}
    reason = ""
    with producer_on(endpoint, **place) as producer:
        if dist.get_rank() != 1 or publishes:
            with pytest.raises(weightsync.Error) as failure:
                producer.publish(
                    {"w": torch.ones(1)} if dist.get_rank() == 1 else source, version=1
                )
            reason = str(failure.value)
        dist.barrier()
    return reason


@pytest.mark.parametrize(
    ("publishes", "message"), [(False, "rank"), (True, "the same kind of source")]
)
def test_no_rank_begins_a_merge_that_another_does_not_join(processes, endpoint, publishes, message):
    ranks = results(
        [each.submit(publish_without_rank_1, endpoint, publishes) for each in processes]
    )
    assert message in ranks[0]
    assert message in ranks[2]
