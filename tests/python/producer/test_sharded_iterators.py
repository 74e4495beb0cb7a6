"""Iterators and transforms from several ranks, and into shards."""

import threading
import time
from pathlib import Path

import pytest
import torch

import weightsync
from job import Job, results
from support import PATIENCE, assert_same, load_all, run_python, weights_of
from weightsync import Shard

SPEC = {f"layer.{i}.weight": (torch.float32, (300, 200)) for i in range(6)}


def rows_of(weights, rank, ranks=2):
    """Rows that are no multiple of 128, and the whole of each vector."""
    shards = {}
    for name, tensor in weights.items():
        first, end = (len(tensor) * each // ranks for each in (rank, rank + 1))
        is_matrix = tensor.ndim == 2
        shards[name] = Shard(tensor[first:end], tensor.shape, (first, 0)) if is_matrix else tensor
    return shards


def in_step(shards, barrier):
    """Waits for the other ranks before each tensor, as a collective call does, and spoils each."""
    for name, value in shards.items():
        barrier.wait(PATIENCE)
        tensor = getattr(value, "tensor", value).clone()
        yield name, tensor if value is getattr(value, "tensor", value) else like(value, tensor)
        tensor.zero_()


def like(shard, tensor):
    return Shard(tensor, shard.global_shape, shard.offset)


def publish_in_step(job, shares, version=1, **options):
    barrier = threading.Barrier(len(shares))
    return [
        job.start(rank.publish, in_step(share, barrier), tensors=share, version=version, **options)
        for rank, share in zip(job.ranks, shares, strict=True)
    ]


def errors(futures):
    return [future.exception(PATIENCE) for future in futures]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranks_that_wait_for_each_other_serve_a_load_and_an_apply(endpoint, transport):
    # A ring holds far less than a tensor, and a load reads one rank at a time.
    with Job(endpoint, 2, consumers=2, transport=transport, chunk_size=16384, slots=2) as job:
        loader, applier = job.consumer("loader"), job.consumer("applier")
        for version in (1, 2):
            weights = weights_of(SPEC | {"norm": (torch.bfloat16, (70,))}, version)
            columns = {name: torch.empty(300, 50) for name in SPEC}
            target = {name: Shard(each, (300, 200), (0, 25)) for name, each in columns.items()}
            sent = publish_in_step(job, [rows_of(weights, rank) for rank in (0, 1)], version)
            applied = job.start(lambda t=target: applier.poll().apply(t, allow_unexpected=True))
            assert_same(load_all(loader.poll()), weights)
            applied.result(PATIENCE)
            assert_same(columns, {name: weights[name][:, 25:75] for name in SPEC})
            for report in results(sent):
                assert {c.name: c.bytes for c in report.committed}["applier"] == 6 * 300 * 50 * 4


def test_ranks_may_list_different_names_in_different_orders(endpoint):
    weights = weights_of(SPEC, 1)
    names = list(SPEC)
    shares = [
        {name: weights[name] for name in names[:2]}
        | rows_of({n: weights[n] for n in names[4:]}, 0),
        rows_of({n: weights[n] for n in names[:3:-1]}, 1) | {n: weights[n] for n in names[2:4]},
    ]
    with Job(endpoint, 2, chunk_size=16384) as job:
        consumer = job.consumer("loader")
        sent = publish_in_step(job, shares)
        assert_same(dict(sorted(load_all(consumer.poll()).items())), weights)
        results(sent)


def test_a_rank_keeps_more_than_its_allowance_if_nothing_else_can_go_on(endpoint):
    # A load reads rank 0's names first, and those fill no chunk until the last has come.
    large = torch.arange(4 << 20, dtype=torch.float32)
    shares = [{f"a{i}": torch.ones(4) for i in range(20)}, {f"b{i}": large for i in range(20)}]
    with Job(endpoint, 2, timeout=10) as job:
        consumer = job.consumer("loader")
        sent = publish_in_step(job, shares)
        expected = shares[0] | shares[1]
        for batch in consumer.poll().batches():
            assert all(torch.equal(tensor, expected.pop(name)) for name, tensor in batch)
        assert not expected
        results(sent)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_a_consumer_that_is_slow_does_not_make_the_ranks_copy_the_model(endpoint):
    half, count = torch.ones(2048, 1024), 100
    shares = [
        {f"w{i}": Shard(half, (4096, 1024), (2048 * rank, 0)) for i in range(count)}
        for rank in (0, 1)
    ]
    with Job(endpoint, 2, digest=False) as job:
        consumer = job.consumer("loader")
        before = resident_bytes()
        pairs = zip(job.ranks, shares, strict=True)
        sent = [job.start(r.publish, iter(s.items()), tensors=s, version=1) for r, s in pairs]
        batches = consumer.poll().batches(borrow=True)
        seen = len(next(batches))
        threading.Event().wait(1)
        grown = resident_bytes() - before
        assert seen + sum(map(len, batches)) == count
        results(sent)
    # One batch, and an allowance as large for each rank, of a model of 1600 MiB.
    assert grown < 1000 << 20


def test_fp8_blocks_that_the_ranks_cut_are_those_of_a_list(endpoint):
    weights = {name: torch.randn(300, 200) * torch.arange(300)[:, None] for name in SPEC}
    shares = [rows_of(weights, rank) for rank in (0, 1)]
    with Job(endpoint, 2, fp8="layer.*", chunk_size=16384) as job:
        consumer = job.consumer("loader")
        sent = job.publish(shares, version=1)
        expected = load_all(consumer.poll())
        results(sent)
        sent = publish_in_step(job, shares, 2)
        assert_same(load_all(consumer.poll()), expected)
        results(sent)

        shares[1] = dict(reversed(shares[1].items()))
        for error in errors(publish_in_step(job, shares, 3)):
            assert "list such tensors on every rank in the same order" in str(error)


def test_a_later_version_goes_as_a_delta(endpoint):
    weights = weights_of(SPEC, 1)
    target = {name: torch.empty(300, 200) for name in SPEC}
    with Job(endpoint, 2, transport="tcp", delta=True) as job:
        consumer = job.consumer("applier")
        for version in (1, 2):
            weights["layer.3.weight"][200] = version
            sent = publish_in_step(job, [rows_of(weights, rank) for rank in (0, 1)], version)
            consumer.poll().apply(target)
            report = results(sent)[0]
            assert_same(target, weights)
    assert report.wire_bytes < report.bytes / 50


def spoiled(shards, fault):
    for index, (name, value) in enumerate(shards.items()):
        if index == len(shards) - 1 and fault == "short":
            return
        if index == 2 and fault == "region":
            value = Shard(value.tensor, value.global_shape, (0, 0))
        if name == "norm" and fault == "copy":
            value = value + 1
        yield name, value


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("region", "but the list has [150:300, 0:200] of layer.2.weight"),
        ("short", "ended after 6 of the 7"),
        ("copy", "hold different values for norm"),
    ],
)
def test_a_fault_of_one_rank_fails_all_and_nothing_is_committed(endpoint, fault, text):
    weights = weights_of(SPEC, 1) | {"norm": torch.ones(70)}
    shares = [rows_of(weights, rank) for rank in (0, 1)]
    barrier = threading.Barrier(2)

    def run(rank):
        def items():
            for pair in spoiled(shares[rank], fault if rank == 1 else None):
                if pair[0] != "norm":
                    barrier.wait(PATIENCE)
                yield pair

        return job.ranks[rank].publish(items(), tensors=shares[rank], version=1)

    with Job(endpoint, 2) as job:
        consumer = job.consumer("applier")
        sent = [job.start(run, rank) for rank in (0, 1)]
        # It wants nothing that rank 1 has.
        top = {"layer.0.weight": Shard(torch.empty(10, 200), (300, 200), (0, 0))}
        with pytest.raises(weightsync.Error):
            consumer.poll().apply(top, allow_unexpected=True)
        for error in errors(sent):
            assert text in str(error)

        sent = publish_in_step(job, shares, 2)
        assert_same(load_all(consumer.poll()), weights)
        results(sent)


@pytest.mark.parametrize("wait", [True, False])
def test_a_transform_may_rename_convert_and_drop(endpoint, wait):
    weights = weights_of(SPEC, 1)

    def transform(name, shard):
        return None if "0" in name else (name.upper(), like(shard, shard.tensor.view(torch.int32)))

    with Job(endpoint, 2) as job:
        consumer = job.consumer("loader")
        shares = [rows_of(weights, rank) for rank in (0, 1)]
        sent = []
        for rank, share in zip(job.ranks, shares, strict=True):
            listed = dict(filter(None, map(transform, share, share.values()))) if wait else None
            options = {"transform": transform, "tensors": listed, "wait": wait}
            sent.append(job.start(rank.publish, share, version=1, **options))
        expected = {n.upper(): t.view(torch.int32) for n, t in weights.items() if "0" not in n}
        assert_same(load_all(consumer.poll()), expected)
        results(sent)


def test_a_transform_with_no_list_is_refused_and_run_only_once(endpoint):
    shares = [{"a": torch.ones(4)}, {"b": torch.ones(4)}]
    with Job(endpoint, 2) as job:
        for error in errors(job.publish(shares, version=1, transform=lambda _, t: t.data.mul_(2))):
            assert "tensors=" in str(error)
    assert_same(shares[0], {"a": torch.full((4,), 2.0)})


@pytest.mark.parametrize("transform", [None, lambda _, shard: shard])
def test_a_partial_update_may_not_leave_out_a_tied_shard(endpoint, transform):
    held = [torch.nn.Parameter(torch.ones(2, 4)) for _ in range(2)]

    def publish(names, **options):
        sent = []
        for rank, producer in enumerate(job.ranks):
            share = dict.fromkeys(names, Shard(held[rank], (4, 4), (2 * rank, 0)))
            given = share if transform else iter(share.items())
            sent.append(
                job.start(producer.publish, given, transform=transform, tensors=share, **options)
            )
        return sent

    with Job(endpoint, 2) as job:
        consumer = job.consumer("loader")
        sent = publish(["embed", "head"], version=1)
        load_all(consumer.poll())
        results(sent)
        sent = publish(["embed"], version=2, partial=True)
        with pytest.raises(weightsync.AbortedError):
            load_all(consumer.poll())
        assert all("not head" in str(error) for error in errors(sent))


def test_a_rank_that_waits_for_scales_keeps_its_consumer_waiting_too(endpoint):
    early = {f"early.{i}": torch.ones(4) for i in range(6)}
    cut = [rows_of({"q": torch.ones(200, 8)}, rank) for rank in (0, 1)]

    def slowly(share):
        for item in share.items():
            time.sleep(0.5 * (item[0] in early))
            yield item

    with Job(endpoint, 2, fp8="q", timeout=2) as job:
        consumer = job.consumer("loader", timeout=2)
        sent = [
            job.start(rank.publish, slowly(share), tensors=share, version=1)
            for rank, share in zip(job.ranks, (cut[0], early | cut[1]), strict=True)
        ]
        assert load_all(consumer.poll()).keys() == {*early, "q", "q_scale_inv"}
        results(sent)


def test_an_iterator_on_one_rank_and_a_mapping_on_another_is_refused(endpoint):
    with Job(endpoint, 2) as job:
        sent = job.publish([[("a", torch.ones(4))], {"b": torch.ones(4)}], version=1)
        for error in errors(sent):
            assert "give every rank one" in str(error)


def test_a_lone_producer_sends_only_the_shards_that_are_wanted(endpoint):
    weights = weights_of(SPEC, 1)
    halves = {name: [rows_of(weights, rank)[name] for rank in (1, 0)] for name in SPEC}
    listed = [
        (name, "float32", (150, 200), (300, 200), (at, 0)) for name in SPEC for at in (150, 0)
    ]
    columns = {name: torch.empty(300, 50) for name in SPEC}
    with Job(endpoint, transport="tcp") as job:
        consumer = job.consumer("applier")
        for version, (given, tensors) in enumerate([(weights, weights), (halves, listed)]):
            sent = job.publish([iter(given.items())], tensors=tensors, version=version)
            consumer.poll().apply(
                {n: Shard(t.zero_(), (300, 200), (0, 9)) for n, t in columns.items()}
            )
            assert_same(columns, {name: weights[name][:, 9:59] for name in SPEC})
            assert results(sent)[0].wire_bytes == 6 * 300 * 50 * 4


def test_fsdp_ranks_yield_dtensors_between_collective_calls(endpoint):
    job = Path(__file__).parents[1] / "helpers/fsdp_iterator_job.py"
    run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", job, endpoint),
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
    )
