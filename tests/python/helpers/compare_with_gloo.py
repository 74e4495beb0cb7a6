"""One rank under torchrun: makes each call through a Group and through Gloo, and compares."""

import itertools
import sys

import torch
import torch.distributed as dist

import weightsync

SHAPES = [(1,), (3, 5, 7), (512,), (300, 1001)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]
OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


def compare(group, values, device):
    # Gloo rounds after each addition, and a Group only once. No sum here exceeds 100 per rank.
    rounding = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
    for name, op in OPS.items():
        expected = values.clone()
        dist.all_reduce(expected, op)
        actual = group.all_reduce(values.to(device, copy=True), name).cpu()
        limit = rounding * 100 * group.world_size**2 / 2 if name == "sum" else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit)
    parts = [torch.empty_like(values) for _ in range(group.world_size)]
    dist.all_gather(parts, values)
    for dim in range(-1, values.ndim):
        assert torch.equal(group.all_gather(values.to(device), dim).cpu(), torch.cat(parts, dim))


def main(device):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    with weightsync.Group() as group:
        assert (group.rank, group.world_size) == (dist.get_rank(), dist.get_world_size())
        for shape, dtype in itertools.product(SHAPES, DTYPES):
            compare(group, (torch.rand(shape) * 200 - 100).to(dtype), device)
        sys.stdout.write(f"rank {group.rank} agrees\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
