"""Sources in one process. Those of several ranks, and PEFT's, are in tests/engines/sources."""

import gc
import random
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.core_model_loading import ConversionOps, WeightConverter

import weightsync
from engine_server import Server
from saved_models import FAMILIES, assembled, assert_equal, randomise, saved, tiny
from support import PATIENCE, consume, packed, producer_on
from weightsync import sources
from weightsync.integrations import Driver


@pytest.mark.parametrize("family", FAMILIES)
def test_a_source_gives_what_save_pretrained_writes(link, family):
    model = tiny(family)
    source, expected = sources.from_model(model), saved(model)
    assert_equal(link.load(source), expected)
    assert_equal(assembled(source.items()), expected)
    assert_equal(assembled(dict(source).items()), expected)
    assert list(link.load(model)) == list(model.state_dict())


def test_registered_experts_reach_another_process(endpoint, peer, device):
    model = tiny("qwen3_moe").to(device)
    received = peer.submit(consume, endpoint, 2, device=device)
    with producer_on(endpoint) as producer:
        producer.register(sources.from_model(model))
        for version in (1, 2):
            randomise(model.parameters(), version)
            producer.publish(version=version)
    assert received.result(PATIENCE) == [packed(saved(tiny("qwen3_moe", seed))) for seed in (1, 2)]


def test_wrappers_around_a_model_and_its_blocks_leave_no_trace(link):
    model = tiny("mixtral")
    expected, layers = saved(model), model.model.layers
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]))
    layers[1].mlp = checkpoint_wrapper(torch.compile(layers[1].mlp))
    model.model = torch.compile(model.model)
    wrapped = torch.compile(nn.DataParallel(checkpoint_wrapper(model)))
    assert_equal(link.load(sources.from_model(wrapped)), expected)


class WithValueHead(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.v_head = policy, nn.Linear(32, 1)


def test_a_value_head_keeps_its_name_until_it_is_ignored():
    model = WithValueHead(tiny("mixtral"))
    expected = saved(model.policy)
    assert set(sources.from_model(model)) == {*expected, "v_head.weight", "v_head.bias"}
    assert_equal(assembled(sources.from_model(model, ignore="v_head.*").items()), expected)


@pytest.mark.parametrize(
    ("pattern", "parts"), [("*.experts.1.*", [".1.w"]), ("*.gate_up_proj", [".w1.", ".w3."])]
)
def test_ignore_takes_the_checkpoints_names_and_the_models(pattern, parts):
    model = tiny("mixtral")
    expected = {n: t for n, t in saved(model).items() if not any(part in n for part in parts)}
    assert_equal(assembled(sources.from_model(model, ignore=[pattern]).items()), expected)


def test_ignore_may_not_leave_out_everything():
    with pytest.raises(weightsync.InvalidError, match="leaves out all"):
        sources.from_model(tiny("llama"), ignore="*")


def test_a_pattern_to_ignore_must_match_something():
    with pytest.raises(weightsync.InvalidError, match="'v_head' in ignore= matches none"):
        sources.from_model(WithValueHead(tiny("llama")), ignore="lm_head.*,v_head")


def test_a_backbone_under_a_head_of_ones_own_keeps_its_prefix():
    whole, own = tiny("mixtral"), nn.Module()
    own.model, own.lm_head = whole.model, whole.lm_head
    assert_equal(assembled(sources.from_model(own).items()), saved(whole))


def test_two_tensors_of_one_name_are_refused():
    model = WithValueHead(tiny("llama"))
    model.lm_head = nn.Linear(2, 2, bias=False)
    with pytest.raises(weightsync.InvalidError, match=r"two .* as 'lm_head\.weight'"):
        sources.from_model(model)


def test_a_hook_of_state_dict_decides_for_its_module(link):
    def double(module, state, prefix, _):
        state[prefix + "twice"] = 2 * state.pop(prefix + "weight").detach()

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    source = sources.from_model(model)
    hook = model[1].register_state_dict_post_hook(double)
    for seed in (1, 2):
        randomise(model.parameters(), seed)
        assert_equal(link.load(source), model.state_dict())
    hook.remove()
    assert_equal(link.load(source), model.state_dict())


def experts_of(model):
    return model.model.layers[0].mlp.experts


def move(model):
    experts_of(model).down_proj.data = torch.rand(4, 32, 20)


def transpose_memory(model):
    experts_of(model).gate_up_proj.data = torch.rand(32, 40, 4).permute(2, 1, 0)


def widen(model):
    experts_of(model).gate_up_proj.data = torch.rand(4, 44, 32)


def replace(model):
    model.model.layers[1] = tiny("mixtral", 5).model.layers[1]


CHANGES = [
    lambda model: randomise(model.parameters(), 1),
    move,
    widen,
    replace,
    lambda model: model.bfloat16(),
    lambda model: model.resize_token_embeddings(56, mean_resizing=False),
    lambda model: model.register_buffer("extra", torch.ones(3)),
    lambda model: model.model.layers.pop(1),
    transpose_memory,
]


def test_a_registered_source_follows_every_change_of_its_model(link):
    model = tiny("mixtral")
    link.producer.register(sources.from_model(model))
    for change in CHANGES:
        change(model)
        assert_equal(link.load(), saved(model))


def test_a_step_during_a_publish_is_noticed(link):
    model = tiny("mixtral")

    def step(listing):
        with torch.no_grad():
            experts_of(model).down_proj.add_(1)
        link.producer.invite([each.id for each in link.producer.status()])

    link.load(sources.from_model(model))
    sent, update = link.offer(sources.from_model(model), before_offer=step)
    with pytest.raises(weightsync.Error):
        update.load(lambda batch: None)
    assert "down_proj" in str(sent.exception())


def test_nothing_keeps_a_model_or_its_old_memory_alive(link):
    model = tiny("mixtral")
    source = sources.from_model(model)
    link.load(source)
    gc.collect()
    memory = weakref.ref(experts_of(model).down_proj.untyped_storage())
    move(model)
    assert memory() is None
    parameter = weakref.ref(experts_of(model).down_proj)
    del model, source
    gc.collect()
    assert parameter() is None


class Function(ConversionOps):
    """A conversion that no release of transformers has. Saving applies it."""

    def __init__(self, function):
        self.function = function

    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: self.function(tensor).contiguous()}

    @property
    def reverse_op(self):
        return self


def converting_head(function):
    model = tiny("llama", vocab_size=48, num_hidden_layers=0)
    model.lm_head.weight.data = torch.arange(48 * 32.0).view(48, 32)
    model._weight_conversions = [WeightConverter("out", "lm_head.weight", [Function(function)])]
    return model


def shuffled(tensor, seed):
    choose = random.Random(seed)
    for _ in range(4):
        dim = choose.randrange(tensor.ndim)
        size = tensor.shape[dim]
        factor = choose.choice([n for n in (1, 2, 3, 4) if size % n == 0])
        tensor = choose.choice(
            [
                tensor.transpose(0, dim).clone(),
                tensor.unflatten(dim, (factor, -1)).transpose(dim, dim + 1).flatten(dim, dim + 1),
                tensor.narrow(dim, size // 3, size - size // 3),
                torch.cat(tensor.chunk(2, dim)[::-1], dim),
                torch.stack(tensor.chunk(factor, dim), -1),
                tensor.reshape(-1, size),
            ]
        )
    return tensor


def test_any_conversion_that_only_moves_elements_is_traced():
    for seed in range(30):
        model = converting_head(lambda tensor, seed=seed: shuffled(tensor, seed))
        expected = shuffled(model.lm_head.weight.detach(), seed)
        assert torch.equal(assembled(sources.from_model(model).items())["out"], expected), seed


@pytest.mark.parametrize(
    "function", [torch.neg, lambda x: x.clone().mul_(2), lambda x: x.view(torch.int32)]
)
def test_a_conversion_that_computes_is_refused_by_name(function):
    model = converting_head(function)
    with pytest.raises(weightsync.UnsupportedError, match="computes the checkpoint's 'out'"):
        sources.from_model(model)
    assert "out" not in sources.from_model(model, ignore="out")


def test_a_loaded_model_has_the_names_that_it_was_loaded_from(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(assembled(sources.from_model(model).items()), saved(tiny("mixtral")))


@pytest.mark.parametrize("arguments", [{"model": {}}, {"model": nn.Module(), "ignore": [1]}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(weightsync.InvalidError, match=r"torch\.nn\.Module|patterns"):
        sources.from_model(**arguments)


@pytest.fixture
def server():
    started = Server("engine")
    yield started
    started.stop()


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_driver_applies_the_source_unless_there_is_a_transform(server, is_registered):
    model = tiny("mixtral")
    weights = None if is_registered else nn.DataParallel(model)
    with Driver([server.engine]) as driver:
        if is_registered:
            driver.register(nn.DataParallel(model))
        server.weights = [saved(tiny("mixtral", 1))]
        driver.update(weights, version=1)
        assert_equal(server.weights[0], saved(model))
        server.weights = [tiny("mixtral", 2).state_dict()]
        driver.update(weights, version=2, transform=lambda name, tensor: (name[7:], tensor))
        assert_equal(server.weights[0], model.state_dict())


def test_a_model_that_one_rank_cannot_send_fails_the_others_at_once(server, endpoint):
    def update(rank, model):
        place = {"rank": rank, "world_size": 2, "accept_timeout": "1h"}
        with Driver([server.engine], endpoint, **place) as driver:
            driver.update(model, version=1)

    with ThreadPoolExecutor() as threads:
        models = tiny("llama"), converting_head(abs)
        for rank in [threads.submit(update, *each) for each in enumerate(models)]:
            assert "computes the checkpoint's 'out'" in str(rank.exception(PATIENCE))
    assert not server.is_paused


def test_a_driver_refuses_to_round_what_the_checkpoint_keeps_in_float32():
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 10, "first_k_dense_replace": 1}
    model, server = tiny("deepseek_v3", **sizes, q_lora_rank=8, kv_lora_rank=8), Server("engine")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    model.get_buffer(bias).fill_(1 + 2**-20)
    exact = saved(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        expected = saved(type(model).from_pretrained(folder, dtype=torch.bfloat16))
    server.weights = [{name: torch.zeros_like(each) for name, each in expected.items()}]
    try:
        with (
            Driver([server.engine], dtype=torch.bfloat16) as driver,
            pytest.raises(weightsync.SettingsError, match=r"would round model\.layers") as refusal,
        ):
            driver.update(model, version=1)
        assert "pause" not in server.steps
        remedy = str(refusal.value).split('"')[1]
        with Driver([server.engine], dtype=torch.bfloat16, keep_dtype=remedy) as driver:
            driver.update(model, version=1)
    finally:
        server.stop()
    assert_equal(server.weights[0], expected)
    assert torch.equal(server.weights[0][bias], exact[bias])


def test_a_producer_refuses_to_round_what_a_source_keeps_in_float32(endpoint):
    model = tiny("llama")
    model._keep_in_fp32_modules_strict = {"lm_head"}
    source = sources.from_model(model)
    with producer_on(endpoint, dtype="bfloat16") as producer:
        for call in (
            lambda: producer.register(source),
            lambda: producer.publish(source, version=1),
            lambda: producer.publish(source, version=1, wait=False),
            lambda: producer.publish(source, version=1, transform=lambda _, tensor: tensor),
        ):
            with pytest.raises(weightsync.SettingsError, match=r"would round lm_head\.weight"):
                call()


def test_a_producer_with_too_few_ranks_is_refused_before_it_reads_a_source(endpoint):
    class OfFourRanks(type(sources.from_model(nn.Linear(2, 2)))):
        def _check_ranks(self, world_size):
            raise weightsync.InvalidError(f"{world_size} of 4 ranks")

    with (
        producer_on(endpoint, rank=0, world_size=2) as producer,
        pytest.raises(weightsync.InvalidError, match="2 of 4 ranks"),
    ):
        producer.register(OfFourRanks(nn.Linear(2, 2), ()))


@pytest.mark.parametrize(
    ("held", "sent", "is_refused"),
    [("float32", "float16", True), ("float32", "bfloat16", False), ("bfloat16", "float16", False)],
)
def test_what_transformers_keeps_only_from_float16_may_become_bfloat16(held, sent, is_refused):
    model, server = tiny("llama").to(getattr(torch, held)), Server("engine")
    model._keep_in_fp32_modules = {"layers.*.input_layernorm"}
    server.weights = [saved(tiny("llama", 1).to(getattr(torch, sent)))]
    expected = saved(tiny("llama", 1 if is_refused else 0).to(getattr(torch, sent)))
    refusal = pytest.raises(weightsync.SettingsError, match=r"layers\.\*\.input_layernorm")
    try:
        with (
            Driver([server.engine], dtype=sent) as driver,
            refusal if is_refused else nullcontext(),
        ):
            driver.update(model, version=1)
    finally:
        server.stop()
    assert_equal(server.weights[0], expected)
