"""A region that several of a producer's ranks hold must be the same on all."""

import re

import pytest
import torch

import weightsync
from sharding import Trainer, outcome_of, row_shards, succeeded
from support import PATIENCE, SMALL, assert_same, consumer_on, load_all, weights_of


def deliver(trainer, consumer, held, version=1):
    sent = trainer.start(held, version)
    loaded = load_all(consumer.poll())
    succeeded([future.result(PATIENCE) for future in sent])
    return loaded


def assert_refused(outcomes, text):
    for outcome in outcomes:
        assert isinstance(outcome, weightsync.MismatchError)
        assert text in str(outcome)


def test_one_bit_is_refused_with_the_name_and_the_ranks_before_any_offer(endpoint, device):
    held = [weights_of(SMALL, 1, device) for _ in range(3)]
    with Trainer(endpoint, 3) as trainer, consumer_on(endpoint) as consumer:
        deliver(trainer, consumer, held)
        held[2]["layer.1.weight"].view(torch.int16)[7, 3] ^= 1
        assert_refused(
            trainer.publish(held, 2),
            "ranks 0 and 2 hold different values for layer.1.weight [0:19, 0:31]",
        )
        assert (consumer.poll(0), consumer.version) == (None, 1)
        held[2]["layer.1.weight"].view(torch.int16)[7, 3] ^= 1
        assert_same(deliver(trainer, consumer, held, 3), weights_of(SMALL, 1))


def test_shards_are_compared_among_the_ranks_that_hold_them(endpoint):
    grids = [{"w": torch.arange(24.0).view(4, 6)} for _ in range(4)]
    held = [row_shards(grid, rank % 2, 2) for rank, grid in enumerate(grids)]
    with Trainer(endpoint, 4) as trainer, consumer_on(endpoint) as consumer:
        assert_same(deliver(trainer, consumer, held), grids[0])
        grids[3]["w"][3, 0] = -1
        assert_refused(trainer.publish(held, 2), "ranks 1 and 3 hold different values for w [2:4,")


def test_experts_that_each_rank_numbers_from_zero_are_refused(endpoint):
    """Swapped values have the same digests in all."""
    first, second = torch.ones(4), torch.zeros(4)
    held = [{"experts.0": first, "experts.1": second}, {"experts.0": second, "experts.1": first}]
    with Trainer(endpoint, 2) as trainer:
        outcomes = trainer.publish(held)
    assert_refused(outcomes, "ranks 0 and 1 hold different values for experts.0")
    assert re.search("also differ in experts.1", str(outcomes[0]))


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"fp8": "w,tied"}])
def test_copies_are_compared_as_they_are_sent_whatever_their_layout_and_ties(endpoint, settings):
    weight = torch.arange(60.0).view(6, 10)
    other = weight.T.contiguous().T.bfloat16()
    held = [{"w": weight, "tied": weight}, {"w": other, "tied": other.clone()}]
    with Trainer(endpoint, 2, **settings) as trainer, consumer_on(endpoint) as consumer:
        deliver(trainer, consumer, held)
        held[1]["tied"][5, 9] = 0
        assert_refused(trainer.publish(held, 2), "different values for tied")


def test_snapshots_are_compared(endpoint):
    with Trainer(endpoint, 2) as trainer:
        deliveries = [
            producer.publish(weights_of(SMALL, rank), version=1, wait=False)
            for rank, producer in enumerate(trainer.producers)
        ]
        assert_refused([outcome_of(each.wait, PATIENCE) for each in deliveries], "embed.weight")


def test_only_all_ranks_together_turn_it_off(endpoint):
    held = [{"a": torch.zeros(2)}, {"a": torch.ones(2)}]
    with Trainer(endpoint, 2, [{"digest": False}, {}]) as trainer:
        assert_refused(trainer.publish(held), "different values for a")
    with Trainer(endpoint, 2, digest=False) as trainer, consumer_on(endpoint) as consumer:
        assert list(deliver(trainer, consumer, held)) == ["a"]
