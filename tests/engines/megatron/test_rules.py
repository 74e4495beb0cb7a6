"""Users' own rules, and all that is refused."""

import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from checkpoints import random_checkpoint, small_config
from loading import load
from megatron.core.distributed import TorchFullyShardedDataParallel
from megatron_models import BFLOAT16, build, wrap
from ranks import linked, on_ranks

from weightsync import Error, InvalidError, MismatchError, UnsupportedError, sources
from weightsync._tensors.weights import WeightsReader
from weightsync.sources._megatron import is_megatron

CONFIG = small_config("qwen3_moe", num_hidden_layers=2)
WEIGHTS = random_checkpoint(CONFIG, 1)


def alone(job):
    on_ranks(1, lambda: job(*build(CONFIG)))


def test_rules_give_another_familys_names():
    config = CONFIG.to_dict() | {"model_type": "mixtral"}
    key, name = "decoder.layers.*.mlp.", "model.layers.*.block_sparse_moe."
    expert_key, expert = f"{key}experts.experts.*.", f"{name}experts.*."
    rules = {
        f"{key}router.weight": f"{name}gate.weight",
        f"{expert_key}linear_fc1.weight": [f"{expert}w1.weight", f"{expert}w3.weight"],
        f"{expert_key}linear_fc2.weight": f"{expert}w2.weight",
        "*_layernorm.weight": None,
    }
    renamed = WEIGHTS
    changes = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for old, new in changes.items():
        renamed = {name.replace(old, new): each for name, each in renamed.items()}
    left_out = ("q_norm.weight", "k_norm.weight", "model.norm.weight")
    expected = {name: each for name, each in renamed.items() if not name.endswith(left_out)}

    def job():
        chunks = load(build(CONFIG, tp=2, ep=2), WEIGHTS)
        with pytest.raises(UnsupportedError, match="'mixtral', only for deepseek_v3, llama"):
            sources.megatron(chunks, config)
        with linked() as link:
            link.assert_sends(sources.megatron(chunks, config, rules=rules), expected)

    on_ranks(4, job)


def test_a_key_that_one_stage_has_no_rule_for_fails_every_rank_by_name():
    def job():
        (model,) = load(build(CONFIG, pp=2), WEIGHTS)
        if dist.get_rank() == 1:
            model.value_head = torch.nn.Linear(64, 1)
            model.temperature = torch.nn.Parameter(torch.tensor(0.5))
        with linked() as link:
            with pytest.raises(Error, match=r"no rule for .*'value_head\.weight'.*rules="):
                link.producer.publish(sources.megatron(model, CONFIG), version=0)
            rules = {"value_head.*": None, "temperature": "model.temperature"}
            expected = WEIGHTS | {"model.temperature": torch.tensor(0.5)}
            link.assert_sends(sources.megatron(model, CONFIG, rules=rules), expected)

    on_ranks(2, job)


@pytest.mark.parametrize(
    ("rules", "kind", "message"),
    [
        (["output_layer.weight"], InvalidError, "must be a mapping"),
        ({3: "name"}, InvalidError, "pattern must be a str"),
        ({"output_layer.weight": []}, InvalidError, "a list of names or None"),
        ({"decoder.layers.*.mlp.router.weight": "gate"}, InvalidError, r"needs one \*"),
        ({"output_layer.weight": "model.norm.weight"}, InvalidError, "give both"),
        ({"decoder.final_layernorm.weight": list("abc")}, MismatchError, "3 equal blocks"),
    ],
)
def test_a_bad_rule_is_refused(rules, kind, message):
    def job(model):
        with pytest.raises(kind, match=message):
            len(sources.megatron(model, CONFIG, rules=rules))

    alone(job)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_key_value_heads": 2}, "num_key_value_heads is 2, but the model's num_query_groups"),
        ({"num_attention_heads": 16, "head_dim": 16}, "num_attention_heads is 16"),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 3"),
        ({"vocab_size": 300}, "has 256 rows, but the config's vocab_size is 300"),
        ({"tie_word_embeddings": True}, "a head of its own"),
    ],
)
def test_another_models_config_is_refused(changes, message):
    def job(model):
        with pytest.raises(MismatchError, match=message):
            len(sources.megatron(model, CONFIG.to_dict() | changes))

    alone(job)


def test_a_rule_is_refused_if_no_rank_can_have_a_key_for_it():
    last_expert = {"decoder.layers.*.mlp.experts.experts.3.linear_fc2.weight": None}

    def with_experts_apart():
        chunks = build(CONFIG, ep=2)
        assert len(sources.megatron(chunks, CONFIG, rules=last_expert))
        with linked() as link:
            for pattern in ("nothing.*", "*.experts.experts.4.*", "*.local_experts.*"):
                source = sources.megatron(chunks, CONFIG, rules={pattern: None})
                with pytest.raises(Error, match=re.escape(f"matches '{pattern}' in rules=")):
                    link.producer.publish(source, version=0)

    def with_stages():
        chunks = build(CONFIG, pp=2)
        assert len(sources.megatron(chunks, CONFIG, rules={"decoder.layers.1.mlp.*": None}))
        source = sources.megatron(chunks, CONFIG, rules={"decoder.layers.1.mpl.*": None})
        with linked() as link, pytest.raises(Error, match="no key of the model matches"):
            link.producer.publish(source, version=0)

    on_ranks(2, with_experts_apart)
    on_ranks(2, with_stages)


def test_options_that_change_what_a_weight_means_are_refused():
    def job(model):
        # Most need Transformer Engine, so they are set once the model is built.
        for option in [
            *("rotary_interleaved", "layernorm_zero_centered_gamma", "attention_output_gate"),
            *("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
            "use_grouped_gemm_for_dense_mlp",
        ]:
            setattr(model.config, option, 32)
            with pytest.raises(UnsupportedError, match=f"with {option}, Megatron stores"):
                sources.megatron(model, CONFIG)
            setattr(model.config, option, None)
        with pytest.raises(UnsupportedError, match=r"no rule for .*experts\.0\.linear_fc1\.weight"):
            len(sources.megatron(build(CONFIG, gated_linear_unit=False), CONFIG))
        deepseek = small_config("deepseek_v3", rope_interleave=False)
        with pytest.raises(MismatchError, match="rope_interleave"):
            sources.megatron(build(deepseek), deepseek)

    alone(job)


def test_what_is_not_a_view_of_plain_parameters_is_refused():
    class Quantised(torch.nn.Parameter):
        pass

    def job(model):
        source, experts = sources.megatron(model, CONFIG), model.decoder.layers[0].mlp.experts
        # Megatron's MLP describes only its children.
        experts.local_experts[0].scale = torch.nn.Parameter(torch.ones(3))
        with pytest.raises(MismatchError, match=r"local_experts\.0\.scale', which its sharded"):
            len(source)
        assert len(sources.megatron(model, CONFIG, rules={"*.scale": None})) == len(WEIGHTS)
        del experts.local_experts[0].scale

        def copy(module, state, prefix, _):
            state[f"{prefix}weight"] = state[f"{prefix}weight"].clone()

        hook = model.decoder.final_layernorm.register_state_dict_post_hook(copy)
        with pytest.raises(UnsupportedError, match=r"a copy for 'decoder\.final_layernorm"):
            len(source)
        hook.remove()
        assert len(source) == len(WEIGHTS)

        model.output_layer.weight = Quantised(model.output_layer.weight)
        with pytest.raises(UnsupportedError, match=r"'output_layer\.weight' is a Quantised"):
            len(source)

    alone(job)


def test_bad_arguments_are_refused():
    def job(model):
        with pytest.raises(InvalidError, match=r"model of Megatron Core.*not a Linear"):
            sources.megatron(torch.nn.Linear(2, 2), CONFIG)
        for config in (model.config, "Qwen/Qwen3-8B", None):
            with pytest.raises(InvalidError, match="the checkpoint's config"):
                sources.megatron(model, config)
        with pytest.raises(InvalidError, match="cannot be written"):
            WeightsReader(writable=True).read(sources.megatron(model, CONFIG))
        # Its constructor needs a GPU.
        sharded = TorchFullyShardedDataParallel.__new__(TorchFullyShardedDataParallel)
        torch.nn.Module.__init__(sharded)
        sharded.module = model
        with pytest.raises(UnsupportedError, match="inside a TorchFullyShardedDataParallel"):
            sources.megatron(sharded, CONFIG)

    alone(job)


def test_megatrons_models_are_recognised_in_any_wrapper():
    def job():
        (model,) = build(CONFIG, **BFLOAT16)
        other = torch.nn.Linear(2, 2)
        assert all(map(is_megatron, [model, [model, model], wrap(model), (wrap(model),)]))
        assert not any(map(is_megatron, [other, [], [model, other], {}, None, [("a", model)]]))

    on_ranks(1, job)


def test_neither_megatron_nor_torch_is_imported():
    script = (
        "import sys; from weightsync.sources._megatron import is_megatron; "
        "assert not is_megatron([{}]) and not {'torch', 'megatron'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
