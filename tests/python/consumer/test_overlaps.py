"""Destinations that share memory get the same bytes there, or the update is refused."""

import pytest
import torch

import weightsync
from sharding import outcome_of
from support import PATIENCE, Link, assert_same
from weightsync import Shard

VIEWS = {
    "rows": lambda memory: {"a": memory[:4], "b": memory[3:]},
    "columns": lambda memory: {"a": memory[:, :4], "b": memory[:, 3:]},
    "a row and a column": lambda memory: {"a": memory[2], "b": memory[:, 3]},
    "a transpose": lambda memory: {"a": memory, "b": memory.T},
    "a reshape": lambda memory: {"a": memory, "b": memory.view(-1)},
    "another dtype": lambda memory: {"a": memory, "b": memory.view(torch.int32)},
}


@pytest.fixture(params=["in-place", "atomic"])
def link(request, endpoint):
    with Link(endpoint, consumer={"apply": request.param}) as ends:
        ends.consumer.poll(0)
        yield ends


def grid(device="cpu"):
    return torch.arange(1.0, 37.0, device=device).view(6, 6)


def apart(weights):
    return {name: tensor + i for i, (name, tensor) in enumerate(weights.items())}


def refuse(link, weights, target, match, **options):
    sent, update = link.offer(weights, **options)
    with pytest.raises(weightsync.MismatchError, match=match):
        update.apply(target)
    outcome_of(sent.result, PATIENCE)


@pytest.mark.parametrize("kind", VIEWS)
def test_different_tensors_are_refused_before_a_write(link, kind):
    memory = torch.zeros(6, 6)
    refuse(link, apart(VIEWS[kind](grid())), VIEWS[kind](memory), "overlap in memory")
    assert (link.consumer.state, memory.any()) == ("empty", False)


@pytest.mark.parametrize("kind", VIEWS)
def test_tensors_that_overlap_alike_in_the_trainer_arrive(link, kind, device):
    target = VIEWS[kind](torch.zeros(6, 6, device=device))
    link.apply(VIEWS[kind](grid(device)), target)
    assert_same(target, VIEWS[kind](grid()))


def test_an_iterator_is_judged_by_what_the_destinations_hold_afterwards(link):
    target = VIEWS["rows"](torch.zeros(6, 6))
    link.apply(iter(VIEWS["rows"](grid()).items()), target)
    refuse(link, iter(apart(VIEWS["rows"](grid())).items()), target, "sent different values")
    assert link.consumer.dirty


def test_regions_of_one_tensor_may_overlap_only_where_they_are_the_same_elements(link):
    memory = torch.zeros(6, 6)
    top = Shard(memory[:4], (6, 6), (0, 0))
    refuse(link, {"a": grid()}, {"a": [top, Shard(memory[1:5], (6, 6), (2, 0))]}, "overlap")
    assert not memory.any()
    link.apply({"a": grid()}, {"a": [top, Shard(memory[2:], (6, 6), (2, 0))]})
    assert torch.equal(memory, grid())


def test_destinations_that_only_interleave_are_taken(link):
    def cut(memory):
        return {"a": memory[::2, ::3], "b": memory[1::2], "c": memory[::2, 1::3]}

    target = cut(torch.zeros(6, 6))
    link.apply(apart(cut(grid())), target)
    assert_same(target, apart(cut(grid())))


def test_a_partial_update_does_not_write_over_a_destination_that_it_leaves_out(link):
    target = VIEWS["rows"](torch.zeros(6, 6))
    link.apply(VIEWS["rows"](grid()), target)
    refuse(link, {"a": torch.zeros(4, 6)}, target, "leaves out b, but would overw", partial=True)
    assert_same(target, VIEWS["rows"](grid()))
