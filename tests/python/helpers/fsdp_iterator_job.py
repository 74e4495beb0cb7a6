"""Run by torchrun: publishes what is computed from an FSDP2 model, to a consumer on rank 0."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import weightsync


def scaled(name, tensor):
    """It makes a collective call."""
    return tensor.detach() / tensor.full_tensor().detach().abs().max()


def load(consumer):
    kept = {}
    consumer.poll().load(kept.update)
    return kept


def main(endpoint):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    # The last layer leaves rank 1 empty shards.
    model = torch.nn.Sequential(torch.nn.Linear(64, 301), torch.nn.Linear(301, 1))
    expected = {name: tensor / tensor.abs().max() for name, tensor in model.state_dict().items()}
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    place = {"rank": rank, "world_size": 2}
    with weightsync.Producer(endpoint, chunk_size=4096, slots=2, **place) as producer:
        consumer = weightsync.Consumer(endpoint) if rank == 0 else None
        items = ((name, scaled(name, tensor)) for name, tensor in model.named_parameters())
        ways = [{"weights": items}, {"weights": model, "transform": scaled}]
        for version, way in enumerate(ways):
            loaded = consumer and ThreadPoolExecutor(1).submit(load, consumer)
            producer.publish(version=version, tensors=model, **way)
            if loaded:
                torch.testing.assert_close(loaded.result(), expected, rtol=0, atol=0)
        if consumer:
            consumer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
