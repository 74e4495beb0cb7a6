"""The ways in which a trainer of several ranks wraps its model, and a run of such a trainer."""

import os
from concurrent.futures import as_completed
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from support import consumer_on, load_all, producer_on
from weightsync import sources

SIZE = 3
PATIENCE = 600
RATE = 0.05
TOKENS = torch.arange(48).view(2, 24)


def join(store, rank):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(SIZE))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)
    return os.getpid()


def results(futures):
    """Raises the first failure, which is the cause of the others."""
    for future in as_completed(futures, PATIENCE):
        future.result()
    return [future.result() for future in futures]


def layers_of(model):
    return next(each for name, each in model.named_modules() if name.endswith("layers"))


def on_blocks(wrap):
    def change(model):
        layers = layers_of(model)
        for number, layer in enumerate(layers):
            layers[number] = wrap(layer)
        return model

    return change


def fsdp2(module, shape=(SIZE,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    return fsdp.fully_shard(module, mesh=mesh, **options)


def fsdp1(module, **options):
    return fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


def is_trained_leaf(module):
    """PEFT's own policy for FSDP1 wraps these, so that no unit is partly frozen."""
    weight = None if any(module.children()) else getattr(module, "weight", None)
    return weight is not None and weight.requires_grad


def zero3(model):
    # It would compile an all-reduce of its own, where gloo will do.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": len(TOKENS),
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 40,
            "reduce_bucket_size": 10000,
        },
    }
    optimiser = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], RATE)
    return deepspeed.initialize(model=model, optimizer=optimiser, config=config)[0]


def float8(model):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config)


compiled = partial(torch.compile, backend="eager")
by_columns = partial(fsdp2, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (60,) else None)
original = partial(fsdp1, use_orig_params=True)
by_leaves = partial(lambda_auto_wrap_policy, lambda_fn=is_trained_leaf)
bfloat16 = fsdp.MixedPrecision(param_dtype=torch.bfloat16)

# From the inside out.
WRAPPINGS = {
    "DDP": [partial(DistributedDataParallel, find_unused_parameters=True)],
    "compiled DDP": [on_blocks(checkpoint_wrapper), DistributedDataParallel, compiled],
    "FSDP2": [on_blocks(fsdp2), fsdp2],
    "FSDP2 by columns": [on_blocks(by_columns), by_columns],
    "FSDP2 with copies": [partial(fsdp2, shape=(SIZE, 1))],
    "FSDP2 of single blocks": [on_blocks(fsdp2)],
    "FSDP2 outside": [*map(on_blocks, (checkpoint_wrapper, compiled, fsdp2)), compiled, fsdp2],
    "FSDP2 inside": [*map(on_blocks, (fsdp2, compiled, checkpoint_wrapper)), fsdp2, compiled],
    "FSDP2 in float8": [float8, on_blocks(fsdp2), fsdp2],
    "FSDP1": [on_blocks(fsdp1), fsdp1],
    "FSDP1 with original parameters": [on_blocks(original), original],
    "FSDP1 by leaves": [partial(fsdp1, auto_wrap_policy=by_leaves)],
    "FSDP1 outside": [*map(on_blocks, (checkpoint_wrapper, compiled, original)), original],
    "FSDP1 inside": [*map(on_blocks, (original, checkpoint_wrapper)), original, compiled],
    "FSDP1 in bfloat16": [
        partial(
            original,
            mixed_precision=bfloat16,
            sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP,
        )
    ],
    "FSDP1 with no shards": [
        partial(fsdp1, mixed_precision=bfloat16, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)
    ],
    "ZeRO-3": [zero3],
}


def wrapped(model, wrapping):
    for wrap in WRAPPINGS[wrapping]:
        model = wrap(model)
    return model


def step(model):
    """All ranks have the same batch, so one process that takes this step ends as they do."""
    with torch.compiler.set_stance("force_eager"):
        loss = model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
        if type(model).__name__ == "DeepSpeedEngine":
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE).step()
        # This leaves gathered copies in some modules.
        with torch.no_grad():
            model(input_ids=TOKENS, use_cache=False)


class Collectives(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the elements that PyTorch's collective calls are given."""

    elements = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if "c10d" in op.namespace:
            leaves = torch.utils._pytree.tree_leaves(arguments)
            self.elements += sum(each.numel() for each in leaves if torch.is_tensor(each))
        return op(*arguments, **keywords or {})


def train(endpoint, build, wrapping, source_of):
    """Publishes before and after a step. Gives how much it passed to collective calls for that."""
    model = wrapped(build(), wrapping)
    place = {"rank": dist.get_rank(), "world_size": SIZE, "accept_timeout": PATIENCE}
    with producer_on(endpoint, **place) as producer:
        with Collectives() as before:
            source = source_of(model)
            producer.register(source)
            producer.publish(version=1)
        step(model)
        with Collectives() as after:
            producer.publish(version=2, tensors=getattr(source, "tensors", None))
    return before.elements, after.elements


def run(processes, endpoint, build, wrapping, source_of=sources.from_model):
    """Gives both versions as a consumer gets them, and what rank 0's `train` gives."""
    with consumer_on(endpoint, accept_timeout=PATIENCE) as consumer:
        ranks = [each.submit(train, endpoint, build, wrapping, source_of) for each in processes]
        versions = []
        while len(versions) < 2:
            if update := consumer.poll(0.2):
                versions.append(load_all(update))
            for rank in ranks:
                assert not rank.done() or rank.result()
        return versions, results(ranks)[0]


def assert_took_step(before, after, expected, tolerance=1e-4):
    """Ranks round their sums differently, so it goes by a fraction of the largest change."""
    change = max((expected[name] - before[name]).abs().max() for name in expected)
    assert change > 1e-4
    torch.testing.assert_close(after, expected, atol=float(tolerance * change) + 1e-7, rtol=0)
