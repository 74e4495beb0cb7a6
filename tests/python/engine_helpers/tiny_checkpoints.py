"""Checkpoints of transformers' text architectures, with every size made small."""

import copy
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import weightsync

MODEL_TYPES = {name: kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
MOST_ELEMENTS = 30_000_000
LAYERS = 4
SIZES = {
    "vocab_size vocab_size_per_layer_input": 300,
    "hidden_size n_embd d_model embed_dim word_embed_proj_dim": 128,
    "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp mamba_d_ssm": 256,
    "dense_intermediate_size prefix_dense_intermediate_size": 256,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size": 64,
    "num_hidden_layers n_layer n_layers num_layers": LAYERS,
    "num_attention_heads n_head n_heads num_heads linear_num_value_heads": 4,
    "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk": 2,
    "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim": 32,
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim": 32,
    "kv_lora_rank q_lora_rank": 64,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "mamba_n_heads mamba_num_heads": 8,
    "state_size mamba_d_state ssm_state_size hidden_size_per_layer_input": 16,
    "n_group topk_group n_groups first_k_dense_replace": 1,
    "pad_token_id bos_token_id eos_token_id": 1,
    "num_nextn_predict_layers num_kv_shared_layers": 0,
}


def small_config(architecture):
    kind = transformers.CONFIG_MAPPING[MODEL_TYPES[architecture]]
    usual = kind().to_dict()
    sizes = {key: size for keys, size in SIZES.items() for key in keys.split()}
    changes = {key: size for key, size in sizes.items() if usual.get(key) is not None}
    if "kv_lora_rank" in changes:
        changes |= {"num_key_value_heads": 4}
    for key, value in usual.items():
        if isinstance(value, list) and len(value) == usual.get("num_hidden_layers"):
            # Its first layers, and then one of another kind, if it has two.
            other = next((each for each in value if each != value[0]), value[0])
            changes[key] = [*value[: LAYERS - 1], other]
    return kind(**changes, architectures=[architecture])


def write_checkpoint(architecture, folder):
    """Gives its tensors, under the names that its published checkpoints have."""
    config = small_config(architecture)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if outline.num_parameters() > MOST_ELEMENTS:
        raise ValueError("its sizes have names that this does not know")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    # Norms and biases start as ones and zeros, which a stale weight might be as well.
    tensors = {
        name: torch.rand(each.shape, generator=generator) if each.is_floating_point() else each
        for name, each in tensors.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def quantising_nothing(tensors):
    """A configuration for FP8 that a CPU can load. It still gives the attention its scales."""
    modules = [name.removesuffix(".weight") for name in tensors]
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": modules}
    return {"quantization_config": method}


def tensors_of(model):
    """Its parameters and buffers, and what its modules have derived and keep beside them."""
    return {
        f"{prefix}.{key}": value.detach().clone()
        for prefix, module in model.named_modules()
        for key, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor) and not value.is_meta
    }


def differences(first, second):
    def is_same(a, b):
        flat = [each.flatten().contiguous().view(torch.uint8) for each in (a, b)]
        return a.shape == b.shape and torch.equal(*flat)

    shared = first.keys() & second.keys()
    return sorted(
        first.keys() ^ second.keys() | {n for n in shared if not is_same(first[n], second[n])}
    )


def _assert_head_is_held_or_refused(model, sync, tensors):
    try:
        sync(tensors | {"lm_head.weight": torch.ones(300, 128)})
        outcome = "held" if model.lm_head.weight[:300].eq(1).all() else "passed over"
    except weightsync.MismatchError as error:
        outcome = "refused" if "lm_head.weight" in str(error) else str(error)
    assert outcome in ("held", "refused")


def assert_follows_checkpoint(model, sync, tensors, expected, seed):
    """It must refuse a gap by name, never pass over a head, and end as `expected`.

    This says what went through its loader.
    """
    before, left_out = tensors_of(model), random.Random(seed).choice(sorted(tensors))
    with pytest.raises(weightsync.MismatchError) as refusal:
        sync({name: each for name, each in tensors.items() if name != left_out})
    assert left_out in str(refusal.value)
    assert differences(tensors_of(model), before) == []

    if "lm_head.weight" not in tensors:
        _assert_head_is_held_or_refused(model, sync, tensors)

    sync({name: each.flip(-1) for name, each in tensors.items()}, 1)
    report = sync(tensors, 2)
    assert differences(tensors_of(model), expected) == []
    return f"{report.loader_tensors} of {len(tensors)}: {report.why_loader}"
