"""What the tests run inside the trainer's ranks, and the reward."""

import os
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from verl.utils.tensordict_utils import get_tensordict

from weightsync import sources

MICRO_BATCH = 4

_vacated = []


def compute_score(solution_str, **_):
    """Any will do that differs between answers."""
    return sum(solution_str.encode()) % 11 / 10


def worker_of(actor):
    (worker,) = actor.worker_dict.values()
    return worker


def admit_probes(actor):
    """Through the checkpoint engine, they run on the thread that trains."""
    worker_of(actor).checkpoint_engine.run = lambda probe, arguments: probe(actor, *arguments)


def engine_of(actor):
    return worker_of(actor).actor.engine


def log_probabilities(actor, prompt, tokens):
    """As verl computes them for training. Only the first rank of a model gives them."""
    whole = torch.tensor(prompt + tokens)
    columns = {"input_ids": whole, "position_ids": torch.arange(len(whole))}
    columns["loss_mask"] = torch.ones(len(tokens))
    batch = {
        name: torch.nested.as_nested_tensor([row] * MICRO_BATCH, layout=torch.jagged)
        for name, row in columns.items()
    }
    options = {"temperature": 1.0, "compute_loss": False}
    output = worker_of(actor).compute_log_prob(get_tensordict(batch, options))
    return None if output is None else output["log_probs"][0][len(prompt) - 1 : -1].tolist()


def make_offloading_move(actor):
    """On a CPU, verl's offloading leaves the shards where they are. This gives them new memory."""
    engine = engine_of(actor)

    def move(device, model=True, **_):
        if model:
            engine.module.reshard()
            shards = (each.to_local() for each in engine.module.parameters())
            _vacated.extend(StorageWeakRef(shard.untyped_storage()) for shard in shards)
            engine.module._apply(torch.clone)

    engine.to = move


def held_memory(actor):
    """How many storages offloading has vacated, how many of them live on, and how many rings do."""
    # A segment is listed, under the process that made it, for as long as any process maps it.
    segments = [row.split() for row in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    # Rank 0 of several also has the one through which they talk.
    rings = sum(int(row[4]) == os.getpid() for row in segments)
    rings -= actor.rank == 0 and actor.world_size > 1
    return len(_vacated), sum(not each.expired() for each in _vacated), rings


def megatron_bytes(actor):
    """Megatron is offloaded by shrinking its buffers to nothing."""
    (chunk,) = engine_of(actor).module
    return sum(each.untyped_storage().nbytes() for each in chunk.parameters())


def leave_out(actor, ignore):
    source = sources.from_model(engine_of(actor).module, ignore=ignore)
    worker_of(actor).checkpoint_engine.trainer_rank._source = source


def refuse_gathering(actor):
    def refuse(**_):
        raise AssertionError("verl gathered the weights")

    engine_of(actor).get_per_tensor_param = refuse
