"""Order with PyTorch's streams, CUDA graphs, and GPU memory."""

import os
import signal

import pytest
import torch

import weightsync
from support import (
    PATIENCE,
    SMALL,
    Link,
    assert_same,
    consume,
    consumer_on,
    packed,
    produce,
    producer_on,
    weights_of,
)

pytestmark = pytest.mark.gpu

SPEC = {f"w{index}": (torch.float32, (64, 64)) for index in range(4)}
VERSIONS = (1, 2, 3)


@pytest.fixture(params=["default", "side"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield chosen
    torch.cuda.synchronize()


def delay():
    """Keeps the current stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)


def queue_late_write(weights, values):
    torch.cuda.synchronize()
    delay()
    for name, tensor in weights.items():
        tensor.copy_(values[name], non_blocking=True)


@pytest.mark.parametrize("where", ["cuda", "pinned"])
@pytest.mark.parametrize("source", ["mapping", "iterator", "registered"])
def test_publish_follows_the_work_on_the_current_stream(peer, endpoint, stream, source, where):
    weights = weights_of(SPEC, 0, "cuda")
    if where == "pinned":
        weights = {name: tensor.cpu().pin_memory() for name, tensor in weights.items()}
    received = peer.submit(consume, endpoint, len(VERSIONS))
    with producer_on(endpoint) as producer:
        if source == "registered":
            producer.register(weights)
        for version in VERSIONS:
            queue_late_write(weights, weights_of(SPEC, version, "cuda"))
            given = {"mapping": weights, "iterator": iter(weights.items()), "registered": None}
            producer.publish(given[source], version=version)
    assert received.result(PATIENCE) == [packed(weights_of(SPEC, v)) for v in VERSIONS]


def test_an_iterator_may_change_streams_and_free_each_tensor(peer, endpoint):
    def gathering(values):
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        torch.cuda.synchronize()
        for index, name in enumerate(values):
            with torch.cuda.stream(streams[index % 2]):
                delay()
                yield name, values[name].clone()
                torch.zeros_like(values[name])

    received = peer.submit(consume, endpoint, len(VERSIONS))
    with producer_on(endpoint) as producer:
        for version in VERSIONS:
            producer.publish(gathering(weights_of(SPEC, version, "cuda")), version=version)
    assert received.result(PATIENCE) == [packed(weights_of(SPEC, v)) for v in VERSIONS]


def test_another_framework_may_overwrite_its_array_on_its_own_stream(peer, endpoint):
    cupy = pytest.importorskip("cupy")

    def refilling():
        with cupy.cuda.Stream(non_blocking=True):
            buffer = cupy.empty(1000, cupy.float32)
            for index in range(4):
                buffer.fill(index)
                delay()
                yield f"w{index}", buffer

    received = peer.submit(consume, endpoint)
    with producer_on(endpoint) as producer:
        producer.publish(refilling(), version=1)
    expected = {f"w{index}": torch.full((1000,), float(index)) for index in range(4)}
    assert received.result(PATIENCE) == [packed(expected)]


@pytest.mark.parametrize("source", ["mapping", "iterator", "registered"])
def test_apply_waits_for_queued_reads_and_then_any_stream_sees_it(peer, endpoint, stream, source):
    sent = peer.submit(produce, endpoint, SPEC, VERSIONS, "cuda", source)
    target, old, new = (weights_of(SPEC, 0, "cuda") for _ in range(3))
    other = torch.cuda.Stream()
    with consumer_on(endpoint) as consumer:
        for version in VERSIONS:
            update = consumer.poll()
            queue_late_write(old, target)
            update.apply(target)
            with torch.cuda.stream(other):
                for name, tensor in new.items():
                    tensor.copy_(target[name])
            torch.cuda.synchronize()
            assert_same(old, weights_of(SPEC, version - 1))
            assert_same(new, weights_of(SPEC, version))
    sent.result(PATIENCE)


@pytest.mark.parametrize("source", ["iterator", "registered"])
def test_borrowed_memory_stays_until_the_queued_copies_have_run(peer, endpoint, stream, source):
    sent = peer.submit(produce, endpoint, SPEC, VERSIONS, "cuda", source, chunk_size="16KiB")
    target = weights_of(SPEC, 0, "cuda")

    def copy_late(batch):
        delay()
        for name, tensor in batch:
            target[name].copy_(tensor)

    with consumer_on(endpoint) as consumer:
        for version in VERSIONS:
            consumer.poll().load(copy_late, borrow=True)
            assert stream.query()
            assert_same(target, weights_of(SPEC, version))
    sent.result(PATIENCE)


def test_a_captured_graph_reads_the_new_weights(link):
    trainer, worker = (torch.nn.Linear(8, 8, device="cuda").requires_grad_(False) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    (worker.weight + worker.bias).cpu()
    with torch.cuda.graph(graph):
        output = worker.weight + worker.bias
    for _ in VERSIONS:
        trainer.reset_parameters()
        link.apply(trainer, worker)
        graph.replay()
        assert torch.equal(output, trainer.weight + trainer.bias)


def test_release_gives_the_ring_back_to_the_gpu(endpoint):
    ring = 8 << 30
    weights = {"w": torch.ones(ring, dtype=torch.uint8, device="cuda")}
    with Link(endpoint, {"chunk_size": ring // 2}) as link:
        for _ in range(2):
            link.apply(weights, weights)
            held, _ = torch.cuda.mem_get_info()
            link.producer.release()
            # Half, because other programs may be using the GPU too.
            assert torch.cuda.mem_get_info()[0] - held > ring // 2


def test_unregister_fails_and_keeps_the_memory_while_a_consumer_maps_it(peer, endpoint):
    process = peer.submit(os.getpid).result(PATIENCE)
    weights = weights_of(SMALL, 1, "cuda")
    received = peer.submit(consume, endpoint, 2)
    with producer_on(endpoint, timeout=3, accept_timeout=PATIENCE) as producer:
        producer.register(weights)
        assert producer.publish(version=1).committed[0].transport == "cuda-direct"
        del weights
        allocated = torch.cuda.memory_allocated()
        os.kill(process, signal.SIGSTOP)
        try:
            with pytest.raises(weightsync.TimeoutError, match="has not unmapped"):
                producer.unregister()
        finally:
            os.kill(process, signal.SIGCONT)
        assert torch.cuda.memory_allocated() == allocated
        producer.publish(version=2)
        producer.unregister()
        assert torch.cuda.memory_allocated() < allocated
    assert received.result(PATIENCE) == [packed(weights_of(SMALL, 1))] * 2


def test_a_mapping_consumer_sees_storage_that_was_replaced(peer, endpoint):
    weights = weights_of(SPEC, 0, "cuda")
    received = peer.submit(consume, endpoint, len(VERSIONS))
    with producer_on(endpoint) as producer:
        producer.register(weights)
        for version in VERSIONS:
            for name, values in weights_of(SPEC, version, "cuda").items():
                weights[name].data = values
            torch.cuda.empty_cache()
            assert producer.publish(version=version).committed[0].transport == "cuda-direct"
    assert received.result(PATIENCE) == [packed(weights_of(SPEC, v)) for v in VERSIONS]
