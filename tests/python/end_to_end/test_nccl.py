"""The nccl transport in processes that use PyTorch's NCCL too.

They take the cards in turn, and those that share one pose as different hosts.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import PATIENCE, SMALL, Peer, assert_same, consumer_on, producer_on, weights_of

pytestmark = pytest.mark.gpu

SPEC = SMALL | {"large": (torch.bfloat16, (5000, 4096))}
RANKS = 3
VERSIONS = (1, 2, 1)


def check_all_reduce(rank):
    total = torch.full((1 << 18,), rank + 1.0, device="cuda")
    dist.all_reduce(total)
    assert total.unique().tolist() == [RANKS * (RANKS + 1) / 2]


def train(endpoint):
    with producer_on(endpoint, transport="nccl", consumers=2, chunk_size="8MiB") as producer:
        for version in VERSIONS:
            report = producer.publish(weights_of(SPEC, version, "cuda"), version=version)
            assert [entry.transport for entry in report.committed] == ["nccl", "nccl"]
            check_all_reduce(0)


def serve(endpoint, rank):
    weights = weights_of(SPEC, 0, "cuda")

    def load(batch):
        for name, tensor in batch:
            weights[name].copy_(tensor)
        # As engines do, here with receives queued behind this batch.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    with consumer_on(endpoint, device="cuda") as consumer:
        for version in VERSIONS:
            update = consumer.poll()
            if rank == 1:
                update.apply(weights)
            else:
                update.load(load)
            assert_same(weights, weights_of(SPEC, version))
            check_all_reduce(rank)


def run_rank(rank, endpoint, store):
    host, card = divmod(rank, torch.cuda.device_count())
    torch.cuda.set_device(card)
    os.environ |= {"NCCL_HOSTID": f"host-{host}", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS)
    check_all_reduce(rank)
    if rank == 0:
        train(endpoint)
    else:
        serve(endpoint, rank)
    # Our communicator has been aborted by now, and PyTorch's must not have noticed.
    check_all_reduce(rank)
    dist.destroy_process_group()
    mapped = Path("/proc/self/maps").read_text().split()
    return {path for path in mapped if "/libnccl.so" in path}


def test_updates_and_torch_collectives_take_turns_on_one_copy_of_nccl(endpoint, tmp_path):
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(Peer()).submit(run_rank, rank, endpoint, tmp_path / "store")
            for rank in range(RANKS)
        ]
        for rank in ranks:
            assert len(rank.result(PATIENCE)) == 1
