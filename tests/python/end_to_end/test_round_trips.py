"""Every byte arrives, between real processes. Versions go A, B, A so that stale bytes show."""

import os

import pytest
import torch

from support import (
    PATIENCE,
    SMALL,
    Peer,
    assert_same,
    consumer_on,
    load_all,
    produce,
    weights_of,
)

VERSIONS = (1, 2, 1)
SOURCES = ["mapping", "iterator", "registered"]
SHAPES = [(16, 40), (7,), (3, 5, 11), (1,), (129, 3)]

STRIDED = {
    "transposed": (torch.float32, (37, 21), "transposed"),
    "stepped": (torch.bfloat16, (41, 30), "stepped"),
    "permuted": (torch.float16, (5, 7, 9), "permuted"),
    "offset": (torch.uint8, (70,), "offset"),
}


def spec_of(*dtypes):
    return {f"w{i}": (dtypes[i % len(dtypes)], shape) for i, shape in enumerate(SHAPES)}


def by_apply(update, spec, device):
    target = weights_of(spec, "poison", device)
    update.apply(target)
    return target


def by_load(update, spec, device):
    kept = load_all(update)
    assert all(tensor.is_contiguous() and tensor.device.type == device for tensor in kept.values())
    return kept


def by_borrowing(update, spec, device):
    copies = {}
    update.load(lambda batch: copies.update((name, t.clone()) for name, t in batch), borrow=True)
    return copies


READERS = [by_apply, by_load, by_borrowing]


def round_trip(peer, endpoint, spec, device, source, read, source_device=None, **settings):
    """Checks only after the last update, when the ring has long been overwritten."""
    sent = peer.submit(
        produce, endpoint, spec, VERSIONS, source_device or device, source, **settings
    )
    received = []
    with consumer_on(endpoint, device=device) as consumer:
        for version in VERSIONS:
            received.append(read(consumer.poll(), spec, device))
            assert (consumer.version, consumer.dirty) == (version, False)
    for version, weights in zip(VERSIONS, received, strict=True):
        assert_same(weights, weights_of(spec, version))
    reports = sent.result(PATIENCE)
    assert [report.version for report in reports] == list(VERSIONS)
    return reports[-1]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", ["mapping", "iterator"])
@pytest.mark.parametrize("chunk_size", [100, 500, 1000, 100000])
def test_any_chunk_size_is_exact(peer, endpoint, device, chunk_size, source, read):
    spec = spec_of(torch.float32, torch.float16, torch.bfloat16)
    report = round_trip(peer, endpoint, spec, device, source, read, chunk_size=chunk_size)
    assert report.committed[0].transport == {"cpu": "shm", "cuda": "cuda-ipc"}[device]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_float_is_exact(peer, endpoint, device, dtype, source, read):
    round_trip(peer, endpoint, spec_of(dtype), device, source, read, chunk_size=1000)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_other_dtype_is_exact(peer, endpoint, device, source, read):
    names = "bool uint8 int8 int16 int32 int64 float64 complex64 float8_e4m3fn float8_e5m2"
    names += " float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    spec = {name: (getattr(torch, name), (9, 7)) for name in names.split() if hasattr(torch, name)}
    round_trip(peer, endpoint, spec, device, source, read, chunk_size=500)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", SOURCES)
def test_strided_tensors_keep_their_logical_values(peer, endpoint, device, source, read):
    round_trip(peer, endpoint, STRIDED, device, source, read, chunk_size=500)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", SOURCES)
def test_scalars_and_empty_tensors_keep_their_shapes(peer, endpoint, device, source, read):
    spec = {str(shape): (torch.float32, shape) for shape in [(0,), (), (2, 0, 3), (1,)]}
    round_trip(peer, endpoint, spec, device, source, read)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", ["mapping", "iterator"])
def test_a_tensor_may_be_larger_than_the_ring(peer, endpoint, device, source, read):
    spec = SMALL | {"large": (torch.bfloat16, (1031, 1024))} | spec_of(torch.float32)
    round_trip(peer, endpoint, spec, device, source, read, chunk_size="64KiB", slots=2)


@pytest.mark.gpu
@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("sender", "receiver"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_the_two_ends_may_be_on_different_devices(peer, endpoint, sender, receiver, source, read):
    round_trip(peer, endpoint, SMALL | STRIDED, receiver, source, read, sender, chunk_size=1000)


@pytest.mark.gpu
@pytest.mark.parametrize("read", READERS)
def test_registered_gpu_tensors_are_read_where_they_lie(peer, endpoint, read):
    report = round_trip(peer, endpoint, SMALL, "cuda", "registered", read)
    assert report.committed[0].transport == "cuda-direct"


def receive_expandable(endpoint, read):
    with consumer_on(endpoint) as consumer:
        for version in VERSIONS:
            received = read(consumer.poll(), SMALL | STRIDED, "cuda")
            assert_same(received, weights_of(SMALL | STRIDED, version))
        return [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()]


@pytest.mark.gpu
def test_both_ends_may_use_expandable_segments(endpoint, monkeypatch):
    monkeypatch.setitem(os.environ, "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with Peer() as trainer, Peer() as worker:
        for source in SOURCES:
            for read in READERS:
                sent = trainer.submit(produce, endpoint, SMALL | STRIDED, VERSIONS, "cuda", source)
                segments = worker.submit(receive_expandable, endpoint, read).result(PATIENCE)
                assert set(segments) == {True}
                [consumer] = sent.result(PATIENCE)[-1].committed
                expected = "cuda-direct" if source == "registered" else "cuda-ipc"
                assert consumer.transport == expected, consumer.passed_over


def round_trip_from(trainer, endpoint):
    """Gives this process's row of the last report."""
    with consumer_on(endpoint) as consumer:
        sent = trainer.submit(produce, endpoint, SMALL, VERSIONS, "cuda", "registered")
        for version in VERSIONS:
            assert_same(by_apply(consumer.poll(), SMALL, "cuda"), weights_of(SMALL, version))
        [served] = sent.result(PATIENCE)[-1].committed
    return served


def allocator_backend():
    return torch.cuda.get_allocator_backend()


@pytest.mark.gpu
def test_memory_from_cuda_malloc_async_goes_through_the_ring(endpoint, monkeypatch):
    monkeypatch.setitem(os.environ, "PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    with Peer() as trainer:
        served = round_trip_from(trainer, endpoint)
        assert trainer.submit(allocator_backend).result(PATIENCE) == "cudaMallocAsync"
    assert served.transport == "cuda-ipc"
    assert "cudaMallocAsync" in served.passed_over


@pytest.mark.gpu
def test_a_card_may_be_named_by_its_uuid(endpoint, monkeypatch):
    uuid = torch.cuda.get_device_properties(0).uuid
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", f"GPU-{uuid}")
    with Peer() as trainer:
        assert round_trip_from(trainer, endpoint).transport == "cuda-direct"
