"""An update that brings a consumer nothing, or too little to use, is not a version."""

import pytest
import torch

import weightsync
from sharding import Trainer, outcome_of
from support import PATIENCE, SMALL, Link, assert_same, load_all, weights_of
from weightsync import Shard

NOTHING = {
    "an empty mapping": dict,
    "a spent iterator": lambda: iter(()),
    "a module with no weights": torch.nn.ReLU,
    "empty tensors": lambda: {"a": torch.ones(0, 3)},
}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("kind", NOTHING)
def test_a_full_update_with_no_bytes_is_not_offered(link, kind, wait):
    with pytest.raises(weightsync.InvalidError, match="must have some weights"):
        link.producer.publish(NOTHING[kind](), version=1, wait=wait)
    assert link.consumer.poll(0) is None


def test_an_iterator_of_empty_tensors_fails_at_its_end(link):
    sent, update = link.offer(iter([("a", torch.ones(0))]))
    with pytest.raises(weightsync.AbortedError, match="all its tensors are empty"):
        load_all(update)
    assert isinstance(outcome_of(sent.result, PATIENCE), weightsync.InvalidError)
    assert link.consumer.version is None


def test_one_rank_may_have_nothing_but_not_all(endpoint):
    with Trainer(endpoint, 2) as trainer, weightsync.Consumer(endpoint) as consumer:
        assert all("must have some weights" in str(each) for each in trainer.publish([{}, {}]))
        sent = trainer.start([{}, weights_of(SMALL, 1)])
        assert_same(load_all(consumer.poll()), weights_of(SMALL, 1))
        assert [future.result(PATIENCE).version for future in sent] == [1, 1]


@pytest.mark.parametrize("given", [dict, lambda weights: iter(weights.items())])
@pytest.mark.parametrize("options", [{}, {"only": "steps"}])
def test_a_target_that_gets_none_of_a_full_update_refuses_it(link, given, options):
    sent, update = link.offer(given(weights_of(SMALL, 1)))
    with pytest.raises(weightsync.MismatchError, match="no bytes that this consumer takes"):
        update.apply({"model.steps": torch.zeros(())}, strict=False, **options)
    assert "embed.weight" in str(outcome_of(sent.result, PATIENCE))
    assert link.consumer.version is None


def test_a_target_of_empty_shards_wants_nothing(link):
    link.apply({"a": torch.ones(4)}, {"a": Shard(torch.zeros(0), (4,), (0,))})
    assert link.consumer.version == 1


@pytest.mark.parametrize("given", [dict, lambda weights: iter(weights.items())])
def test_fp8_values_are_not_taken_without_their_scales_unless_they_are_selected(endpoint, given):
    target = {"w": torch.zeros(4, 4, dtype=torch.float8_e4m3fn)}
    with Link(endpoint, {"fp8": "w"}) as link:
        sent, update = link.offer(given({"w": torch.ones(4, 4)}))
        with pytest.raises(weightsync.MismatchError, match="their scales w_scale_inv"):
            update.apply(target, strict=False)
        outcome_of(sent.result, PATIENCE)
        link.apply(given({"w": torch.ones(4, 4)}), target, only="w")
    assert (target["w"].float() == 448).all()
