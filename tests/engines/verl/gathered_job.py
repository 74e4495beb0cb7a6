"""The ends of a verl job that need a GPU, in small: a trainer, and a rollout's server."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.distributed import initialize_global_process_group_ray
from verl.utils.import_utils import import_external_libs
from verl.workers.rollout import BaseRollout, RolloutReplica
from verl.workers.rollout.replica import RolloutMode


def weights_for(seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {f"layers.{i}.weight": torch.randn(33, 700, generator=generator) for i in range(12)}
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    return weights | {"gate.weight": torch.randn(5, 3, generator=generator)}


class Trainer(Worker):
    """Makes and calls its engine as ActorRolloutRefWorker does."""

    def __init__(self, config):
        super().__init__()
        initialize_global_process_group_ray(timeout_second=240, backend="cpu:gloo")
        self.mesh = init_device_mesh("cpu", (self.world_size,))
        import_external_libs(config.custom_backend_module)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=dist.get_rank() == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs.get(config.backend, {}),
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self, seed):
        self.shards = {
            name: distribute_tensor(tensor, self.mesh, [Shard(0)])
            for name, tensor in weights_for(seed).items()
        }

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        gathered = ((name, shard.full_tensor()) for name, shard in self.shards.items())
        return await self.checkpoint_engine.send_weights(gathered, global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.checkpoint_engine, method)(*args, **kwargs)


class Server(BaseRollout):
    """Keeps the very tensors that it is given."""

    def __init__(self):
        self.weights = {}
        self.room = None

    async def update_weights(self, weights, **_):
        self.weights = {}
        async for name, tensor in weights:
            if len(self.weights) == self.room:
                await weights.aclose()
                return
            self.weights[name] = tensor

    async def resume(self, tags):
        pass

    async def release(self):
        pass


class Rollout(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(config, None, Server())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def held(self):
        return self.server_adapter.weights, self.checkpoint_engine.consumer.version

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def stop_after(self, tensors):
        self.server_adapter.room = tensors


class Replica(RolloutReplica):
    """It has workers, but no servers for the manager to pause."""

    def __init__(self, workers):
        self.workers, self.servers = workers, []
        self.rollout_mode = RolloutMode.STANDALONE

    async def launch_servers(self):
        pass
