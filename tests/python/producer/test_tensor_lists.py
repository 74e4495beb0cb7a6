"""The list of an update's tensors: as a producer declares it, and as a consumer keeps it."""

import numpy as np
import pytest
import torch

import weightsync
from support import PATIENCE, SMALL, Link, assert_same, load_all, weights_of

WEIGHTS = weights_of(SMALL, 1)
ROWS = [(name, dtype, shape) for name, (dtype, shape) in SMALL.items()]
INFOS = [weightsync.TensorInfo(n, str(d).removeprefix("torch."), s) for n, d, s in ROWS]


@pytest.mark.parametrize(
    "listed",
    [ROWS, INFOS, {name: tensor.to("meta") for name, tensor in WEIGHTS.items()}],
    ids=["rows", "infos", "meta"],
)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_listed_iterator_is_known_before_its_first_byte(listed, transport, endpoint):
    with Link(endpoint, {"transport": transport, "chunk_size": 1024}) as link:
        for version in 1, 2:
            weights, target = weights_of(SMALL, version), weights_of(SMALL, 0)
            sent, update = link.offer(iter(weights.items()), tensors=listed)
            assert update.tensors == INFOS
            update.apply(target)
            assert sent.result(PATIENCE).tensors == len(SMALL)
            assert_same(target, weights)


def test_a_module_and_numpy_dtypes_make_lists(link):
    module = torch.nn.Linear(2, 3)
    assert_same(link.load(module, transform=lambda _, t: t, tensors=module), module.state_dict())
    arrays = {"a": np.ones(2, np.float16), "b": np.ones((), np.int8)}
    rows = [("a", np.float16, [2]), ("b", np.dtype("int8"), ())]
    assert list(link.load(iter(arrays.items()), tensors=rows)) == ["a", "b"]


def test_the_list_is_narrowed_and_quantised_like_the_tensors(endpoint):
    weights = {"proj.weight": torch.randn(200, 130), "norm": torch.randn(5)}
    with Link(endpoint, {"dtype": "bfloat16", "fp8": "proj.*"}) as link:
        expected = link.load(weights)
        sent, update = link.offer(iter(weights.items()), tensors=weights)
        assert [each.dtype for each in update.tensors] == ["float8_e4m3fn", "float32", "bfloat16"]
        assert_same(load_all(update), expected)
        sent.result(PATIENCE)


def test_a_small_change_to_a_listed_iterator_travels_as_a_delta(endpoint):
    weights, target = {"w": torch.randn(1 << 18)}, {"w": torch.zeros(1 << 18)}
    with Link(endpoint, {"transport": "tcp", "delta": True}) as link:
        for _ in range(2):
            weights["w"][5] += 1
            sent, update = link.offer(iter(weights.items()), tensors=weights)
            update.apply(target)
            report = sent.result(PATIENCE)
    assert_same(target, weights)
    assert report.wire_bytes < report.bytes / 10


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"stops": torch.tensor(1)}, r"stops as int64 \[\], but the list has steps as int64"),
        (
            {"steps": torch.tensor([1])},
            r"steps as int64 \[1\], but the list has steps as int64 \[\]",
        ),
        ({"steps": torch.tensor(1.0)}, "steps as float32 .*, but the list has steps as int64"),
        ({}, "ended after 3 of the 4 that were listed, before steps"),
        ({"steps": torch.tensor(1), "more": torch.ones(1)}, "more came after the last of the 4"),
    ],
)
def test_an_iterator_that_departs_from_its_list_fails_the_update(last, message, link):
    sent, update = link.offer(iter([*list(WEIGHTS.items())[:3], *last.items()]), tensors=ROWS)
    with pytest.raises(weightsync.AbortedError, match=message):
        load_all(update)
    with pytest.raises(weightsync.MismatchError, match=message):
        sent.result(PATIENCE)
    assert link.consumer.version is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensors": ROWS, "wait": False}, "needs wait=True"),
        ({"tensors": "steps"}, "not a str"),
        ({"tensors": [("steps", "int64")]}, "rows of"),
        ({"tensors": [("steps", "int63", ())]}, "not a supported dtype"),
        ({"tensors": {"steps": 1}}, "no dtype and shape"),
        ({"tensors": ROWS + ROWS}, "embed.weight"),
    ],
)
def test_a_bad_list_is_refused_and_the_iterator_still_run(options, message, link):
    items = iter(WEIGHTS.items())
    with pytest.raises(weightsync.InvalidError, match=message):
        link.producer.publish(items, version=1, **options)
    assert list(items) == []
    assert_same(link.load(WEIGHTS), WEIGHTS)


def test_a_mapping_takes_no_list(link):
    with pytest.raises(weightsync.InvalidError, match="its own list"):
        link.producer.publish(WEIGHTS, version=1, tensors=ROWS)


@pytest.mark.parametrize("has_list", [True, False])
def test_a_consumer_keeps_one_listing_until_the_tensors_change(has_list, link):
    listings = []
    fewer = dict(list(WEIGHTS.items())[:2])
    for weights in WEIGHTS, weights_of(SMALL, 2), fewer, fewer, WEIGHTS:
        sent, update = link.offer(weights if has_list else iter(weights.items()))
        assert (update._listing() is not None) == has_list
        update.hold(PATIENCE)
        load_all(update)
        listings.append(update._listing())
        assert update.tensors == (list(listings[-1]) if has_list else None)
        update.commit()
        sent.result(PATIENCE)
    assert [list(each) for each in listings] == [INFOS, INFOS, INFOS[:2], INFOS[:2], INFOS]
    assert listings[0] is listings[1]
    assert listings[2] is listings[3]
