"""A trainer in PyTorch's expandable segments, which gives its memory back and takes it again."""

import resource
import time

import pytest
import torch

from support import PATIENCE, Peer, consumer_on, producer_on

pytestmark = pytest.mark.gpu

# Small tensors lie in pages of 2 MiB. The large one spans about 200 pages of 20 MiB.
LENGTHS = {"first": 1000, "large": 1 << 30, "last": 7_000_003}
BYTES = 4 * sum(LENGTHS.values())
FEW_DESCRIPTORS = 160

_trainer = {}


def start(endpoint):
    _trainer["weights"] = {
        name: torch.zeros(length, dtype=torch.int32, device="cuda")
        for name, length in LENGTHS.items()
    }
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (FEW_DESCRIPTORS, hard_limit))
    _trainer["producer"] = producer_on(endpoint)
    _trainer["producer"].register(_trainer["weights"])


def publish(version):
    for tensor in _trainer["weights"].values():
        if tensor.untyped_storage().nbytes() == 0:
            tensor.untyped_storage().resize_(tensor.nbytes)
        torch.arange(version, version + len(tensor), out=tensor)
    [served] = _trainer["producer"].publish(version=version).committed
    return served.transport, served.passed_over


def offload(patience):
    """Gives the bytes that the GPU has got back, as soon as that is most of them."""
    before = torch.cuda.mem_get_info()[0]
    for tensor in _trainer["weights"].values():
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    end = time.monotonic() + patience
    while (freed := torch.cuda.mem_get_info()[0] - before) < BYTES / 2 and time.monotonic() < end:
        time.sleep(0.001)
    return freed


def close():
    _trainer["producer"].close()


@pytest.fixture
def trainer(endpoint, monkeypatch):
    torch.cuda.init()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with Peer() as process:
        process.submit(start, endpoint).result(PATIENCE)
        yield process
        process.submit(close).result(PATIENCE)


@pytest.fixture
def sync(trainer, endpoint):
    target = {
        name: torch.zeros(length, dtype=torch.int32, device="cuda")
        for name, length in LENGTHS.items()
    }

    def one_update(version):
        sent = trainer.submit(publish, version)
        consumer.poll(PATIENCE).apply(target)
        assert sent.result(PATIENCE) == ("cuda-direct", "")
        for tensor in target.values():
            expected = torch.arange(
                version, version + len(tensor), dtype=torch.int32, device="cuda"
            )
            assert torch.equal(tensor, expected)

    with consumer_on(endpoint) as consumer:
        yield one_update


def test_an_offload_after_each_publish_frees_the_memory_at_once(trainer, sync):
    for version in range(1, 5):
        sync(version)
        assert trainer.submit(offload, 0).result(PATIENCE) > BYTES / 2


def test_an_unforeseen_offload_frees_the_memory_with_no_further_call(trainer, sync):
    for version in range(1, 4):
        sync(version)
    assert trainer.submit(offload, 20).result(PATIENCE) > BYTES / 2
    sync(4)
