"""Layouts and recipes, against slices and a forward pass that share no code with them."""

import json

import numpy as np
import pytest
import torch

import tensor_parallel
import weightsync
from formula import quantized
from sharding import (
    EXPERTS,
    SIZES,
    assert_same_by_name,
    attempt,
    bytes_received,
    bytes_wanted,
    model_of,
    poisoned,
    row_shards,
    sync,
)
from support import assert_same
from weightsync import layouts
from weightsync.layouts import Layout, fuse, source, stack

TOKENS = torch.tensor([3, 149, 47, 48, 96, 0, 145])
DENSE = SIZES | {"model_type": "llama"}
SPARSE = SIZES | EXPERTS | {"model_type": "qwen3_moe"}


def engines_of(config, size, **options):
    """Each rank's tensors, and the targets over them."""
    by_rank = [layouts.from_config(config, rank, size, **options) for rank in range(size)]
    engines = [poisoned(layout.allocate(torch.float32)) for layout in by_rank]
    return engines, [layout.bind(own) for layout, own in zip(by_rank, engines, strict=True)]


def check_sync(endpoint, model, state, size, **options):
    engines, targets = engines_of(model.config, size, **options)
    report = sync(endpoint, [row_shards(state, rank, 3) for rank in range(3)], targets)
    for rank, engine in enumerate(engines):
        experts = (rank, size) if options.get("expert_parallel") else None
        assert_same_by_name(engine, tensor_parallel.cut(state, model.config, rank, size, experts))
    assert bytes_received(report) == list(map(bytes_wanted, targets))
    return engines


def check_logits(engines, model):
    computed = tensor_parallel.logits(engines, model.config, TOKENS)
    torch.testing.assert_close(computed, model(TOKENS[None]).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("qwen2", True), ("qwen3", False)])
def test_a_dense_models_ranks_compute_its_logits(endpoint, family, tied, size):
    """With 4 ranks the 2 KV heads are replicated. 150 tokens are padded to 192."""
    model = model_of(family, tie_word_embeddings=tied)
    check_logits(check_sync(endpoint, model, model.state_dict(), size), model)


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["sliced", "whole"])
@pytest.mark.parametrize("form", ["packed", "separate"])
def test_a_mixture_of_experts_ranks_compute_its_logits(endpoint, form, expert_parallel):
    model = model_of("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], norm_topk_prob=True)
    state = model.state_dict()
    if form == "separate":
        state = tensor_parallel.separate_experts(state)
    elif "model.layers.0.mlp.experts.down_proj" not in state:
        pytest.skip("this release of transformers does not pack experts")
    options = {"trainer_experts": form, "expert_parallel": expert_parallel}
    check_logits(check_sync(endpoint, model, state, 4, **options), model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "vocab_size": 10}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2}),
    ],
)
def test_biases_shared_experts_and_ranks_of_padding_alone_are_filled(endpoint, family, options):
    model = model_of(family, **options)
    state = tensor_parallel.separate_experts(model.state_dict())
    check_sync(endpoint, model, state, 4, trainer_experts="separate")


def test_experts_may_be_spread_over_other_ranks_than_attention(endpoint):
    model = model_of("qwen3_moe")
    state = tensor_parallel.separate_experts(model.state_dict())
    options = {"trainer_experts": "separate", "expert_parallel": (3, 4)}
    layout = layouts.from_config(model.config, 1, 2, **options)
    engine = poisoned(layout.allocate(torch.float32))
    sync(endpoint, [state], [layout.bind(engine)])
    assert_same_by_name(engine, tensor_parallel.cut(state, model.config, 1, 2, (3, 4)))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"])
def test_a_config_file_gives_the_same_layout_as_its_object(family):
    config = model_of(family).config
    saved = json.loads(config.to_json_string())
    from_object, from_file = (
        layouts.from_config(given, 1, 2, trainer_experts="packed") for given in (config, saved)
    )
    assert from_file == from_object


@pytest.mark.parametrize("head", ["absent", "shared", "copied"])
def test_an_engine_may_hold_a_tied_head_in_any_way(endpoint, head):
    model = model_of("qwen3", tie_word_embeddings=True)
    layout = layouts.from_config(model.config, 1, 2)
    engine = layout.allocate(torch.float32)
    embedding = engine.pop("lm_head.weight")
    if head != "absent":
        engine["lm_head.weight"] = embedding[:] if head == "shared" else embedding.clone()
    targets = layout.bind(poisoned(engine))

    sync(endpoint, [model], [targets])
    expected = tensor_parallel.cut(model.state_dict(), model.config, 1, 2)
    assert_same(engine, {name: expected[name] for name in engine})
    assert len(targets["model.embed_tokens.weight"]) == (2 if head == "copied" else 1)


@pytest.mark.parametrize("misspelt", ["experts.0.up_proj", "experts.3.up_proj"])
def test_a_misspelt_name_is_an_error_whichever_rank_it_belongs_to(endpoint, misspelt):
    model = model_of("qwen3_moe")
    state = tensor_parallel.separate_experts(model.state_dict())
    name = f"model.layers.1.mlp.{misspelt}.weight"
    state[name.replace("up_proj", "up_prog")] = state.pop(name)
    options = {"trainer_experts": "separate", "expert_parallel": True}
    _, targets = engines_of(model.config, 2, **options)

    _, (error,) = attempt(endpoint, [state], targets[:1])
    assert isinstance(error, weightsync.MismatchError)
    assert "up_prog" in str(error)


@pytest.mark.parametrize("kind", [torch.from_numpy, np.asarray], ids=["torch", "numpy"])
def test_parts_compose_as_the_array_operations_do(link, kind):
    held = {name: np.random.default_rng(ord(name)).random((6, 8)) for name in "abc"}
    a, b, c = (source(name, (6, 8)) for name in held)
    layout = Layout(
        {
            "wide": fuse([a.split(1, 1, 2), b.narrow(-1, 1, 3)], dim=1).pad(0, 4).narrow(1, 2, 4),
            "deep": stack([stack([c, b]), stack([a, a])]).split(1, 1, 2).narrow(2, 4, 1),
        }
    )
    engine = {name: np.full(shape[::-1], np.nan).T for name, shape in layout.shapes.items()}
    link.apply(held, layout.bind({name: kind(array) for name, array in engine.items()}))

    a, b, c = held.values()
    wide = np.pad(np.concatenate([a[:, 4:], b[:, 1:4]], 1), ((0, 2), (0, 0)))[:, 2:6]
    np.testing.assert_array_equal(engine["wide"], wide)
    np.testing.assert_array_equal(engine["deep"], np.array([[c, b], [a, a]])[:, 1:, 4:5])


def test_a_fused_trainer_can_publish_through_a_layout(endpoint):
    model = model_of("llama", num_key_value_heads=1)
    state = model.state_dict()
    held = [
        layouts.from_config(model.config, rank, 2).bind(
            tensor_parallel.cut(state, model.config, rank, 2)
        )
        for rank in range(2)
    ]
    plain = model_of("llama", seed=1, num_key_value_heads=1)
    sync(endpoint, held, [plain])
    assert_same(plain.state_dict(), state)


def test_targets_follow_a_replaced_parameter_and_zero_the_padding_again(link):
    engine = torch.nn.Linear(2, 4, bias=False)
    targets = Layout({"weight": source("w", (3, 2)).pad(0, 4)}).bind(engine)
    changes = [
        lambda: None,
        lambda: engine.weight.data.fill_(9),
        lambda: setattr(engine.weight, "data", torch.ones(4, 2)),
        lambda: setattr(engine, "weight", torch.nn.Parameter(torch.ones(4, 2))),
    ]
    for change in changes:
        change()
        held = torch.rand(3, 2)
        link.apply({"w": held}, targets)
        assert torch.equal(engine.weight, torch.cat([held, torch.zeros(1, 2)]))
    link.consumer.verify(targets)

    engine.bias = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(weightsync.MismatchError, match="'bias' unwritten"):
        link.apply({"w": held}, targets)


def test_binding_names_what_is_missing_unwritten_or_of_another_shape():
    layout = layouts.from_config(DENSE, 0, 2)
    engine = layout.allocate(torch.float32)
    norm = "model.norm.weight"

    extra = engine | {"rotary.cache": torch.ones(3)}
    with pytest.raises(weightsync.MismatchError, match=r"'rotary\.cache' unwritten"):
        layout.bind(extra)
    assert list(layout.bind(extra, ignore="*.cache")) == list(layout.bind(engine))
    with pytest.raises(weightsync.MismatchError, match=rf"'{norm}' is \[16\], but .*\[32\]"):
        layout.bind(engine | {norm: torch.ones(16)})
    renamed = {name.replace("model.norm", "final"): tensor for name, tensor in engine.items()}
    with pytest.raises(weightsync.MismatchError, match=rf"has no '{norm}'.*'final\.weight'"):
        layout.bind(renamed)
    targets = layout.renamed(lambda name: name.replace("model.norm", "final")).bind(renamed)
    assert targets[norm][0].tensor.data_ptr() == renamed["final.weight"].data_ptr()


def recipe(config=DENSE, rank=0, size=1, **options):
    return lambda: layouts.from_config(config, rank, size, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (recipe(DENSE | {"model_type": "gpt2"}), "no recipe for the model_type 'gpt2'"),
        (recipe(DENSE | {"hidden_size": None}), "hidden_size must be a positive integer"),
        (recipe("config.json"), "its dict, not the path"),
        (recipe(size=3), "4 attention heads cannot be shared equally by 3"),
        (recipe(DENSE | {"num_attention_heads": 6}, size=3), "the 2 heads of .*k_proj"),
        (recipe(DENSE | {"intermediate_size": 50}, size=4), "gate_proj.* equally by 4"),
        (recipe(size=5), "embed_tokens.* equally by 5"),
        (recipe(rank=2, size=2), "rank 2 is not below world_size 2"),
        (recipe(SPARSE), "trainer_experts='packed'"),
        (recipe(SPARSE, trainer_experts="packed", expert_parallel=(0, 3)), "experts.* by 3"),
        (recipe(SPARSE, trainer_experts="packed", expert_parallel=2), "expert_parallel must be"),
        (recipe(fp8="*.proj"), "matches none"),
        (recipe(fp8="*q_proj.weight"), "qkv_proj.weight' has one dtype.*not .*k_proj"),
        (recipe(fp8="*norm.weight"), "not a matrix"),
        (lambda: source("a", (2, -1)), "negative"),
        (lambda: source("a", (2, 3)).split(2, 0, 1), "no dimension 2"),
        (lambda: source("a", (2, 3)).narrow(1, 2, 2), "does not have 2:4"),
        (lambda: fuse([source("a", (2, 3)), source("b", (2, 4))]), "from b> cannot be fused"),
        (lambda: stack([source("a", (2, 3)), source("b", (3, 3))]), "cannot be stacked"),
        (lambda: fuse([]), "one or more parts"),
        (lambda: Layout({"a": "b"}), "'a' is a str"),
        (lambda: Layout({}, tied={"a": "b"}), "to tie 'a' to 'b'"),
        (lambda: recipe()().renamed(lambda _: "x"), "are renamed 'x'"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_reason(make, message):
    with pytest.raises(weightsync.Error, match=message):
        make()


FP8 = ["*_proj*"]
BLOCKS = {"hidden_size": 200, "head_dim": 128, "num_hidden_layers": 1, "moe_intermediate_size": 256}


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["sliced", "whole"])
@pytest.mark.parametrize("form", ["packed", "separate"])
def test_fp8_scales_are_fused_and_split_as_their_weights_are(endpoint, form, expert_parallel):
    model = model_of("qwen3_moe", **BLOCKS | {"num_key_value_heads": 1})
    state = model.state_dict()
    state = tensor_parallel.separate_experts(state) if form == "separate" else state
    sent = quantized(state, lambda name: "_proj" in name)

    options = {"trainer_experts": form, "expert_parallel": expert_parallel, "fp8": FP8}
    engines, targets = engines_of(model.config, 2, **options)
    sync(endpoint, [row_shards(state, rank, 3) for rank in range(3)], targets, fp8=FP8)
    for rank, engine in enumerate(engines):
        experts = (rank, 2) if expert_parallel else None
        assert_same_by_name(engine, tensor_parallel.cut(sent, model.config, rank, 2, experts))


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({"head_dim": 64}, 2, "qkv_proj.weight' cannot be FP8: it takes rows 0:64 of .*k_proj"),
        ({}, 4, "w13_weight' cannot be FP8: it takes rows 0:64 of .*gate_proj"),
        ({"moe_intermediate_size": 200}, 1, "rows 0:200 of .*up_proj.weight' at 200"),
    ],
)
def test_fp8_is_refused_where_a_boundary_cuts_a_block(changes, size, message):
    with pytest.raises(weightsync.UnsupportedError, match=message):
        layouts.from_config(SPARSE | BLOCKS | changes, 0, size, trainer_experts="separate", fp8=FP8)
