"""A model is refused if it computes otherwise than its config says, and only then."""

import copy

import pytest
import torch
from checkpoints import logits_of_transformers, random_checkpoint, served_config, small_config
from loading import load
from megatron_models import build, logits_of_megatron
from ranks import on_ranks
from torch.nn import functional

from weightsync import MismatchError, UnsupportedError, sources

TOKENS = list(range(3, 40))


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4} | parameters}


def positions(**arguments):
    return {"positions": arguments}


LINEAR = rope("linear", factor=4.0)
LLAMA3 = {"max_position_embeddings": 131072} | rope(
    "llama3",
    factor=32.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=8192)
YARN_OPTIONS = positions(position_embedding_type="yarn") | {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 8192,
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1,
    "yarn_mscale": None,
    "yarn_mscale_all_dim": None,
    "yarn_correction_range_round_to_int": True,
}
LATENT_YARN = {"max_position_embeddings": 163840} | rope(
    "yarn", factor=40.0, original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=1.0
)
LATENT_OPTIONS = {"rope_type": "yarn", "rotary_scaling_factor": 40, "mscale_all_dim": 1.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}

# The family, changes to its config, and changes to Megatron's model.
AGREEING = [
    ("llama", {"hidden_act": "gelu"}, {"activation_func": functional.gelu}),
    ("llama", {}, {"activation_func": lambda x: x * x.sigmoid(), "softmax_scale": 32**-0.5}),
    ("llama", rope("default", rope_theta=1e7) | {"head_dim": 256}, {}),
    ("llama", LINEAR, positions(seq_len_interpolation_factor=4)),
    ("llama", LLAMA3, positions(rope_scaling=True, rope_scaling_factor=32)),
    ("qwen3", YARN, YARN_OPTIONS),
    ("qwen2", WINDOW, {"window_size": (7, 0), "window_attn_skip_freq": [0, 1]}),
    ("qwen2", WINDOW | {"max_window_layers": 2}, {}),
    ("qwen3_moe", {}, {"ffn_hidden_size": 8, "moe_router_topk_scaling_factor": 1.0}),
    ("deepseek_v3", LATENT_YARN, LATENT_OPTIONS),
    # As mbridge builds a model with one group of experts and no rotary scaling.
    (
        "deepseek_v3",
        {"n_group": 1},
        {"moe_router_num_groups": None, "moe_router_group_topk": None}
        | {"moe_router_pre_softmax": True, "mscale_all_dim": 1.0},
    ),
]
# The last is what the error must say.
DIFFERING = [
    ("llama", {}, {"activation_func": functional.gelu}, "hidden_act is silu.*func is gelu"),
    ("llama", {}, {"normalization": "LayerNorm"}, "RMSNorm.*normalization is LayerNorm"),
    ("llama", {}, {"layernorm_epsilon": 1e-5}, "rms_norm_eps is 1e-06.*layernorm_epsilon=1e-06"),
    ("llama", {}, {"ffn_hidden_size": 8}, "intermediate_size is 96.*ffn_hidden_size is 8"),
    ("llama", {}, positions(rotary_base=1e6), "rope_theta is 10000.*rotary_base is 1000000"),
    ("llama", {}, positions(rotary_percent=0.5), "partial_rotary_factor.*rotary_percent is 0.5"),
    ("llama", {}, positions(position_embedding_type="none"), "position_embedding_type='rope'"),
    ("llama", {}, positions(rope_scaling=True), "rope_type default.*no rope_scaling"),
    ("llama", {}, {"no_rope_freq": 2}, r"no_rope_freq is \[1\]"),
    ("llama", {}, {"softmax_scale": 1.0}, "head_dim.*softmax_scale is 1.0"),
    ("llama", {}, {"window_size": (7, 0)}, "sliding_window is None.*window_size=None"),
    ("llama", {}, {"glu_linear_offset": 1.0}, "glu_linear_offset=0.0"),
    ("llama", LINEAR, {}, "seq_len_interpolation_factor=4"),
    ("llama", LLAMA3, positions(rope_scaling=True), "rope_scaling_factor=32"),
    ("llama", LLAMA3, positions(seq_len_interpolation_factor=32), "rope_scaling=True"),
    ("llama", rope("dynamic", factor=2.0), {}, "no dynamic scaling"),
    ("qwen3", YARN, {}, "rope_type is yarn.*position_embedding_type='yarn'"),
    ("qwen3", YARN, YARN_OPTIONS | {"yarn_beta_fast": 16}, "yarn_beta_fast=32"),
    ("qwen2", WINDOW, {}, r"sliding_window is 8.*window_size=\(7, 0\)"),
    ("qwen2", WINDOW, {"window_size": (7, 0)}, r"window_attn_skip_freq=\[0, 1\]"),
    ("qwen3_moe", {}, {"moe_router_topk": 3}, "num_experts_per_tok is 2.*moe_router_topk is 3"),
    ("qwen3_moe", {}, {"moe_router_pre_softmax": True}, "norm_topk_prob.*pre_softmax=False"),
    ("qwen3_moe", {}, {"moe_router_score_function": "sigmoid"}, "scoring_func is softmax"),
    ("deepseek_v3", {}, {"moe_router_topk_scaling_factor": None}, "routed_scaling_factor is 2.5"),
    ("deepseek_v3", {}, {"moe_router_group_topk": None}, "1 of 2.*moe_router_group_topk=1"),
    ("deepseek_v3", {"norm_topk_prob": False}, {}, "norm_topk_prob is False"),
    ("deepseek_v3", {}, {"rotary_base": 50000}, "rotary_base is 50000"),
    ("deepseek_v3", {}, LATENT_OPTIONS, "rope_type is default.*rope_type='rope'"),
    ("deepseek_v3", LATENT_YARN, LATENT_OPTIONS | {"mscale_all_dim": 0}, "mscale_all_dim=1.0"),
]


def config_of(family, changes):
    return small_config(family, num_hidden_layers=2, **copy.deepcopy(changes))


def forms(config):
    """The object, its dict, and the dict that transformers 4 wrote."""
    old = config.to_dict()
    scaling = dict(old.pop("rope_parameters"))
    old["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    old["rope_scaling"] = None if scaling["type"] == "default" else scaling
    old.pop("layer_types", None)
    return config, config.to_dict(), old


def test_a_model_with_the_logits_of_its_config_is_accepted():
    cases = []
    for family, changes, options in AGREEING:
        config = config_of(family, changes)
        weights = random_checkpoint(config, 1)
        cases.append((config, options, weights, logits_of_transformers(config, weights, TOKENS)))

    def job():
        for config, options, weights, expected in cases:
            chunks = load(build(config, **options), weights)
            logits = logits_of_megatron(chunks, config, TOKENS)
            assert torch.allclose(logits, expected, atol=1e-3, rtol=0), options
            for form in forms(config):
                assert set(sources.megatron(chunks, form)) == set(weights)
        assert len(sources.megatron(build(served_config()), served_config()))

    on_ranks(1, job)


def test_a_setting_that_differs_is_refused_by_name():
    def job():
        for family, changes, options, message in DIFFERING:
            config = config_of(family, changes)
            chunks = build(config, **options)
            for form in forms(config):
                with pytest.raises(MismatchError, match=message):
                    sources.megatron(chunks, form)

    on_ranks(1, job)


def test_other_families_are_compared_too():
    llama = config_of("llama", {})

    def source(chunks, family, **changes):
        config = llama.to_dict() | {"model_type": family} | changes
        return sources.megatron(chunks, config, rules={})

    def job():
        plain, interleaved = build(llama), build(llama, rotary_interleaved=True)
        assert len(source(plain, "mistral", sliding_window=llama.max_position_embeddings))
        assert len(source(interleaved, "glm4"))
        assert len(source(interleaved, "unheard_of", rotary_interleaved=True))
        with pytest.raises(UnsupportedError, match=r"with rotary_interleaved.*of mistral"):
            source(interleaved, "mistral")
        with pytest.raises(MismatchError, match="rotary_interleaved=True"):
            source(plain, "glm4")
        with pytest.raises(MismatchError, match=r"rms_norm_eps.*sliding_window.*hidden_act"):
            source(plain, "mistral", rms_norm_eps=0.1, sliding_window=8, hidden_act="relu")

    on_ranks(1, job)
