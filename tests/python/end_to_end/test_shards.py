"""Shards as the values of a mapping, between ranks that are threads of this process."""

import time

import numpy as np
import pytest
import torch

import weightsync
from sharding import (
    Replica,
    Trainer,
    attempt,
    bytes_received,
    outcome_of,
    row_shards,
    succeeded,
    sync,
)
from support import PATIENCE, assert_same, consumer_on, load_all, weights_of
from weightsync import Shard, _native

SPEC = {
    "embed": (torch.bfloat16, (50, 24)),
    "short": (torch.float32, (2, 17)),
    "cube": (torch.int16, (5, 4, 3), "permuted"),
}
GRID = torch.arange(24.0).view(4, 6)


def by_rows(weights, size):
    return [row_shards(weights, rank, size) for rank in range(size)]


def test_row_shards_arrive_as_the_column_shards_that_each_rank_wants(endpoint):
    weights = weights_of(SPEC, 1)
    wanted = [{n: t.tensor_split(2, 1)[r] for n, t in weights.items()} for r in range(2)]
    targets = [
        {
            name: Shard(
                torch.zeros_like(own[name]),
                whole.shape,
                (0, rank * wanted[0][name].shape[1], 0)[: whole.ndim],
            )
            for name, whole in weights.items()
        }
        for rank, own in enumerate(wanted)
    ]
    report = sync(endpoint, by_rows(weights, 3), targets)
    for target, own in zip(targets, wanted, strict=True):
        assert_same({name: shard.tensor for name, shard in target.items()}, own)
    assert bytes_received(report) == [sum(t.nbytes for t in own.values()) for own in wanted]


def test_load_and_the_list_of_tensors_give_whole_ones(endpoint):
    weights = weights_of(SPEC, 1)
    with Trainer(endpoint, 3) as trainer, consumer_on(endpoint) as consumer:
        sent = trainer.start(by_rows(weights, 3))
        update = consumer.poll()
        assert {t.name: t.shape for t in update.tensors} == {n: t.shape for n, t in weights.items()}
        assert_same(load_all(update), weights)
        reports = succeeded([future.result(PATIENCE) for future in sent])
    assert all(report.committed == reports[0].committed for report in reports)


@pytest.mark.parametrize("sequence", [list, tuple])
def test_a_name_may_have_several_regions_on_either_side(link, sequence):
    held = [Shard(GRID[3:], (4, 6), (3, 0)), Shard(GRID[:3].numpy(), (4, 6), (0, 0))]
    target = np.zeros((2, 2, 2), np.float32)
    wanted = [Shard(target[0], (4, 6), (2, 4)), Shard(target[1].T, (4, 6), (0, 1))]
    link.apply({"w": sequence(held)}, {"w": sequence(wanted)})
    np.testing.assert_array_equal(target, torch.stack([GRID[2:, 4:], GRID[:2, 1:3].T]))


def test_a_shard_that_moves_in_the_whole_or_in_memory_is_noticed(link):
    first, second = torch.zeros(1, 6), torch.zeros(1, 6)
    for tensor, row in ((first, 0), (first, 2), (second, 2)):
        link.apply({"w": GRID}, {"w": Shard(tensor, (4, 6), (row, 0))})
        assert torch.equal(tensor[0], GRID[row])
    link.apply({"w": GRID[:1]}, {"w": second})
    assert torch.equal(second[0], GRID[0])

    halves = [Shard(GRID[:2], (4, 6), (0, 0)), Shard(GRID[2:], (4, 6), (2, 0))]
    link.producer.register({"w": halves})
    assert_same(link.load(), {"w": GRID})
    halves[:] = Shard(GRID[:2], (4, 6), (2, 0)), Shard(GRID[2:], (4, 6), (0, 0))
    assert_same(link.load(), {"w": GRID.roll(2, 0)})
    halves[0].tensor = -GRID[:2]
    assert_same(link.load(), {"w": torch.cat([GRID[2:], -GRID[:2]])})


def test_equal_shards_reuse_the_plan_even_if_they_are_made_anew(link, monkeypatch):
    target = torch.zeros(4, 6)
    link.apply(row_shards({"w": GRID}, 0, 1), row_shards({"w": target}, 0, 2))
    monkeypatch.delattr(_native, "Table")
    link.apply(row_shards({"w": GRID}, 0, 1), row_shards({"w": target.zero_()}, 0, 2))
    assert torch.equal(target[:2], GRID[:2])


def test_a_registered_shard_whose_storage_was_freed_is_refused(link):
    tensor = GRID.clone()
    link.producer.register({"w": Shard(tensor, (8, 6), (0, 0))})
    tensor.untyped_storage().resize_(0)
    with pytest.raises(weightsync.InvalidError, match="'w' needs 96 bytes of storage"):
        link.producer.publish(version=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shard(GRID, (4, 6), (0,)), "one number for each"),
        (lambda: Shard(GRID, (4, 6), (0, -1)), "offset .* negative"),
        (lambda: Shard(GRID, (4, 2**63), (0, 0)), "global_shape .* too large"),
        (lambda: Shard(GRID, (4, 6.0), (0, 0)), "global_shape must be a sequence of integers"),
        (lambda: Shard(GRID, (24,), (0,)), r"'w' has 2 dimensions, but .* \(24,\)"),
        (lambda: Shard(GRID, (5, 6), (2, 0)), "w.* does not lie within"),
        (lambda: Shard("text", (4, 6), (0, 0)), "'w' is a str"),
        (lambda: Shard(GRID.to("meta"), (4, 6), (0, 0)), "'w' is on the meta device"),
        (lambda: [], "'w' is an empty list"),
        (lambda: [GRID], "'w' is a list, not a tensor or a list of"),
    ],
)
def test_a_bad_shard_is_refused(link, make, message):
    with pytest.raises(weightsync.InvalidError, match=message):
        link.producer.register({"w": make()})


def test_an_iterator_with_no_list_takes_only_shards_that_are_whole(link):
    assert_same(link.load(iter(row_shards({"w": GRID}, 0, 1).items())), {"w": GRID})
    half = row_shards({"w": GRID}, 0, 2)
    with pytest.raises(weightsync.UnsupportedError, match="'w' is only a part of a whole"):
        link.producer.publish(half.items(), version=2)
    with pytest.raises(weightsync.UnsupportedError, match="'w' is only a part of a whole"):
        link.producer.publish({"w": GRID}, version=2, transform=lambda *_: [half["w"]])


def test_several_ranks_cannot_publish_iterators_with_no_list(endpoint):
    with Trainer(endpoint, 2) as trainer:
        iterators = [iter({"w": GRID}.items()) for _ in range(2)]
        for error in trainer.publish(iterators):
            assert isinstance(error, weightsync.UnsupportedError)
            assert "tensors=" in str(error)
    assert [list(iterator) for iterator in iterators] == [[], []]


def test_a_gap_is_named_and_nothing_is_written(endpoint):
    target = torch.zeros(4, 6)
    held = by_rows({"layer.w": GRID}, 4)
    del held[2]
    reports, (error,) = attempt(endpoint, held, [{"layer.w": target}])
    for outcome in (error, *reports):
        assert isinstance(outcome, weightsync.Error)
        assert "layer.w" in str(outcome)
        assert "2:3" in str(outcome)
    assert not target.any()


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("fault", ["tensor", "iterator", "nothing"])
def test_a_rank_that_cannot_publish_fails_the_others_and_they_go_on_in_step(
    endpoint, culprit, fault
):
    good, target = by_rows({"w": GRID}, 3), torch.zeros(4, 6)
    bad = list(good)
    bad[culprit], reason = {
        "tensor": ({"w": GRID.to("meta")}, "meta device"),
        "iterator": (iter([("w", GRID)]), "tensors="),
        "nothing": (None, "nothing to publish"),
    }[fault]
    with Trainer(endpoint, 3) as trainer, Replica(endpoint, 1) as replica:
        for rank, error in enumerate(trainer.publish(bad)):
            assert reason in str(error)
            assert rank == culprit or f"rank {culprit}" in str(error)
        applied = replica.start([{"w": target}])
        succeeded([*trainer.publish(good, 2), applied[0].result(PATIENCE)])
        assert replica.consumers[0].version == 2
    assert torch.equal(target, GRID)


def test_a_rank_that_never_publishes_costs_the_others_only_their_timeout(endpoint):
    with Trainer(endpoint, 2, timeout=0.5) as trainer:
        started = time.monotonic()
        error = outcome_of(trainer.producers[0].publish, {"w": GRID}, version=1)
    assert isinstance(error, weightsync.TimeoutError)
    assert time.monotonic() - started < PATIENCE / 4


def test_no_rank_of_a_replica_serves_if_one_has_a_bad_target(endpoint):
    targets = [{"w": torch.zeros(4, 6)}, {"w": Shard(torch.zeros(6), (4, 6), (0, 0))}]
    with Trainer(endpoint, 2, consumers=2) as trainer, Replica(endpoint, 2) as replica:
        applied = replica.start(targets)
        reports = trainer.publish(by_rows({"w": GRID}, 2))
        for outcome in (*reports, *(future.result(PATIENCE) for future in applied)):
            assert isinstance(outcome, weightsync.Error)
        assert "has 1 dimensions" in str(reports[1])
        assert [consumer.version for consumer in replica.consumers] == [None, None]


def test_a_consumer_that_never_greets_a_rank_is_not_waited_for_by_it(tmp_path):
    endpoint, socket = f"ipc://{tmp_path}/s", tmp_path / "s.rank1"
    held, target = by_rows({"w": GRID}, 2), torch.zeros(4, 6)
    with (
        Trainer(endpoint, 2, timeout=2 * PATIENCE, accept_grace=PATIENCE) as trainer,
        Replica(endpoint, 1) as near,
    ):
        applied = near.start([{"w": target}])
        succeeded([*trainer.publish(held), applied[0].result(PATIENCE)])
        socket.unlink()
        with consumer_on(endpoint, name="far", timeout=1, accept_timeout=PATIENCE) as far:
            published = trainer.start(held, 2)
            update = far.poll()
            applied = near.start([{"w": target}])
            with pytest.raises(weightsync.TimeoutError, match=r"rank 1 .* could not be reached"):
                update.apply({"w": torch.zeros(4, 6)})
        *_, report = succeeded([future.result(PATIENCE) for future in (*applied, *published)])
    assert [consumer.name for consumer in report.committed] == ["r0"]
    assert [consumer.name for consumer in report.failed] == ["far"]


def test_ranks_may_differ_in_how_they_send(endpoint):
    settings = [
        {"transport": "shm", "digest": False},
        {"transport": "tcp", "delta": True, "consumers": 7},
        {"chunk_size": 64},
    ]
    target = torch.zeros(6, 40)
    with Trainer(endpoint, 3, by_rank=settings) as trainer, Replica(endpoint, 1) as replica:
        for version in (1, 2):
            whole = torch.arange(240.0).view(6, 40) + version
            applied = replica.start([{"w": target}])
            reports = trainer.publish(by_rows({"w": whole}, 3), version)
            succeeded([*reports, applied[0].result(PATIENCE)])
            assert torch.equal(target, whole)


def test_ranks_that_send_a_name_as_different_dtypes_all_fail(endpoint):
    with Trainer(endpoint, 2, by_rank=[{}, {"dtype": "bfloat16"}]) as trainer:
        for error in trainer.publish(by_rows({"w": GRID}, 2)):
            assert isinstance(error, weightsync.MismatchError)
            assert "has w as float32 [4, 6], but rank 1 has it as bfloat16" in str(error)
