"""The `fp8` setting, against the formula as its page prints it."""

import pytest
import torch

import weightsync
from formula import quantized
from sharding import (
    Trainer,
    assert_same_by_name,
    attempt,
    model_of,
    row_shards,
    succeeded,
    sync,
)
from support import (
    PATIENCE,
    Link,
    assert_same,
    consumer_on,
    load_all,
    overwriting,
    producer_on,
)
from weightsync import Shard, layouts

FP8 = ["*.weight", "experts"]


def floats(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape):
        return torch.empty(shape).cauchy_(0, 0.01, generator=generator).to(device)

    odd = drawn(256, 384).bfloat16()
    odd[:128, :128] = 0
    odd[0, 1] = -0.0
    odd[128:, :128] *= 1e-14
    odd[5, 130:134] = torch.tensor([torch.inf, -torch.inf, torch.nan, -torch.nan])
    odd[200, 300] = torch.finfo(torch.bfloat16).max
    return {
        "odd.weight": odd,
        "norm": drawn(40).bfloat16(),
        "ragged.weight": drawn(129, 130) * 1e4,
        "experts": drawn(3, 140, 150).half(),
        "turned.weight": drawn(270, 131).bfloat16().t(),
    }


def blank(tensors):
    return {
        name: torch.full(tensor.shape, 3.0, device=tensor.device).to(tensor.dtype)
        for name, tensor in tensors.items()
    }


def produce(endpoint, device, source, **settings):
    held = floats(0, device)
    with producer_on(endpoint, fp8=FP8, **settings) as producer:
        for version in (1, 2):
            for name, tensor in floats(version, device).items():
                held[name].copy_(tensor)
            if source == "registered":
                producer.register(held)
            given = {"registered": None, "mapping": held, "iterator": overwriting(held)}[source]
            report = producer.publish(given, version=version)
    return report.bytes, report.committed[0].transport


@pytest.mark.parametrize("source", ["registered", "mapping", "iterator"])
def test_apply_and_load_give_the_formulas_bits(peer, endpoint, device, source):
    sent = peer.submit(produce, endpoint, device, source, chunk_size=50_000)
    first, second = quantized(floats(1, device)), quantized(floats(2))
    target = blank(first)
    with consumer_on(endpoint) as consumer:
        consumer.poll().apply(target)
        assert_same(load_all(consumer.poll()), second)
    assert_same(target, first)
    size, transport = sent.result(PATIENCE)
    assert size == sum(tensor.nbytes for tensor in first.values())
    assert (transport == "cuda-direct") == (device == "cuda" and source == "registered")


def test_values_times_scales_are_close_to_the_weights(endpoint):
    weight = torch.randn(300, 200, generator=torch.Generator().manual_seed(1))
    with Link(endpoint, {"fp8": "w"}) as link:
        got = link.load({"w": weight})
    scales = got["w_scale_inv"].cpu().repeat_interleave(128, 0).repeat_interleave(128, 1)
    restored = got["w"].cpu().float() * scales[:300, :200]
    torch.testing.assert_close(restored, weight, rtol=1 / 16, atol=1e-4)


def test_dtype_applies_only_to_what_is_not_quantised(endpoint):
    weights = floats(1)
    with Link(endpoint, {"fp8": FP8, "dtype": torch.float16}) as link:
        assert_same(link.load(weights), quantized(weights) | {"norm": weights["norm"].half()})


def test_a_tie_holds_only_between_names_that_are_both_quantised(endpoint):
    weights = dict.fromkeys(["norm", "a.weight", "b.weight"], floats(1)["ragged.weight"])
    expected = quantized(weights)
    with Link(endpoint, {"fp8": "*.weight"}) as link:
        target = blank(expected)
        report = link.apply(weights, target)
    assert_same(target, expected)
    assert report.bytes == sum(t.nbytes for name, t in expected.items() if name[0] != "b")


def test_scales_that_outgrow_their_table_leave_no_stale_plan(endpoint, device):
    small = floats(1, device)
    large = small | {"experts": torch.rand(300_000, 1, 1, device=device)}
    expected = quantized(small)
    with Link(endpoint, {"fp8": FP8, "transport": "shm"}) as link:
        link.producer.register(small)
        assert_same(link.load(), expected)
        scales = link.load(iter(large.items()))["experts_scale_inv"]
        assert torch.equal(scales.cpu(), large["experts"].cpu().clamp(min=1e-10) / 448)
        assert_same(link.load(), expected)
        link.producer.release()
        assert_same(link.load(), expected)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_row_shards_that_cut_blocks_give_the_bits_of_the_whole(endpoint, size):
    with Trainer(endpoint, size, fp8=FP8) as trainer, consumer_on(endpoint) as consumer:
        for version in (1, 2):
            weights = floats(version)
            sent = trainer.start([row_shards(weights, r, size) for r in range(size)], version)
            assert_same(load_all(consumer.poll()), quantized(weights))
            succeeded([future.result(PATIENCE) for future in sent])


def test_a_grid_of_replicated_shards_reaches_slices_that_cut_blocks(endpoint):
    weight = floats(1)["odd.weight"]
    grid = [(r, c) for r in ((0, 70), (70, 256)) for c in ((0, 200), (200, 384))]
    held = [
        {"w": Shard(weight[top:bottom, left:right], weight.shape, (top, left))}
        for (top, bottom), (left, right) in [*grid, grid[1]]
    ]
    values, scales = quantized({"w": weight}).values()
    wanted = {"w": values[100:, 192:300], "w_scale_inv": scales[:, 1:]}
    own = blank(wanted)
    target = {
        "w": Shard(own["w"], values.shape, (100, 192)),
        "w_scale_inv": Shard(own["w_scale_inv"], scales.shape, (0, 1)),
    }
    sync(endpoint, held, [target], fp8="w")
    assert_same(own, wanted)


def test_a_pattern_need_match_only_one_pipeline_stage(endpoint):
    weights = floats(1)
    expected = quantized(weights)
    target = blank(expected)
    stages = [{"norm": weights.pop("norm")}, *(row_shards(weights, r, 2) for r in range(2))]
    sync(endpoint, stages, [target], fp8=FP8)
    assert_same(target, expected)


def test_a_sharded_model_reaches_fused_layouts(endpoint):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 1}
    model = model_of("qwen3", **sizes).bfloat16()
    state = model.state_dict()
    engines, targets = [], []
    for rank in range(2):
        layout = layouts.from_config(model.config, rank, 2, fp8="*_proj.weight")
        engines.append(layout.allocate(torch.bfloat16))
        targets.append(layout.bind(engines[-1]))
    sync(endpoint, [row_shards(state, r, 3) for r in range(3)], targets, fp8="*_proj.weight")
    whole = quantized(state, lambda name: name.endswith("_proj.weight"))
    for rank, engine in enumerate(engines):
        for kind in ("weight", "weight_scale_inv"):

            def share(name, dim=0, kind=kind, rank=rank):
                return whole[f"model.layers.0.{name}_proj.{kind}"].chunk(2, dim)[rank]

            expected = {
                "self_attn.qkv": torch.cat([share(f"self_attn.{each}") for each in "qkv"]),
                "self_attn.o": share("self_attn.o", 1),
                "mlp.gate_up": torch.cat([share("mlp.gate"), share("mlp.up")]),
                "mlp.down": share("mlp.down", 1),
            }
            got = {name: engine[f"model.layers.0.{name}_proj.{kind}"] for name in expected}
            assert_same_by_name(got, expected)


@pytest.mark.parametrize("given", [dict, lambda weights: iter(weights.items())])
@pytest.mark.parametrize(
    ("weights", "text"),
    [
        ({"x": torch.ones(2, 2)}, 'pattern "w" matches no tensor'),
        ({"w": torch.ones(4)}, r"matches w, which is float32 \[4\]"),
        ({"w": torch.ones(2, 2, dtype=torch.float64)}, "matches w, which is float64"),
        ({"w": torch.ones(2, 2).to(torch.float8_e4m3fn)}, "matches w, which is float8_e4m3fn"),
        ({"w": torch.ones(2, 2), "w_scale_inv": torch.ones(1, 1)}, "w_scale_inv"),
    ],
)
def test_what_cannot_be_quantised_is_refused_and_nothing_commits(endpoint, given, weights, text):
    def load_until_one_commits():
        while True:
            try:
                return load_all(link.consumer.poll())
            except weightsync.AbortedError:
                pass

    good = {"w": torch.ones(3, 3)}
    with Link(endpoint, {"fp8": "w"}) as link:
        loaded = link.thread.submit(load_until_one_commits)
        with pytest.raises(weightsync.InvalidError, match=text):
            link.producer.publish(given(weights), version=1)
        link.producer.publish(given(good), version=2)
        assert_same(loaded.result(PATIENCE), quantized(good))


def test_a_partial_update_may_leave_out_all_that_is_quantised(endpoint):
    weights = floats(1)
    with Link(endpoint, {"fp8": FP8}) as link:
        link.load(weights)
        assert list(link.load({"norm": weights["norm"]}, partial=True)) == ["norm"]


def test_every_rank_hears_of_a_pattern_that_matches_on_none(endpoint):
    with Trainer(endpoint, 2, fp8=[*FP8, "typo"]) as trainer:
        outcomes = trainer.publish([row_shards(floats(1), rank, 2) for rank in range(2)])
    assert all('"typo" matches no tensor' in str(outcome) for outcome in outcomes)


def test_ranks_must_have_the_same_setting(endpoint):
    with Trainer(endpoint, 2, fp8=FP8) as trainer:
        trainer.producers[1].close()
        trainer.producers[1] = trainer.enter_context(producer_on(endpoint, rank=1, world_size=2))
        outcomes = trainer.publish([floats(1), {"other": torch.ones(1)}])
    assert all(isinstance(outcome, weightsync.MismatchError) for outcome in outcomes)
    assert all("same fp8 setting" in str(outcome) for outcome in outcomes)


def test_a_consumer_that_expects_floats_is_told_the_dtype(endpoint):
    weights = {"w": torch.ones(3, 3)}
    _, (refusal,) = attempt(endpoint, [weights], [blank(weights)], fp8="w")
    assert isinstance(refusal, weightsync.MismatchError)
    assert "float8_e4m3fn" in str(refusal)
