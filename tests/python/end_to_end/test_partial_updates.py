"""A partial update commits only where every tensor that it leaves out is as the trainer has it."""

import numpy as np
import pytest
import torch

import weightsync
from sharding import outcome_of
from support import PATIENCE, SMALL, Link, assert_same, load_all, weights_of

FIRST, SECOND, THIRD = "embed.weight", "layer.0.weight", "layer.1.weight"


@pytest.fixture(params=["in-place", "atomic"])
def link(request, endpoint):
    with Link(endpoint, consumer={"apply": request.param}) as ends:
        ends.consumer.poll(0)
        yield ends


@pytest.fixture
def in_place(endpoint):
    with Link(endpoint) as ends:
        yield ends


def some(version, *names):
    return {name: weights_of(SMALL, version)[name] for name in names}


def started(link):
    target = weights_of(SMALL, 0)
    link.apply(weights_of(SMALL, 1), target)
    return target


def apply_partial(link, weights, target, **options):
    """Raises the consumer's error, which an atomic one may get from its poll."""
    link.version += 1
    sent = link.thread.submit(link.producer.publish, weights, version=link.version, partial=True)
    try:
        link.consumer.poll(PATIENCE).apply(target, **options)
    finally:
        outcome_of(sent.result, PATIENCE)


def miss(link, weights, **options):
    sent, update = link.offer(weights, **options)
    update.abort()
    with pytest.raises(weightsync.PeerError):
        sent.result(PATIENCE)


def assert_refused(link, weights, target, match, **options):
    before = link.consumer.version
    with pytest.raises(weightsync.MismatchError, match=match):
        apply_partial(link, weights, target, **options)
    assert link.consumer.version == before


def failing(weights):
    yield from weights.items()
    raise ZeroDivisionError


REFUSED = {
    "a bad tensor": lambda p: p.publish({FIRST: torch.empty(1, device="meta")}, version=2),
    "a bad version": lambda p: p.publish(some(2, FIRST), version="two", partial=True),
    "no weights": lambda p: p.publish(3, version=2, partial=True),
    "no waiting": lambda p: p.publish(some(2, FIRST), version=2, partial=True, wait=False),
    "an iterator that fails at once": lambda p: p.publish(failing({}), version=2, partial=True),
}


@pytest.mark.parametrize("way", REFUSED)
def test_a_refused_publish_counts_as_missed(link, way):
    target = started(link)
    with pytest.raises((weightsync.Error, ZeroDivisionError)):
        REFUSED[way](link.producer)
    assert_refused(link, some(3, SECOND), target, "needs a full update")


@pytest.mark.parametrize("given", [dict, lambda weights: iter(weights.items())])
def test_a_partial_update_that_was_refused_or_missed_can_be_sent_again(in_place, given):
    target = started(in_place)
    with pytest.raises(weightsync.InvalidError, match="consumers"):
        in_place.producer.publish(given(some(2, FIRST)), version=2, partial=True, consumers=0)
    apply_partial(in_place, given(some(2, FIRST)), target)
    miss(in_place, given(some(3, FIRST, SECOND)), partial=True)
    apply_partial(in_place, given(some(4, FIRST, SECOND, THIRD)), target)
    assert_same(target, weights_of(SMALL, 1) | some(4, FIRST, SECOND, THIRD))


def test_an_iterator_that_repeats_only_the_start_of_a_missed_one_fails_at_its_end(in_place):
    target = started(in_place)
    miss(in_place, iter(some(2, FIRST, SECOND).items()), partial=True)
    with pytest.raises(weightsync.MismatchError, match="has missed a change"):
        apply_partial(in_place, iter(some(2, FIRST).items()), target)
    if not in_place.consumer.dirty:
        assert in_place.consumer.version == 1
        assert_same(target, weights_of(SMALL, 1))


def test_a_version_number_that_is_used_again_does_not_make_a_base(in_place):
    target = started(in_place)
    in_place.version = 0
    miss(in_place, weights_of(SMALL, 5))
    assert_refused(in_place, some(6, FIRST), target, "has missed a change")


def test_a_snapshot_that_is_served_late_is_no_base_after_a_refused_publish(in_place):
    delivery = in_place.producer.publish(weights_of(SMALL, 1), version=1, wait=False)
    in_place.consumer.poll().abort()
    outcome_of(delivery.wait)
    with pytest.raises(weightsync.InvalidError):
        REFUSED["a bad tensor"](in_place.producer)
    target = weights_of(SMALL, 0)
    in_place.consumer.poll().apply(target)
    assert_refused(in_place, some(3, SECOND), target, "has missed a change")


def test_another_target_must_hold_what_is_left_out(link):
    target = started(link)
    assert_refused(link, some(2, FIRST), weights_of(SMALL, 0), f"leaves out {SECOND}")
    copy = {name: tensor.clone() for name, tensor in target.items()}
    apply_partial(link, some(3, FIRST), copy)
    assert_same(copy, weights_of(SMALL, 1) | some(3, FIRST))
    assert_refused(link, some(4, SECOND), target, f"leaves out {FIRST}")


@pytest.mark.parametrize("wrap", [torch.frombuffer, np.frombuffer])
def test_a_new_target_at_the_old_addresses_is_noticed(link, wrap):
    memory = bytearray(16)
    uint8 = torch.uint8 if wrap is torch.frombuffer else np.uint8

    def make_target():
        memory[:] = bytes(16)
        whole = wrap(memory, dtype=uint8)
        return {"a": whole[:8], "b": whole[8:]}

    ones = torch.ones(8, dtype=torch.uint8)
    link.apply({"a": ones, "b": ones + 1}, make_target())
    assert_refused(link, {"a": ones}, make_target(), "leaves out b")


def test_a_target_may_have_only_the_tensors_that_are_sent(in_place):
    target = started(in_place)
    apply_partial(in_place, some(2, FIRST), {FIRST: target[FIRST]})
    apply_partial(in_place, some(3, SECOND), target)
    assert_same(target, weights_of(SMALL, 1) | some(2, FIRST) | some(3, SECOND))


def test_what_was_loaded_into_a_target_is_a_base_for_apply(in_place):
    target = in_place.load(weights_of(SMALL, 1))
    apply_partial(in_place, some(2, FIRST), target)
    assert_same(target, weights_of(SMALL, 1) | some(2, FIRST))


def test_a_tensor_that_was_not_selected_is_no_base(in_place):
    target = started(in_place)
    apply_partial(in_place, some(2, FIRST, SECOND), target, only=FIRST)
    sent, update = in_place.offer(some(3, FIRST), partial=True)
    with pytest.raises(weightsync.MismatchError, match=f"{SECOND}, which this consumer did not"):
        load_all(update)
    outcome_of(sent.result, PATIENCE)
    assert_refused(in_place, some(4, FIRST), target, f"leaves out {SECOND}")


def pair(value, is_tied):
    embed = torch.full((4,), float(value))
    return {"embed": embed, "head": embed if is_tied else embed.clone()}


@pytest.mark.parametrize(
    ("trainer_ties", "match"), [(True, "producer has tied"), (False, "would overwrite it")]
)
def test_names_that_one_side_ties_must_be_sent_together(link, trainer_ties, match):
    target = pair(0, not trainer_ties)
    link.consumer.bind(target)
    link.apply(pair(1, trainer_ties), target)
    for given in (target, {"embed": target["embed"]}):
        assert_refused(link, {"embed": torch.full((4,), 2.0)}, given, match)
    assert_same(target, pair(1, False))
    apply_partial(link, pair(3, trainer_ties), target)
    assert_same(target, pair(3, False))


STREAMS = {
    "transform": lambda weights: (weights, {"transform": lambda _, tensor: tensor.clone()}),
    "views": lambda weights: (iter([(n, t.detach()) for n, t in weights.items()]), {}),
    "parameters": lambda weights: (iter(weights.items()), {}),
}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("given", [dict, lambda weights: iter(weights.items())])
def test_a_tie_counts_though_its_names_were_sent_one_at_a_time(in_place, stream, given):
    tied = dict.fromkeys(["embed", "head"], torch.nn.Parameter(torch.ones(4)))
    weights, options = STREAMS[stream](tied)
    target = pair(0, False)
    sent, update = in_place.offer(weights, **options)
    update.apply(target)
    sent.result(PATIENCE)
    reader = in_place.thread.submit(lambda: (u := in_place.consumer.poll(1)) and u.apply(target))
    with pytest.raises(weightsync.MismatchError, match="has embed, but not head"):
        in_place.producer.publish(given({"embed": tied["embed"]}), version=9, partial=True)
    outcome_of(reader.result, PATIENCE)
    assert in_place.consumer.version != 9


def test_a_buffer_that_an_iterator_fills_again_is_no_tie(in_place):
    buffer, target = torch.empty(4), pair(0, False)
    in_place.apply(((name, buffer.fill_(1)) for name in target), target)
    apply_partial(in_place, {"embed": torch.full((4,), 2.0)}, target)
    assert (target["embed"][0], target["head"][0]) == (2, 1)


def test_a_tensor_that_was_overwritten_through_a_selected_name_is_not_held(in_place):
    target = pair(0, True) | {"norm": torch.zeros(1)}
    in_place.apply(pair(1, False) | {"norm": torch.ones(1)}, target)
    apply_partial(in_place, {"head": torch.full((4,), 2.0)}, target, only="head")
    assert_refused(in_place, {"norm": torch.ones(1)}, target, "leaves out embed")


@pytest.mark.parametrize("kind", [torch.clone, lambda tensor: tensor.numpy().copy()])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_tensor_that_the_worker_has_overwritten_is_not_held(link, kind, earlier):
    target = {name: kind(tensor) for name, tensor in pair(0, False).items()}
    link.apply(pair(1, False), target)
    for _ in range(earlier):
        apply_partial(link, {"embed": torch.ones(4)}, target)
    target["head"][0] = 5
    assert_refused(link, {"embed": torch.ones(4)}, target, "leaves out head")


def test_one_name_is_enough_where_both_sides_tie(link):
    target = pair(0, True)
    link.consumer.bind(target)
    link.apply(pair(1, True), target)
    apply_partial(link, {"embed": torch.full((4,), 2.0)}, target)
    assert_same(target, pair(2, True))


def test_staged_names_that_are_no_longer_tied_do_not_fit_tied_destinations(endpoint):
    with Link(endpoint, consumer={"apply": "atomic"}) as link:
        link.consumer.poll(0)
        link.producer.publish(pair(1, True), version=1)
        link.producer.publish(pair(2, False) | {"head": torch.zeros(4)}, version=2, partial=True)
        with pytest.raises(weightsync.MismatchError, match="different values"):
            link.consumer.poll(0).apply(pair(0, True))


def test_a_spare_refuses_half_of_a_tie_that_its_engine_does_not_know(endpoint):
    with Link(endpoint, consumer={"apply": "atomic"}) as link:
        link.consumer.poll(0)
        link.producer.publish(pair(1, True), version=1)
        link.producer.publish(iter(pair(2, True).items()), version=2, partial=True)
        target = pair(0, False)
        link.consumer.poll(0).apply(target)
        link.consumer.bind(target, only="head")
        link.version = 2
        assert_refused(link, {"head": torch.ones(4)}, target, "has head, but not embed")


def test_a_worker_may_need_none_of_a_partial_update(link):
    target = some(0, FIRST)
    link.apply(weights_of(SMALL, 1), target, allow_unexpected=True)
    apply_partial(link, some(2, SECOND), target, allow_unexpected=True)
    assert link.consumer.version == 2
    assert_same(target, some(1, FIRST))
