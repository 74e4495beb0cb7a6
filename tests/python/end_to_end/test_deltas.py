"""Deltas with casts, FP8, shards, partial updates, checkpoints and a wire that damages them."""

import contextlib
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import weightsync
from sharding import Replica, Trainer, row_shards, succeeded
from support import PATIENCE, PROGRAM, Link, assert_same, consumer_on, producer_on
from weightsync import Shard

DELTAS = {"transport": "tcp", "delta": True}


def model(dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(0)
    shapes = {"embed": (301, 128), "norm": (128,), "proj": (256, 384)}
    return {name: (torch.randn(shape) / 50).to(device, dtype) for name, shape in shapes.items()}


def train(weights):
    """Moves 2% of the words by one step."""
    for tensor in weights.values():
        tensor.view(torch.int16).add_(torch.rand_like(tensor, dtype=torch.float32) < 0.02)
    return weights


def blank(weights, dtype=None):
    return {name: torch.zeros_like(tensor, dtype=dtype) for name, tensor in weights.items()}


def assert_delta(report):
    assert [consumer.why_full for consumer in report.committed] == [""] * len(report.committed)
    assert 0 < report.wire_bytes < report.bytes / 20
    assert report.wire_bytes == sum(consumer.bytes for consumer in report.committed)


@pytest.mark.parametrize("base", ["cpu", "cuda"])
def test_a_float32_trainer_gets_the_sparsity_of_bfloat16(endpoint, device, base):
    weights = model(torch.float32, device)
    target = blank(weights, torch.bfloat16)
    with Link(endpoint, DELTAS | {"dtype": "bfloat16", "delta_device": base}) as link:
        assert link.apply(weights, target).committed[0].why_full == "it holds no version yet"
        for _ in range(3):
            for tensor in weights.values():
                tensor.add_(torch.randn_like(tensor), alpha=5e-7)
            assert_delta(link.apply(weights, target))
            assert_same(target, {name: tensor.bfloat16() for name, tensor in weights.items()})


def test_fp8_weights_and_their_scales_are_patched(endpoint, device):
    weights = model(device=device)
    with Link(endpoint, DELTAS | {"fp8": "proj", "delta_device": "cuda"}) as link:
        target = blank({name: t.to(device) for name, t in link.load(weights).items()})
        link.apply(weights, target)
        assert_delta(link.apply(train(weights), target))
        assert_same(target, link.load(weights))


def test_names_that_only_the_consumer_ties_are_patched_once_and_must_stay_equal(endpoint):
    weights, target = model(), blank(model())
    target["head"] = target["embed"]
    with Link(endpoint, DELTAS) as link:
        for _ in range(2):
            train(weights)
            report = link.apply(iter([*weights.items(), ("head", weights["embed"])]), target)
        assert_delta(report)
        assert_same(target, weights | {"head": weights["embed"]})
        head = train({"head": weights["embed"].clone()})
        with pytest.raises(weightsync.Error, match="head"):
            link.apply(iter((weights | head).items()), target)
        assert link.consumer.dirty


def test_partial_updates_of_the_same_tensors_are_deltas(endpoint):
    weights, target = model(), blank(model())
    with Link(endpoint, DELTAS) as link:
        link.apply(weights, target)
        for _ in range(2):
            sent, update = link.offer(train({"proj": weights["proj"]}), partial=True)
            update.apply(target)
        assert_delta(sent.result(PATIENCE))
        assert "not those of the last" in link.apply(train(weights), target).committed[0].why_full
        assert_same(target, weights)


def test_row_shards_patch_the_column_shards_of_a_replica(endpoint):
    weights, whole = model(), blank(model())
    targets = [
        {
            name: Shard(t.chunk(2, -1)[rank], t.shape, (0, rank * t.shape[-1] // 2)[-t.ndim :])
            for name, t in whole.items()
        }
        for rank in range(2)
    ]
    with Trainer(endpoint, 3, consumers=2, **DELTAS) as trainer, Replica(endpoint, 2) as replica:
        for version in range(3):
            train(weights)
            applied = replica.start(targets)
            held = [row_shards(weights, rank, 3) for rank in range(3)]
            reports = succeeded(trainer.publish(held, version))
            succeeded([future.result(PATIENCE) for future in applied])
            assert_same(whole, weights)
            if version == 0:
                assert reports[2].committed[0].why_full == "it holds no version yet"
            else:
                assert_delta(reports[2])


@pytest.mark.parametrize("digest", [True, False])
def test_a_rank_without_digests_means_full_data_from_every_rank(endpoint, digest):
    weights, target = model(), blank(model())
    by_rank = [{}, {"delta": False, "digest": digest}]
    with Trainer(endpoint, 2, by_rank, **DELTAS) as trainer, Replica(endpoint, 1) as replica:
        for version in range(2):
            train(weights)
            [applied] = replica.start([target])
            held = [row_shards(weights, rank, 2) for rank in range(2)]
            report = succeeded([*trainer.publish(held, version), applied.result(PATIENCE)])[0]
    assert_same(target, weights)
    assert ("sends no digests" in report.committed[0].why_full) != digest
    assert (report.wire_bytes < report.bytes) == digest


def test_serving_a_late_joiner_from_a_snapshot_keeps_everyone_on_deltas(endpoint):
    weights, targets = model(), [blank(model()), blank(model())]
    with (
        producer_on(endpoint, accept_grace=60, **DELTAS) as producer,
        consumer_on(endpoint) as early,
        ThreadPoolExecutor(2) as threads,
    ):
        delivery = producer.publish(weights, version=1, wait=False)
        early.poll().apply(targets[0])
        delivery.wait(PATIENCE)
        with consumer_on(endpoint) as late:
            late.poll().apply(targets[1])
            delivery = producer.publish(train(weights), version=2, wait=False)
            list(threads.map(lambda c, target: c.poll().apply(target), [early, late], targets))
            report = delivery.wait(PATIENCE)
    assert len(report.committed) == 2
    assert_delta(report)
    for target in targets:
        assert_same(target, weights)


@pytest.mark.parametrize("way", ["apply", "load"])
def test_the_spare_copy_of_an_atomic_consumer_is_patched(endpoint, device, way):
    weights, target = model(device=device), blank(model(device=device))
    with (
        producer_on(endpoint, **DELTAS) as producer,
        consumer_on(endpoint, apply="atomic", device=device) as consumer,
        ThreadPoolExecutor(1) as thread,
    ):
        for version in range(3):
            sent = thread.submit(producer.publish, train(weights), version=version)
            update = consumer.poll()
            update.apply(target) if way == "apply" else update.load(target.update)
            assert_same(target, weights)
            report = sent.result(PATIENCE)
            assert (report.wire_bytes < report.bytes / 20) == (version > 0), report


def overlapping():
    memory = torch.zeros(1000, dtype=torch.bfloat16)
    return {"all": memory, "half": memory[500:]}


def misaligned():
    return {"all": torch.frombuffer(bytearray(2001), dtype=torch.bfloat16, offset=1)}


def half():
    return {"all": Shard(torch.zeros(500, dtype=torch.bfloat16), (1000,), (500,))}


@pytest.mark.parametrize(
    ("make", "reason"),
    [(overlapping, "overlap"), (misaligned, "not a multiple"), (half, "shards of tensors")],
)
def test_destinations_that_cannot_be_patched_get_full_data(endpoint, make, reason):
    values, target = torch.randn(1000).bfloat16(), make()
    weights = {name: values[500:] if name == "half" else values for name in target}
    with Link(endpoint, DELTAS) as link:
        for _ in range(2):
            train({"all": values})
            report = link.apply(iter(weights.items()), target)
    assert reason in report.committed[0].why_full
    held = getattr(target["all"], "tensor", target["all"])
    assert torch.equal(held, values[-len(held) :])


CUTS = {
    "columns": (False, lambda t: [t[..., :10], t[..., 10:25], t[..., 25:]]),
    "rows of each expert": (False, lambda t: [t[:, :30], t[:, 30:]]),
    "alternate rows": (False, lambda t: [t[:, ::2], t[:, 1::2].mT]),
    "blocks": (False, lambda t: [t[:, :30, :8], t[:, :30, 8:], t[1:, 30:], t[0, 30:]]),
    "columns of the whole": (True, lambda t: [t, t[..., 5:10]]),
    "a shared column": (True, lambda t: [t[..., :10], t[..., 20:], t[..., 9:20]]),
    "a row across columns": (True, lambda t: [t[..., :10], t[2, 7]]),
    "a column that wraps round": (True, lambda t: [t[..., :1], t.view(-1, 80)[:, 39:41]]),
}


@pytest.mark.parametrize("cut", CUTS)
def test_interleaved_destinations_are_patched_unless_they_share_memory(endpoint, cut):
    overlaps, slices = CUTS[cut]
    values = torch.randn(4, 60, 40).bfloat16()
    weights, target = (
        {f"part.{i}": part for i, part in enumerate(slices(whole))}
        for whole in (values, torch.zeros_like(values))
    )
    with Link(endpoint, DELTAS) as link:
        for _ in range(2):
            train({"all": values})
            report = link.apply(weights, target)
    assert_same(target, weights)
    if overlaps:
        assert "overlap" in report.committed[0].why_full
    else:
        assert_delta(report)


def test_each_save_that_produce_watches_is_a_delta(endpoint, tmp_path):
    weights, target = model(), blank(model())
    path = tmp_path / "model.safetensors"
    save_file(weights, path)
    flags = ["--watch", "--json", "--delta", "--transport", "tcp", "--endpoint", endpoint]
    with (
        subprocess.Popen(
            [PROGRAM, "produce", "--model", path, *flags], stdout=subprocess.PIPE
        ) as producer,
        contextlib.ExitStack() as stack,
        consumer_on(endpoint) as consumer,
    ):
        stack.callback(producer.kill)
        for version in range(3):
            if version > 0:
                save_file(train(weights), tmp_path / "draft")
                (tmp_path / "draft").rename(path)
            consumer.poll().apply(target)
            assert_same(target, weights)
            result = json.loads(producer.stdout.readline())
            [row] = result["committed"]
            assert (row["bytes"], bool(row["why_full"])) == (result["wire_bytes"], version == 0)
            assert version == 0 or result["wire_bytes"] < result["bytes"] * 0.015


class Vandal(socket.socket):
    """A relay on loopback that, while it is armed, changes a byte in each zstd frame."""

    def __init__(self, port):
        super().__init__()
        self.armed = False
        self.bind(("127.0.0.1", 0))
        self.listen()
        threading.Thread(target=self.serve, args=[port], daemon=True).start()

    def serve(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = [self.accept()[0], socket.create_connection(("127.0.0.1", port))]
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.forward, args=pair, daemon=True).start()

    def forward(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 20)):
                if self.armed and 0 <= (at := data.find(b"\x28\xb5\x2f\xfd")) < len(data) - 200:
                    data[at + 200] ^= 0x10
                sink.sendall(data)


def test_a_delta_that_is_damaged_on_the_wire_is_refused_and_the_next_update_mends_it(endpoint):
    weights, target = model(), blank(model())
    with Link(endpoint) as link:
        link.consumer.close()
        link.producer.close()
        link.producer = producer_on("tcp://127.0.0.1:0", security="none", **DELTAS)
        with Vandal(int(link.producer.endpoint.rsplit(":", 1)[1])) as relay:
            link.consumer = consumer_on(
                f"tcp://127.0.0.1:{relay.getsockname()[1]}", security="none"
            )
            link.apply(weights, target)
            before = {name: tensor.clone() for name, tensor in target.items()}
            relay.armed = True
            with pytest.raises(weightsync.Error, match="a delta is damaged"):
                link.apply(train(weights), target)
            assert_same(target, before)
            relay.armed = False
            assert link.apply(weights, target).committed[0].why_full == "it is dirty"
            assert_same(target, weights)
            relay.shutdown(socket.SHUT_RDWR)
