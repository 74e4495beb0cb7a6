"""Every update has weights of its own, in which no tensor is like that of another update."""

from functools import cache

import torch

from small_llama import small_model

CHECKPOINT = 0
"""The number of the weights on disk. Updates count from 1, whatever their version is."""


@cache
def model():
    return small_model(0).requires_grad_(False)


def weights_of(update):
    generator = torch.Generator().manual_seed(update)

    def fill(name, shape):
        values = torch.rand(shape, generator=generator) - 0.5
        return values + 1 if "norm" in name else values / 2

    return {name: fill(name, each.shape) for name, each in model().state_dict().items()}


def load(update):
    model().load_state_dict(weights_of(update))
    return model()
