"""Megatron's own training, and the comparison of its logits with an engine's, on any device."""

import torch
from checkpoints import random_checkpoint
from loading import load
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_models import BFLOAT16, build, forward, wrap

from weightsync import sources
from weightsync.integrations import Driver
from weightsync.integrations.vllm import Vllm

PROMPTS = [[5, 17, 250], list(range(3, 43)), list(range(200, 100, -7)), [9, 9, 8, 9, 120, 77]]


class Trainer:
    """A model in bfloat16 inside Float16Module and DDP, with the distributed optimiser."""

    def __init__(self, config, weights, overlaps=False, **parallelism):
        (self.inner,) = load(build(config, **BFLOAT16, **parallelism), weights)
        self.model = wrap(self.inner, overlap_param_gather=overlaps)
        options = OptimizerConfig(
            lr=0.01,
            clip_grad=0.0,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
            overlap_param_gather=overlaps,
        )
        self.optimizer = get_megatron_optimizer(options, [self.model])
        self._vocabulary = config.vocab_size

    def log_probabilities(self, tokens):
        """Of each token after the first."""
        logits = forward(self.model, tokens)[0, :-1, : self._vocabulary].float()
        return logits.log_softmax(-1)[range(len(logits)), tokens[1:]]

    def backward(self, tokens):
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.log_probabilities(tokens).mean().neg().backward()
        self.model.finish_grad_sync()

    def step(self):
        assert self.optimizer.step()[0]


@torch.no_grad()
def _gap(trainer, generate):
    """The mean difference between the two sides' log-probabilities of the engine's tokens."""
    gaps = []
    for prompt in PROMPTS:
        tokens, served = generate(prompt)
        own = trainer.log_probabilities(prompt + tokens)[-len(tokens) :]
        gaps.append((own.cpu() - torch.tensor(served)).abs())
    return torch.cat(gaps).mean().item()


def assert_engine_follows_training(config, wait_for_engine):
    """`wait_for_engine` gives a URL, and a function from a prompt to tokens and their
    log-probabilities. This gives the workers' last reports."""
    trainer = Trainer(config, random_checkpoint(config, 1), overlaps=True)
    url, generate = wait_for_engine()
    with Driver([Vllm(url)]) as driver:
        driver.register(sources.megatron(trainer.model, config))
        for version in range(3):
            if version:
                trainer.backward(PROMPTS[version])
                trainer.step()
                stale = _gap(trainer, generate)
                print(f"the gap is {stale:.4f} before version {version}")
                assert stale > 0.5
            report = driver.update(version=version)
            gap = _gap(trainer, generate)
            print(f"the gap is {gap:.4f} with version {version}")
            # The two sides round to bfloat16 in different places.
            assert gap < 0.1
    return report.transfer.committed
