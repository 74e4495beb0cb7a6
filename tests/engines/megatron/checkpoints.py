"""Small checkpoints of each family, which transformers writes and runs."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

# No number of ranks divides the vocabulary, and a head is not the hidden size over their number.
_COMMON = {
    "vocab_size": 251,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "tie_word_embeddings": False,
}
_GROUPED = {"num_key_value_heads": 4, "head_dim": 32}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_LATENT = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 12}
_FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "qwen2_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": _LATENT
    | _EXPERTS
    | {"num_key_value_heads": 8, "q_lora_rank": 40, "kv_lora_rank": 32, "n_routed_experts": 8}
    | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
}


def small_config(family, **changes):
    config = AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | changes)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    return config


def served_config():
    """Its first layer is dense, and the other has experts. Its vocabulary needs padding."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    experts = {"num_experts": 8, "num_experts_per_tok": 4, "mlp_only_layers": [0]}
    others = {"num_hidden_layers": 2, "vocab_size": 1000, "dtype": "bfloat16"}
    return small_config("qwen3_moe", **sizes | heads | experts | others)


def random_checkpoint(config, seed):
    """Norms and biases are random too, so that a stale or a swapped one shows."""
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name in sorted(saved):
        noise = torch.randn(saved[name].shape, generator=generator)
        weights[name] = 1 + 0.2 * noise if "norm" in name else noise / noise.shape[-1] ** 0.5
    return weights


def write_checkpoint(config, weights, folder):
    config.save_pretrained(folder)
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


@torch.no_grad()
def logits_of_transformers(config, weights, tokens):
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(config, weights, folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        return model(torch.tensor([tokens])).logits[0]
