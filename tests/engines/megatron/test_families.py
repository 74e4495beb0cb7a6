"""A checkpoint that is loaded into Megatron must come out of the source bit for bit."""

from importlib.metadata import version

import pytest
import torch
from checkpoints import logits_of_transformers, random_checkpoint, small_config
from loading import load
from megatron_models import build, logits_of_megatron
from ranks import linked, on_ranks

from weightsync import sources

TOKENS = [3, 250, 17, 99, 0, 128, 64, 201, 5, 77, 190, 33]

# The family, changes to its config, the number of ranks, and how Megatron uses them.
CASES = {
    "llama alone": ("llama", {}, 1, {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}, 2, {"tp": 2}),
    "more ranks than KV heads": ("llama", {"num_key_value_heads": 2}, 4, {"tp": 4}),
    "a rank with only padding": ("llama", {}, 2, {"tp": 2, "padding": 512}),
    "tied on one stage": ("qwen2", {"tie_word_embeddings": True}, 2, {"tp": 2}),
    "tied over two stages": ("qwen3", {"tie_word_embeddings": True}, 4, {"tp": 2, "pp": 2}),
    "virtual stages and copies": ("qwen3", {}, 4, {"pp": 2, "vpp": 2}),
    "uneven stages": ("qwen2", {}, 2, {"pp": 2, "num_layers_in_first_pipeline_stage": 1}),
    "shared expert with a gate": ("qwen2_moe", {}, 2, {"tp": 2}),
    "whole experts": ("qwen3_moe", {}, 4, {"tp": 2, "pp": 2, "vpp": 2, "ep": 2, "etp": 1}),
    "experts cut in two": ("qwen3_moe", {"mlp_only_layers": [2]}, 4, {"tp": 2, "ep": 2}),
    "experts cut where attention is not": ("qwen3_moe", {}, 4, {"etp": 2}),
    "deepseek": ("deepseek_v3", {}, 4, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}),
    "deepseek with plain queries": ("deepseek_v3", {"q_lora_rank": None}, 2, {"ep": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_that_computes_as_the_checkpoint_does_publishes_that_checkpoint(case):
    family, changes, size, parallelism = CASES[case]
    if "q_lora_rank" in changes and not version("megatron-core").startswith("0.16"):
        pytest.skip("this Megatron builds such a model only with Transformer Engine")
    config = small_config(family, **changes)
    first, second = random_checkpoint(config, 1), random_checkpoint(config, 2)
    expected = logits_of_transformers(config, first, TOKENS)

    def job():
        chunks = load(build(config, **parallelism), first)
        with linked() as link:
            source = sources.megatron(chunks, config)
            link.assert_sends(source, first)
            logits = logits_of_megatron(chunks, config, TOKENS)
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
            link.producer.register(source)
            load(chunks, second)
            link.assert_sends(None, second)

    on_ranks(size, job)


# These stand in for Transformer Engine's specs: its keys are its modules' names, unchanged.
KEY_MAPS = {
    "qwen3_moe": {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"},
    "deepseek_v3": {
        "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
        "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    },
    "llama": {},
}


@pytest.mark.parametrize("family", KEY_MAPS)
def test_norms_are_found_whether_or_not_they_are_fused_into_a_matrix(family):
    config = small_config(family)
    weights = random_checkpoint(config, 1)

    def job():
        (model,) = load(build(config, key_map=KEY_MAPS[family]), weights)
        keys = " ".join(each.key for each in model.sharded_state_dict().values())
        assert all(key in keys for key in [*KEY_MAPS[family].values(), "pre_mlp_layernorm."])
        with linked() as link:
            link.assert_sends(sources.megatron(model, config.to_dict()), weights)

    on_ranks(1, job)


def test_deepseeks_layer_for_a_further_token_comes_after_the_others():
    config = small_config("deepseek_v3")
    weights = random_checkpoint(small_config("deepseek_v3", num_hidden_layers=5), 1)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights[f"model.layers.4.{name}.weight"] = torch.rand(64)
    weights["model.layers.4.eh_proj.weight"] = torch.rand(64, 128)

    def job():
        chunks = load(build(config, tp=2, pp=2, mtp_num_layers=1), weights)
        with linked() as link:
            link.assert_sends(sources.megatron(chunks, config), weights)

    on_ranks(4, job)


def test_a_tied_model_fills_the_head_of_a_checkpoint_that_has_one():
    tied = small_config("qwen3", tie_word_embeddings=True)
    weights = random_checkpoint(tied, 1)

    def job():
        source = sources.megatron(load(build(tied, pp=2), weights), small_config("qwen3"))
        head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
        with linked() as link:
            link.assert_sends(source, weights | head)
        assert link.report.bytes == sum(each.nbytes for each in weights.values())

    on_ranks(2, job)
