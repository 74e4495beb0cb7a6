"""A trainer's mistakes, which every real engine must meet in the same way.

An engine's test module imports these tests, and has a `server` fixture that starts with dummy
weights for `mixture`'s configuration. The server has `drive(**options)`, which opens a driver,
`generate()`, which gives the greedy tokens, `version()`, `resume()`, and `probe(path)` for its
`readiness` route and /health.
"""

import multiprocessing
import os
import re
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, Glm4MoeConfig

import weightsync
from small_llama import greedy
from weightsync.integrations import Deadlines, EngineError

LAYER = "model.layers.1"


def mixture(seed):
    """It has fused matrices, experts, and a buffer that matters."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = Glm4MoeConfig(vocab_size=500, initializer_range=0.2, **sizes, **heads, **experts)
    config.architectures = ["Glm4MoeForCausalLM"]
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if "norm" in name or "e_score" in name:
            tensor.uniform_(-1.5, 1.5)
    return model


def checkpoint_of(model):
    """With three matrices for each expert."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        prefix, _, kind = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(kind)
        if parts is None:
            tensors[name] = tensor
            continue
        for number, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{number}.{part}.weight"] = matrix
    return tensors


def without(tensors, part):
    return {name: each for name, each in tensors.items() if part not in name}


def renamed(tensors, old, new):
    return {name.replace(old, new): each for name, each in tensors.items()}


def assert_serves(server, model, version):
    assert (server.generate(), server.version()) == (greedy(model), str(version))


def assert_refuses_requests(server):
    with pytest.raises(EngineError, match="does not have the trainer's weights") as refusal:
        server.generate()
    assert refusal.value.status == 503
    server.probe("/health")
    with pytest.raises(EngineError, match="gave 503"):
        server.probe(server.readiness)


def test_a_missing_matrix_is_refused_after_a_dummy_start(server):
    before = server.version()
    missing = f"{LAYER}.self_attn.o_proj.weight"
    with server.drive() as driver, pytest.raises(EngineError, match=f"lacks {missing}"):
        driver.update(without(checkpoint_of(mixture(1)), missing), version=1)
    assert server.version() == before
    assert_refuses_requests(server)


MISTAKES = {
    "a part of qkv": (
        lambda tensors: without(tensors, f"{LAYER}.self_attn.k_proj"),
        f"lacks {LAYER}.self_attn.k_proj.weight",
    ),
    "a part of a dense layer": (
        lambda tensors: without(tensors, "layers.0.mlp.up_proj"),
        "lacks model.layers.0.mlp.up_proj.weight",
    ),
    "a part of an expert": (
        lambda tensors: without(tensors, "experts.2.up_proj"),
        f"lacks {LAYER}.mlp.experts.2.up_proj.weight",
    ),
    "a whole expert": (
        lambda tensors: without(tensors, "experts.3."),
        f"lacks {LAYER}.mlp.experts.3.",
    ),
    "the buffers": (
        lambda tensors: without(tensors, "e_score"),
        f"lacks {LAYER}.mlp.gate.e_score_correction_bias",
    ),
    "all but a norm": (
        lambda tensors: {"model.norm.weight": tensors["model.norm.weight"]},
        "lacks model.",
    ),
    "a compiled layer": (
        lambda tensors: renamed(tensors, f"{LAYER}.", f"{LAYER}._orig_mod."),
        '"_orig_mod" comes from a wrapper',
    ),
    "a checkpointed layer": (
        lambda tensors: renamed(tensors, f"{LAYER}.", f"{LAYER}._checkpoint_wrapped_module."),
        '"_checkpoint_wrapped_module" comes from a wrapper',
    ),
    "an unmerged adapter": (
        lambda tensors: (
            renamed(tensors, "o_proj.", "o_proj.base_layer.")
            | {f"{LAYER}.self_attn.o_proj.lora_A.default.weight": torch.ones(4, 128)}
        ),
        "merge the LoRA adapter",
    ),
    "an unknown name": (
        lambda tensors: tensors | {"v_head.weight": torch.ones(1, 128)},
        "v_head.weight",
    ),
    "a wrong shape": (
        lambda tensors: tensors | {f"{LAYER}.self_attn.k_proj.weight": torch.ones(64, 3)},
        f"{LAYER}.self_attn.k_proj.weight [64, 3]",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused_by_name_and_the_engine_is_never_paused(server, mistake):
    spoil, message = MISTAKES[mistake]
    model = mixture(2)
    with server.drive() as driver:
        driver.update(checkpoint_of(model), version=1)
        with pytest.raises(EngineError, match=re.escape(message)) as refusal:
            driver.update(spoil(checkpoint_of(mixture(3))), version=2)
    (engine,) = refusal.value.engines.failed
    assert (engine.step, engine.pause_seconds) == ("check", 0)
    assert_serves(server, model, 1)


def test_a_refusal_after_the_pause_leaves_the_old_version_served(server):
    model = mixture(4)
    with server.drive(deadlines=Deadlines(check=None)) as driver:
        driver.update(checkpoint_of(model), version=1)
        with pytest.raises(EngineError, match="k_proj") as refusal:
            driver.update(without(checkpoint_of(mixture(5)), "k_proj"), version=2)
    assert refusal.value.engines.failed[0].pause_seconds > 0
    assert_serves(server, model, 1)


def test_an_iterator_with_a_gap_never_becomes_a_version(server):
    model = mixture(7)
    with server.drive() as driver:
        with pytest.raises(EngineError, match=r"lacks model\.layers\.0\.self_attn\.v_proj"):
            driver.update(iter(without(checkpoint_of(model), "v_proj").items()), version=1)
        assert server.version() == "none"
        driver.update(iter(checkpoint_of(mixture(8)).items()), version=2)
        report = driver.update(iter(checkpoint_of(model).items()), version=3)
    assert_serves(server, model, 3)
    assert report.updated[0].loader_tensors < len(checkpoint_of(model))


def die_half_way(server):
    def tensors():
        for name, tensor in checkpoint_of(mixture(9)).items():
            if "experts.3" in name:
                os.kill(os.getpid(), signal.SIGKILL)
            yield name, tensor

    server.drive(chunk_size="4KiB").update(tensors(), version=2)


def test_an_engine_whose_trainer_died_names_no_version_and_cannot_be_resumed(server):
    model = mixture(10)
    with server.drive() as driver:
        driver.update(checkpoint_of(model), version=1)
    trainer = multiprocessing.get_context("spawn").Process(target=die_half_way, args=[server])
    trainer.start()
    trainer.join()
    assert trainer.exitcode == -signal.SIGKILL
    with pytest.raises(EngineError, match="failed part-way"):
        server.resume()
    assert server.version() == "none"
    with server.drive() as driver:
        driver.update(checkpoint_of(model), version=3)
    assert_serves(server, model, 3)


def test_a_retry_after_the_trainers_own_failure_does_not_wait_for_the_last_attempt(server):
    first, second = mixture(11), mixture(12)
    # Workers that still waited for the first offer would miss the deadline.
    with server.drive(accept_timeout="1h", deadlines=Deadlines(transfer=120)) as driver:
        driver.update(checkpoint_of(first), version=1)
        driver.pause()
        with pytest.raises(weightsync.InvalidError):
            driver.transfer(checkpoint_of(second) | {"step": "seven"}, version=2)
        assert_serves(server, first, 1)
        driver.update(checkpoint_of(second), version=2)
    assert_serves(server, second, 2)


def test_each_of_two_workers_receives_about_half_and_a_small_change_is_a_delta(server):
    model = mixture(13)
    tensors = checkpoint_of(model)
    settings = {"transport": "tcp", "security": "none", "delta": True}
    with server.drive("tcp://127.0.0.1:0", **settings) as driver:
        full = driver.update(tensors, version=1).transfer
        before = greedy(model)
        tensors["model.norm.weight"].neg_()
        delta = driver.update(tensors, version=2).transfer
    assert greedy(model) != before
    assert_serves(server, model, 2)
    whole = sum(each.nbytes for each in tensors.values())
    assert [each.bytes for each in full.committed] == pytest.approx([whole / 2] * 2, rel=0.15)
    assert [each.why_full for each in delta.committed] == ["", ""]
    assert 0 < delta.wire_bytes < full.wire_bytes / 20
