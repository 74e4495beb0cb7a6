"""Runs the ranks of a trainer and of an engine, and makes small models for them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

import weightsync
from support import PATIENCE, assert_same, consumer_on, producer_on

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 150,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def model_of(family, seed=0, **options):
    """Every value is random, since a fresh model's norms and biases are all alike."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = SIZES | (EXPERTS if family.endswith("moe") else {})
    sizes |= {"head_dim": 16} if family.startswith("qwen3") else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | options))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    return model.requires_grad_(False)


def row_shards(state, rank, size):
    """As FSDP2 cuts them."""
    shards = {}
    for name, tensor in state.items():
        step = -(-len(tensor) // size)
        start = min(rank * step, len(tensor))
        offset = (start, *[0] * (tensor.ndim - 1))
        shards[name] = weightsync.Shard(tensor[start : start + step], tensor.shape, offset)
    return shards


def poisoned(tensors):
    for tensor in tensors.values():
        tensor.fill_(float("nan"))
    return tensors


def assert_same_by_name(actual, expected):
    assert_same(dict(sorted(actual.items())), dict(sorted(expected.items())))


def bytes_wanted(targets):
    return sum(shard.tensor.nbytes for shards in targets.values() for shard in shards)


def outcome_of(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except weightsync.Error as error:
        return error


def succeeded(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


class Replica(ExitStack):
    """The ranks of an engine, as threads of this process."""

    def __init__(self, endpoint, size, **settings):
        super().__init__()
        self.threads = self.enter_context(ThreadPoolExecutor(size))
        place = {"replica": "engine", "world_size": size} if size > 1 else {}
        self.consumers = [
            self.enter_context(consumer_on(endpoint, rank=r, name=f"r{r}", **place | settings))
            for r in range(size)
        ]

    def start(self, targets, **options):
        def apply(consumer, target):
            consumer.poll().apply(target, **options)

        pairs = zip(self.consumers, targets, strict=True)
        return [self.threads.submit(outcome_of, apply, *pair) for pair in pairs]

    def apply(self, targets, **options):
        """Gives None for each rank that succeeds, and otherwise its error."""
        return [future.result() for future in self.start(targets, **options)]


class Trainer(ExitStack):
    """The ranks of a producer, as threads of this process."""

    def __init__(self, endpoint, size, by_rank=None, **settings):
        super().__init__()
        self.threads = self.enter_context(ThreadPoolExecutor(size))
        self.producers = [
            self.enter_context(producer_on(endpoint, rank=r, world_size=size, **settings | own))
            for r, own in enumerate(by_rank or [{}] * size)
        ]

    def start(self, weights, version=1):
        pairs = zip(self.producers, weights, strict=True)
        return [self.threads.submit(outcome_of, p.publish, w, version=version) for p, w in pairs]

    def publish(self, weights, version=1):
        """Gives each rank's report or error."""
        return [future.result(PATIENCE) for future in self.start(weights, version)]


def attempt(endpoint, held, targets, **settings):
    """Gives the outcomes of the trainer's ranks, and of the engine's."""
    with (
        Trainer(endpoint, len(held), consumers=len(targets), **settings) as trainer,
        Replica(endpoint, len(targets)) as replica,
    ):
        applied = replica.start(targets)
        return trainer.publish(held), [future.result(PATIENCE) for future in applied]


def sync(endpoint, held, targets, **settings):
    """Gives the report."""
    reports, applied = attempt(endpoint, held, targets, **settings)
    return succeeded([*applied, *reports])[-1]


def bytes_received(report):
    return [consumer.bytes for consumer in sorted(report.committed, key=lambda c: c.name)]
