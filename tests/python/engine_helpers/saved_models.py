"""What a source must give: the tensors that transformers itself saves."""

import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from weightsync import Shard

# No size is a multiple of 3, so three ranks cut every tensor unevenly.
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 10},
}


def randomise(tensors, seed):
    """With multiples of 1/64, whose small sums and products are exact in float32."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        tensor.data.copy_(torch.randint(-16, 17, tensor.shape, generator=generator) / 64)


def tiny(family, seed=0, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    randomise(model.parameters(), seed)
    return model


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = load_file(Path(folder, "model.safetensors"))
        return {name: tensor.clone() for name, tensor in tensors.items()}


def assembled(pairs):
    """Whole tensors from a source's values. What no shard covers is left as NaN."""
    wholes = {}
    for name, value in pairs:
        if isinstance(value, torch.Tensor):
            value = [Shard(value, value.shape, [0] * value.ndim)]
        blank = torch.full(value[0].global_shape, torch.nan).to(value[0].tensor.dtype)
        wholes[name] = blank
        for shard in value:
            ends = (at + size for at, size in zip(shard.offset, shard.tensor.shape, strict=True))
            blank[tuple(map(slice, shard.offset, ends))] = shard.tensor.detach()
    return wholes


def assert_equal(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name
