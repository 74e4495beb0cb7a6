"""An FSDP2 trainer that takes real steps on the GPU, over PyTorch's NCCL, between its updates.

Each process poses as a host of its own, since NCCL refuses two ranks on one card.
"""

import os
from concurrent.futures import as_completed
from fnmatch import fnmatch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from formula import quantized
from support import PATIENCE, Peer, consumer_on, packed, producer_on

pytestmark = pytest.mark.gpu

RANKS = 2
LAST_VERSION = 3


def network():
    """Halves of 300 rows cut a block of FP8."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 2048), nn.Linear(2048, 300), nn.Linear(300, 5)).to("cuda")


def as_received(state, fp8):
    return quantized(state, lambda name: fp8 and fnmatch(name, fp8))


def join(rank, store):
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    if rank < RANKS:
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS)


def results(futures):
    """Raises the first failure, which is the cause of the others."""
    for future in as_completed(futures, PATIENCE):
        future.result()
    return [future.result() for future in futures]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    with Peer() as first, Peer() as second, Peer() as worker:
        ranks = first, second
        results([peer.submit(join, rank, store) for rank, peer in enumerate((*ranks, worker))])
        yield ranks, worker
        results([rank.submit(dist.destroy_process_group) for rank in ranks])


def train(endpoint, transport, wait, fp8):
    """Gives what each version ought to be. Without `wait`, a step runs beside each delivery."""
    model = network()
    mesh = init_device_mesh("cuda", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    settings = {"rank": dist.get_rank(), "world_size": RANKS, "transport": transport, "fp8": fp8}
    expected = {}
    with producer_on(endpoint, chunk_size="256KiB", **settings) as producer:
        producer.register(model)
        for version in range(1, LAST_VERSION + 1):
            whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
            outcome = producer.publish(version=version, wait=wait)
            model(torch.randn(8, 256, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            report = outcome if wait else outcome.wait()
            assert [each.transport for each in report.committed + report.staged] == [transport]
            expected[version] = packed(as_received(whole, fp8))
    return expected


def serve(endpoint, apply, fp8):
    weights = as_received(network().state_dict(), fp8)
    for tensor in weights.values():
        tensor.view(torch.uint8).zero_()
    held = {}
    with consumer_on(endpoint, device="cuda", apply=apply) as consumer:
        consumer.bind(weights)
        while consumer.version != LAST_VERSION:
            consumer.poll().apply(weights)
            held[consumer.version] = packed(weights)
    return held


@pytest.mark.parametrize(
    ("transport", "wait", "apply", "fp8"),
    [
        *((name, True, "in-place", None) for name in ("cuda-direct", "cuda-ipc", "nccl", "tcp")),
        *((name, False, "atomic", "*.weight") for name in ("cuda-ipc", "nccl", "tcp")),
        ("cuda-direct", False, "atomic", "0.weight"),  # it needs whole blocks
    ],
)
def test_a_worker_holds_the_gathered_weights(job, endpoint, transport, wait, apply, fp8):
    ranks, worker = job
    served = worker.submit(serve, endpoint, apply, fp8)
    trained = [rank.submit(train, endpoint, transport, wait, fp8) for rank in ranks]
    versions, expected, _ = results([served, *trained])
    assert expected[1] != expected[2] != expected[3]
    # An atomic worker may skip a version.
    for version, held in versions.items():
        assert held == expected[version], version
