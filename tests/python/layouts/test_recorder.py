"""`layouts.Recorder` must leave a model just as its own loader would, or refuse the update."""

import random
import re
import time
from types import SimpleNamespace

import pytest
import torch

import weightsync
from support import PATIENCE, Link, assert_same
from weightsync.layouts import Recorder


class Model(torch.nn.Module):
    """`rules` has, for each name of the checkpoint, a function of the model and the tensor."""

    def __init__(self, shapes, rules, dtype=torch.float32):
        super().__init__()
        self.rules = rules
        for name, shape in shapes.items():
            weight = torch.full(shape, 7, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name in self.rules:
                self.rules[name](self, tensor)


def fused():
    rules = {
        "q": lambda model, tensor: model.qk[:4].copy_(tensor),
        "k": lambda model, tensor: model.qk[4:].copy_(tensor),
        "o": lambda model, tensor: model.o.copy_(tensor[:, 3:]),
    }
    return Model({"qk": (6, 5), "o": (5, 3)}, rules)


FUSED = {"q": (4, 5), "k": (2, 5), "o": (5, 6)}


def checkpoint(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def copy_of(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


def loaded(model, tensors):
    model.load_weights(iter({name: each.clone() for name, each in tensors.items()}.items()))
    return model.state_dict()


@pytest.fixture
def link(endpoint):
    with Link(endpoint) as opened:
        yield opened


def sync(link, recorder, weights, **options):
    sent, update = link.offer(weights, **options)
    try:
        recorder.apply(update)
    except weightsync.Error:
        assert sent.exception(PATIENCE)
        raise
    return sent.result(PATIENCE).committed[0]


def test_a_replay_equals_the_loader_and_carries_only_what_it_reads(link):
    recorder = Recorder(fused())
    for seed in range(3):
        tensors = checkpoint(FUSED, seed)
        report = sync(link, recorder, tensors)
        assert_same(recorder.model.state_dict(), loaded(fused(), tensors))
        assert (report.loader_tensors, report.bytes) == (0, 4 * (20 + 10 + 15))


def test_the_loader_runs_again_only_when_the_tensors_change(link):
    model, calls = fused(), []
    rule = model.rules["q"]
    model.rules["q"] = lambda *arguments: (calls.append(1), rule(*arguments))
    recorder = Recorder(model)
    sync(link, recorder, checkpoint(FUSED))
    recorded = len(calls)
    sync(link, recorder, checkpoint(FUSED, 1))
    assert len(calls) == recorded
    halves = {name: each.bfloat16() for name, each in checkpoint(FUSED, 2).items()}
    sync(link, recorder, halves)
    assert len(calls) > recorded
    assert_same(model.state_dict(), loaded(fused(), halves))


def test_a_parameter_that_has_moved_is_followed(link):
    recorder = Recorder(fused())
    sync(link, recorder, checkpoint(FUSED))
    recorder.model.qk.data = torch.zeros(6, 5)
    recorder.model.o = torch.nn.Parameter(torch.zeros(3, 5).t(), requires_grad=False)
    tensors = checkpoint(FUSED, 1)
    sync(link, recorder, tensors)
    assert_same(recorder.model.state_dict(), loaded(fused(), tensors))


def assign(model, tensor):
    model.w.data = tensor.clone()


def pad(model, tensor):
    model.w[:, :3].copy_(tensor[:, 1:])
    model.w[:, 3:].fill_(0)


def branch(model, tensor):
    model.w.copy_(tensor if tensor.sum() > 0 else tensor.t())


def derive(model, tensor):
    model.w.copy_(tensor)
    model.doubled = model.w * 2


LOADERS = {
    "transposes": (lambda model, tensor: model.w.copy_(tensor.t()), ""),
    "interleaves": (lambda m, t: m.w.copy_(t.view(2, 2, 4).transpose(0, 1).reshape(4, 4)), ""),
    "joins": (lambda model, tensor: model.w.copy_(torch.cat([tensor[2:], tensor[:2]])), ""),
    "pads": (pad, ""),
    "adds": (lambda model, tensor: model.w.copy_(tensor + 1), "applies add"),
    "rounds": (lambda model, tensor: model.w.copy_(tensor.half()), "by way of torch.float16"),
    "branches": (branch, "reads its values"),
    "repeats": (lambda m, t: (m.w.copy_(t), m.w.t().copy_(t)), "copies it twice"),
    "assigns": (assign, "keeps it"),
    "derives": (derive, "the loader"),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_only_what_cannot_be_replayed_goes_through_the_loader(link, kind):
    rule, why = LOADERS[kind]

    def make():
        return Model({"w": (4, 4), "b": (4,)}, {"w": rule, "b": lambda m, t: m.b.copy_(t)})

    recorder = Recorder(make())
    for seed in range(4):
        tensors, expected = checkpoint({"w": (4, 4), "b": (4,)}, seed), make()
        report = sync(link, recorder, tensors)
        assert_same(recorder.model.state_dict(), loaded(expected, tensors))
        # It is not known which of a module's weights a new attribute depends on.
        assert report.loader_tensors == (2 if kind == "derives" else bool(why))
        assert why in report.why_loader
        if kind == "derives":
            assert torch.equal(recorder.model.doubled, expected.doubled)


def test_a_number_that_is_loaded_as_an_item_is_no_gap(link):
    model = Model({"w": ()}, {"w": lambda model, tensor: model.w.fill_(tensor.item())})
    sync(link, Recorder(model), {"w": torch.tensor(3.0)})
    assert model.w == 3


def test_the_later_of_two_writes_wins(link):
    def make():
        rules = {"all": lambda m, t: m.w.copy_(t), "some": lambda m, t: m.w[1:3].copy_(t)}
        return Model({"w": (4,)}, rules)

    recorder, tensors = Recorder(make()), checkpoint({"all": (4,), "some": (2,)})
    sync(link, recorder, tensors)
    assert_same(recorder.model.state_dict(), loaded(make(), tensors))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"q": (4, 5), "o": (5, 6)}, "engine's qk"),
        (FUSED | {"extra": (2,)}, "no use for extra"),
        (FUSED | {"k": (3, 5)}, "fails at k [3, 5]"),
        (FUSED | {"o": (7, 6)}, "this worker holds it as [5, 3]"),
    ],
)
@pytest.mark.parametrize("step", ["check", "apply"])
def test_wrong_tensors_are_refused_before_any_write(link, shapes, message, step):
    recorder = Recorder(fused())
    sync(link, recorder, checkpoint(FUSED))
    before = copy_of(recorder.model)
    sent, update = link.offer(checkpoint(shapes, 1))
    with pytest.raises(weightsync.MismatchError, match=re.escape(message)):
        getattr(recorder, step)(update)
    assert message in str(sent.exception(PATIENCE))
    assert (link.consumer.version, link.consumer.dirty) == (1, False)
    assert_same(recorder.model.state_dict(), before)


def test_a_model_with_fewer_layers_is_refused_with_a_true_count(link):
    shapes = {f"model.layers.{i}.weight": (2,) for i in range(40)}
    names = {name: f"w{i}" for i, name in enumerate(shapes)}
    rules = {name: lambda m, t, own=own: getattr(m, own).copy_(t) for name, own in names.items()}
    recorder = Recorder(Model(dict.fromkeys(names.values(), (2,)), rules))
    sent, update = link.offer(checkpoint(dict(list(shapes.items())[:4])))
    with pytest.raises(weightsync.MismatchError) as refusal:
        recorder.apply(update)
    assert re.findall(r"and (\d+) more", str(refusal.value)) == ["33"]
    assert "check that the engine runs the trainer's model" in str(sent.exception(PATIENCE))


@pytest.mark.parametrize(
    "cut", [lambda t: t[:4], lambda t: t[:4] * 2, lambda t: (t * 2)[:4], lambda t: t.half()[:4]]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_tensor_that_is_read_only_in_part_is_refused(link, cut, dtype):
    model = Model({"w": (4,)}, {"w": lambda model, tensor: model.w.copy_(cut(tensor))})
    with pytest.raises(weightsync.MismatchError, match="reads only a part of w"):
        sync(link, Recorder(model), {"w": torch.ones(6, dtype=dtype)})


class Interleaved(Model):
    def __init__(self, way):
        super().__init__({"w": (4, 2)}, {})
        self.way = way

    def load_weights(self, tensors):
        into = torch.empty_like(self.w) if "temporary" in self.way else self.w
        for name, tensor in tensors:
            rows = slice("qk".index(name), None, 2)
            into[torch.arange(4)[rows] if "index" in self.way else rows] = tensor
        if "temporary" in self.way:
            self.w.copy_(into)


@pytest.mark.parametrize("way", ["index", "temporary", "index into a temporary"])
def test_a_gap_shows_though_the_loader_writes_by_index_or_through_a_temporary(link, way):
    recorder, tensors = Recorder(Interleaved(way)), checkpoint({"q": (2, 2), "k": (2, 2)})
    with pytest.raises(weightsync.MismatchError, match="engine's w"):
        sync(link, recorder, {"q": tensors["q"]})
    sync(link, recorder, tensors)
    assert_same(recorder.model.state_dict(), loaded(Interleaved(way), tensors))


@pytest.mark.parametrize("is_one", [lambda t: t.item() == 1, lambda t: not (t != 1).any()])
def test_a_copy_that_depends_on_another_tensors_value_is_not_replayed(link, is_one):
    class Scaled(Model):
        def load_weights(self, tensors):
            given = dict(tensors)
            self.w.copy_(given["w"] if is_one(given["scale"]) else given["w"] * given["scale"])

    recorder = Recorder(Scaled({"w": (2,)}, {}))
    for scale in 3.0, 1.0:
        sync(link, recorder, {"scale": torch.tensor(scale), "w": torch.ones(2)})
        assert recorder.model.w.tolist() == [scale] * 2


def test_a_test_of_values_that_only_raises_leaves_the_other_tensors_replayed(link):
    def checked(model, tensor):
        assert (tensor == tensor).all()
        model.w.copy_(tensor)

    model = Model({"w": (2,), "b": (2,)}, {"w": checked, "b": lambda m, t: m.b.copy_(t)})
    assert sync(link, Recorder(model), checkpoint({"w": (2,), "b": (2,)})).loader_tensors == 1


def test_a_tensor_that_the_loader_keeps_in_a_helper_is_a_real_one(link):
    def keep(model, tensor):
        model.w.copy_(tensor)
        model.kernel.packed = tensor.t().contiguous()

    recorder, tensors = Recorder(Model({"w": (2, 3)}, {"w": keep})), checkpoint({"w": (2, 3)})
    kernel = recorder.model.kernel = SimpleNamespace(packed=None)
    sent, update = link.offer(tensors)
    recorder.check(update)
    assert kernel.packed is None
    recorder.apply(link.consumer.poll(PATIENCE))
    sent.result(PATIENCE)
    assert torch.equal(kernel.packed, tensors["w"].t())


def test_the_record_is_made_again_when_a_table_that_steers_the_loader_changes(link):
    rules = {str(i): lambda m, t, i=i: m.w[int(m.slots[i])].copy_(t) for i in range(2)}
    recorder = Recorder(Model({"w": (2, 1)}, rules))
    recorder.model.register_buffer("slots", torch.zeros(2, dtype=torch.int64), persistent=False)
    for slots in [0, 1], [1, 0]:
        recorder.model.slots.copy_(torch.tensor(slots))
        sync(link, recorder, {"0": torch.zeros(1), "1": torch.ones(1)})
        assert recorder.model.w.flatten().tolist() == slots


@pytest.mark.parametrize("given", [dict, lambda tensors: iter(tensors.items())])
def test_tied_layers_must_get_the_same_values(link, given):
    names = "layers.0.weight", "layers.1.weight"
    model = Model({}, dict.fromkeys(names, lambda m, t: m.layers[0].weight.copy_(t)))
    model.layers = torch.nn.ModuleList([torch.nn.Linear(2, 2, bias=False)] * 2)
    with pytest.raises(weightsync.MismatchError, match="tie_word_embeddings"):
        sync(link, Recorder(model), given(checkpoint(dict.fromkeys(names, (2, 2)))))


@pytest.mark.parametrize("is_overwritten", [True, False])
def test_an_ignored_weight_that_a_failed_update_wrote_must_be_sent(link, is_overwritten):
    recorder, tensors = Recorder(fused(), ignore="o"), checkpoint(FUSED)
    trained = {name: tensors[name] for name in "qk"}
    with pytest.raises(weightsync.MismatchError, match="qk"):
        sync(link, recorder, ((name, tensors[name]) for name in ("qo" if is_overwritten else "q")))
    if is_overwritten:
        with pytest.raises(weightsync.MismatchError, match="leaves out o, which an update that"):
            sync(link, recorder, trained)
        sync(link, recorder, tensors)
    sync(link, recorder, trained)
    assert_same(
        recorder.model.state_dict(), loaded(fused(), tensors if is_overwritten else trained)
    )


def test_ignored_weights_and_spare_tensors_are_let_through(link):
    recorder = Recorder(fused(), ignore="o", spare="v_head.*")
    recorder.model.rules["v_head.weight"] = lambda model, _: model.get_parameter("v_head.weight")
    tensors = checkpoint({"q": (4, 5), "k": (2, 5), "v_head.weight": (3,)})
    sync(link, recorder, tensors)
    assert_same(recorder.model.state_dict(), loaded(fused(), tensors))


def test_a_check_writes_nothing_and_the_update_can_follow(link):
    recorder, tensors = Recorder(fused()), checkpoint(FUSED)
    sent, update = link.offer(tensors)
    recorder.check(update)
    assert_same(recorder.model.state_dict(), fused().state_dict())
    recorder.apply(link.consumer.poll(PATIENCE))
    assert len(sent.result(PATIENCE).committed) == 1
    assert_same(recorder.model.state_dict(), loaded(fused(), tensors))


def test_a_partial_update_leaves_the_rest(link):
    recorder, first, second = Recorder(fused()), checkpoint(FUSED), checkpoint({"k": (2, 5)}, 1)
    sync(link, recorder, first)
    sync(link, recorder, second, partial=True)
    assert_same(recorder.model.state_dict(), loaded(fused(), first | second))


def test_an_iterator_is_loaded_once_and_then_replayed(link):
    recorder = Recorder(fused())
    for seed, through_loader in enumerate([3, 0, 0]):
        tensors = checkpoint(FUSED, seed)
        assert sync(link, recorder, iter(tensors.items())).loader_tensors == through_loader
        assert_same(recorder.model.state_dict(), loaded(fused(), tensors))


def test_an_iterator_with_its_list_is_replayed_at_once(link):
    recorder, tensors = Recorder(fused()), checkpoint(FUSED)
    listed = [(name, each.dtype, each.shape) for name, each in tensors.items()]
    assert sync(link, recorder, iter(tensors.items()), tensors=listed).loader_tensors == 0
    assert_same(recorder.model.state_dict(), loaded(fused(), tensors))


@pytest.mark.parametrize("earlier", [0, 1])
def test_an_iterator_with_a_gap_does_not_commit(link, earlier):
    recorder, tensors = Recorder(fused()), checkpoint(FUSED, 1)
    for _ in range(earlier):
        sync(link, recorder, iter(checkpoint(FUSED).items()))
    with pytest.raises(weightsync.MismatchError, match="qk"):
        sync(link, recorder, iter(checkpoint({"q": (4, 5), "o": (5, 6)}).items()))
    assert link.consumer.dirty
    sync(link, recorder, iter(tensors.items()))
    assert_same(recorder.model.state_dict(), loaded(fused(), tensors))


def test_a_loader_may_take_longer_than_the_timeout(endpoint):
    def load_slowly(model, tensor):
        time.sleep(0 if tensor.is_meta else 3)
        model.w.copy_(tensor + 1)

    with Link(endpoint, {"timeout": 1}) as link:
        recorder = Recorder(Model({"w": (4,)}, {"w": load_slowly}))
        sync(link, recorder, {"w": torch.ones(4)})
    assert recorder.model.w.tolist() == [2] * 4


def test_a_model_needs_a_loader():
    with pytest.raises(weightsync.InvalidError, match="with a load_weights"):
        Recorder(torch.nn.Linear(2, 2))


def random_step(draw, shape):
    """A function that moves or selects a tensor's elements."""
    dim, other = draw.randrange(len(shape)), draw.randrange(len(shape))
    start = draw.randrange(shape[dim])
    factor = draw.choice([n for n in range(1, shape[dim] + 1) if shape[dim] % n == 0])
    dtype = draw.choice([torch.float32, torch.bfloat16])
    return draw.choice(
        [
            lambda t: t.transpose(dim, other),
            lambda t: t.narrow(dim, start, shape[dim] - start),
            lambda t: t.unflatten(dim, (factor, -1)) if t.ndim < 5 else t,
            lambda t: t.flatten(min(dim, other), max(dim, other)),
            lambda t: t.movedim(dim, 0)[(shape[dim] - 1) % 2 :: 2],
            lambda t: torch.cat(t.tensor_split([start], dim)[::-1], dim),
            lambda t: torch.cat([t, t], dim),
            lambda t: t.contiguous(),
            lambda t: t.to(dtype),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_loaders_are_replayed_or_loaded_exactly(link, seed):
    draw, replayed = random.Random(seed), 0
    for _ in range(40):
        shape = [draw.choice([1, 2, 3, 4, 6]) for _ in range(draw.randint(1, 3))]
        tensors, steps = checkpoint({"w": shape}, draw.randrange(1000)), []
        result = tensors["w"]
        for _ in range(draw.randint(0, 5)):
            steps.append(random_step(draw, result.shape))
            result = steps[-1](result)

        def rule(model, tensor, steps=steps):
            for step in steps:
                tensor = step(tensor)
            model.w.copy_(tensor)

        dtype = draw.choice([torch.float32, torch.bfloat16])
        model = Model({"w": result.shape}, {"w": rule}, dtype)
        replayed += sync(link, Recorder(model, spare="w"), tensors).loader_tensors == 0
        assert_same({"w": model.w}, {"w": result.to(dtype)})
    assert replayed > 25
