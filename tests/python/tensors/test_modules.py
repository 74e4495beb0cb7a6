"""Modules and mappings: which tensors count, and what happens when they move between updates."""

import copy
import gc
import weakref
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightsync
from support import SMALL, assert_same, producer_on, weights_of


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8, bias=False)])
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.rand(4))
        self.register_buffer("cache", torch.rand(4), persistent=False)


@pytest.fixture(params=["passed", "registered"])
def send(request, link):
    """Gives what a consumer loads when the weights are published again."""
    registered = []

    def publish(weights):
        if request.param == "passed":
            return link.load(weights)
        if not registered:
            link.producer.register(weights)
            registered.append(True)
        return link.load()

    return publish


def test_a_module_is_written_in_place_with_its_persistent_buffers(link, device):
    trainer, worker = Model().to(device), Model().to(device)
    addresses = [tensor.data_ptr() for tensor in worker.state_dict().values()]
    cache = worker.cache.clone()
    report = link.apply(trainer, worker)
    assert_same(worker.state_dict(), trainer.state_dict())
    assert [tensor.data_ptr() for tensor in worker.state_dict().values()] == addresses
    assert torch.equal(worker.cache, cache)
    assert all(parameter.requires_grad for parameter in worker.parameters())
    total = sum(tensor.nbytes for tensor in trainer.state_dict().values())
    assert report.bytes == total - trainer.head.weight.nbytes


def test_a_consumer_may_want_only_the_second_of_two_tied_names(link):
    trainer, target = Model(), {"head.weight": torch.zeros(20, 8)}
    link.apply(trainer, target, only="head.weight")
    assert torch.equal(target["head.weight"], trainer.embed.weight)


def give_new_storage(model):
    model.layers[0].weight.data = torch.rand_like(model.layers[0].weight)


def transpose_in_place(model):
    model.layers[0].weight.data = model.layers[0].weight.data.t()


def reinterpret(model):
    model.table.data = model.table.view(torch.int32)


def replace_parameter(model):
    model.layers[0].bias = nn.Parameter(torch.rand_like(model.layers[0].bias))


def fill_absent_parameter(model):
    model.layers[1].bias = nn.Parameter(torch.rand_like(model.layers[0].bias))


def replace_buffer(model):
    model.table = torch.rand_like(model.table)


def make_buffer_persistent(model):
    model.register_buffer("cache", model.cache)


def replace_child(model):
    model.layers[1] = nn.Linear(8, 3, device=model.table.device)


def add_child(model):
    model.layers.append(nn.Linear(8, 3, device=model.table.device))


def remove_child(model):
    del model.layers[0]


def untie(model):
    model.head.weight = nn.Parameter(torch.rand_like(model.head.weight))


def convert(model):
    model.bfloat16()


def offload(model):
    model.layers.cpu()


def swap(model):
    torch.utils.swap_tensors(model.table, torch.rand_like(model.table))


CHANGES = [
    give_new_storage,
    transpose_in_place,
    reinterpret,
    replace_parameter,
    fill_absent_parameter,
    replace_buffer,
    make_buffer_persistent,
    replace_child,
    add_child,
    remove_child,
    untie,
    convert,
    offload,
    swap,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_published_module_is_noticed(send, device, change):
    model = Model().to(device)
    for _ in range(2):
        assert_same(send(model), model.state_dict())
    change(model)
    assert_same(send(model), model.state_dict())


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_target_is_noticed(link, device, change):
    trainer, worker = Model().to(device), Model().to(device)
    for _ in range(2):
        link.apply(trainer, worker)
    change(trainer)
    change(worker)
    link.apply(trainer, worker)
    assert_same(worker.state_dict(), trainer.state_dict())


def test_a_change_to_a_mapping_is_noticed(send, device):
    weights = weights_of(SMALL, 1, device)
    assert_same(send(weights), weights)
    weights.update(weights_of(SMALL, 2, device))
    assert_same(send(weights), weights)
    weights["renamed"] = weights.pop("steps")
    assert_same(send(weights), weights)


def test_a_repeat_update_reads_no_tensor_from_python(link, monkeypatch):
    trainer, worker = Model(), Model()
    link.apply(trainer, worker)
    admitted = []
    monkeypatch.setattr("weightsync._tensors.weights.admit", lambda *given: admitted.append(given))
    with torch.no_grad():
        trainer.train().embed.weight.add_(1)
    link.apply(trainer, worker.eval())
    link.apply(trainer.state_dict(keep_vars=True), worker.state_dict(keep_vars=True))
    assert admitted == []
    assert_same(worker.state_dict(), trainer.state_dict())


def test_neither_end_keeps_what_it_was_passed_alive(link):
    trainer, worker = Model(), Model()
    link.apply(trainer, worker)
    watched = [weakref.ref(x) for model in (trainer, worker) for x in (model, model.embed.weight)]
    del trainer, worker
    link.thread.submit(gc.collect).result()
    assert [reference() for reference in watched] == [None] * 4


@pytest.mark.parametrize(
    "transform", [None, lambda _, t: t, lambda _, t: 1 / 0], ids=["plain", "mapped", "raising"]
)
def test_a_failed_update_lets_its_weights_go_without_a_collection(endpoint, transform):
    weights = {"w": torch.ones(3)}
    watched = weakref.ref(weights["w"])
    gc.disable()
    try:
        with producer_on(endpoint, accept_timeout=0.01) as producer:
            with suppress(weightsync.TimeoutError, ZeroDivisionError):
                producer.publish(weights, version=1, transform=transform)
            del weights
            assert watched() is None
    finally:
        gc.enable()


def test_registered_memory_lives_until_it_is_unregistered(link):
    weights = {"w": torch.rand(100)}
    storage = weakref.ref(weights["w"].untyped_storage())
    link.producer.register(weights)
    weights["w"].data = torch.rand(100)
    assert storage() is not None
    link.producer.unregister()
    assert storage() is None
    with pytest.raises(weightsync.InvalidError, match="nothing to publish"):
        link.producer.publish(version=1)


def test_a_wrapper_that_renames_gives_the_names_of_its_state_dict(link):
    trainer, worker = Model(), Model()
    trainer.layers[0] = checkpoint_wrapper(trainer.layers[0])
    for _ in range(2):
        give_new_storage(trainer)
        link.apply(trainer, worker)
        assert_same(worker.state_dict(), trainer.state_dict())


def test_a_state_dict_that_is_replaced_on_the_instance_gives_the_names(send):
    model = Model()
    model.state_dict = lambda **options: model.layers.state_dict(prefix="adapter.", **options)
    for _ in range(2):
        give_new_storage(model)
        assert_same(send(model), model.state_dict())


class Doubling(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "doubled"] = 2 * self.weight


def test_what_a_module_computes_for_its_state_dict_is_sent_afresh(send):
    model = Doubling(3, 3)
    for _ in range(2):
        with torch.no_grad():
            model.weight.add_(1)
        assert_same(send(model), {"doubled": 2 * model.weight})


def test_a_target_whose_state_dict_is_a_copy_is_refused(link):
    _, update = link.offer(Doubling(3, 3))
    with pytest.raises(weightsync.InvalidError, match="gives a copy for 'doubled'"):
        update.apply(Doubling(3, 3))


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"not": "a tensor"}


def test_extra_state_is_left_out(link):
    model = WithExtraState(3, 3)
    assert list(link.load(model)) == ["weight", "bias"]
    model.register_state_dict_pre_hook(lambda *arguments: None)
    assert list(link.load(copy.copy(model))) == ["weight", "bias"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_scripted_module_works(link):
    trainer, worker = (torch.jit.script(nn.Sequential(nn.Linear(3, 3))) for _ in range(2))
    link.apply(trainer, worker)
    assert_same(worker.state_dict(), trainer.state_dict())


def add_hook(module, hook):
    module._register_state_dict_hook(lambda _, state, *rest: hook(state))


def add_pre_hook(module, hook):
    module.register_state_dict_pre_hook(lambda *rest: hook(dict(module.named_parameters())))


def replace_method(module, hook):
    def state_dict(*arguments, **options):
        state = nn.Module.state_dict(module, *arguments, **options)
        hook(state)
        return state

    module.state_dict = state_dict


@pytest.mark.parametrize("attach", [add_hook, add_pre_hook, replace_method])
def test_a_hook_is_noticed_whenever_it_is_added_or_starts_to_compute(link, attach):
    model = nn.Sequential(nn.Linear(3, 3)).requires_grad_(False)
    link.producer.register(model)
    link.load()
    values = []

    def hook(state):
        for name, tensor in state.items():
            state[name] = tensor.fill_(values[0]) if values else tensor

    attach(model[0], hook)
    link.load()
    values.append(7)
    assert link.load()["0.bias"].tolist() == [7] * 3
