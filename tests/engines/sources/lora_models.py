"""PEFT models whose adapters have values, and what PEFT itself makes of them."""

import copy

import peft
import torch

from saved_models import randomise, saved, tiny

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapters_of(model):
    return [each for name, each in model.named_parameters() if "lora_" in name or "_save" in name]


def with_lora(family="llama", sizes=None, dtype=torch.float32, **options):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": ATTENTION} | options)
    model = peft.get_peft_model(tiny(family, **sizes or {}).to(dtype), config)
    randomise(adapters_of(model), 1)
    return model


def merged(model):
    """In float32, since PEFT would round the product of experts before it adds that."""
    return saved(copy.deepcopy(model).float().merge_and_unload().to(model.dtype))


def products(tensors):
    """What an adapter's tensors add to each weight of the checkpoint."""
    stems = [n.removesuffix("lora_A.weight") for n in tensors if n.endswith("lora_A.weight")]
    assert 2 * len(stems) == len(tensors)
    return {
        stem.removeprefix("base_model.model.") + "weight": tensors[stem + "lora_B.weight"]
        @ tensors[stem + "lora_A.weight"]
        for stem in stems
    }
