"""The kinds of tensor that are taken, and those that are refused."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import weightsync
from support import PATIENCE, SMALL, assert_same, weights_of
from weightsync import _native
from weightsync._tensors.values import torch_dtypes

FORMS = [dict, lambda weights: iter(weights.items())]
each_form = pytest.mark.parametrize("form", FORMS, ids=["mapping", "iterator"])


class Foreign:
    """An array of some other framework, which speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldForeign(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


class Tagged(torch.nn.Parameter):
    pass


@each_form
def test_unusual_views_are_sent_by_value(link, device, form):
    base = torch.rand(6, 4, device=device)
    complex_values = torch.view_as_complex(base.view(6, 2, 2))
    weights = {
        "parameter": Tagged(base.clone()),
        "computed": base.clone().requires_grad_() * 2,
        "expanded": base[:, :1].expand(6, 5),
        "diagonal": base.diagonal(),
        "conjugated": complex_values.conj(),
        "negated": complex_values.conj().imag,
        "channels last": base.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "on the host": base.cpu() + 1,
        "naïve 名前 %s\n": base + 2,
    }
    # PyTorch's own copy of a strided, negated view from a GPU to the host loses the sign.
    assert_same(link.load(form(weights)), weights | {"negated": -base[:, 1::2]})


def test_the_result_of_a_functional_collective_is_waited_for(link):
    values = torch.rand(5)
    assert_same(link.load({"w": AsyncCollectiveTensor(values)}), {"w": values})


def test_conjugating_a_tensor_between_updates_is_noticed(link):
    values = torch.rand(4, dtype=torch.complex64)
    for weights in [{"w": values}, {"w": values.conj()}, {"w": values}]:
        assert_same(link.load(weights), weights)


@each_form
def test_a_negated_view_in_a_tensors_place_is_noticed(link, form):
    values = torch.rand(4)
    for weights in [{"w": values}, {"w": torch._neg_view(values)}]:
        assert_same(link.load(form(weights)), weights)


def test_a_pytorch_without_the_exchange_table_is_read_by_its_methods(link, device):
    numbers = {dtype: number for number, dtype in torch_dtypes().items()}
    _native.use_torch(torch.Tensor, torch.nn.Parameter, numbers, None, torch.empty(0), 1)
    try:
        spec = SMALL | {"t": (torch.float8_e4m3fn, (5, 6), "transposed")}
        weights, target = weights_of(spec, 1, device), weights_of(spec, 0, device)
        link.apply(weights, target)
        assert_same(target, weights)
    finally:
        torch_dtypes.cache_clear()
        torch_dtypes()


@each_form
@pytest.mark.parametrize("borrow", [False, True])
def test_numpy_arrays_go_both_ways(link, form, borrow):
    base = np.arange(60, dtype=np.float32).reshape(6, 10)
    arrays = {
        "reversed": base[::-1, ::-3],
        "fortran": np.asfortranarray(base.astype(np.int16)),
        "bfloat16": base.astype(ml_dtypes.bfloat16),
        "fp8": base.astype(ml_dtypes.float8_e4m3fn),
        "read-only": np.broadcast_to(base[0], (3, 10)),
        "scalar": np.float64(2.5),
        "empty": np.zeros((0, 3), bool),
    }
    received = {}

    def copy(batch):
        for name, array in batch:
            assert array.size == 0 or array.flags.writeable != borrow
            received[name] = array.copy()

    sent, update = link.offer(form(arrays))
    update.load(copy, framework="numpy", borrow=borrow)
    sent.result(PATIENCE)
    assert list(received) == list(arrays)
    for name, array in arrays.items():
        assert (received[name].dtype, received[name].shape) == (array.dtype, array.shape)
        assert received[name].tobytes() == array.tobytes()


def test_a_tensor_is_applied_to_a_numpy_array(link, device):
    tensor, array = torch.rand(4, 6, device=device), np.zeros((6, 4), np.float32).T
    link.apply({"w": tensor}, {"w": array})
    np.testing.assert_array_equal(array, tensor.cpu().numpy())


def test_a_dtype_that_numpy_lacks_says_what_to_install(link, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    monkeypatch.delitem(np.sctypeDict, "float8_e5m2")
    sent, update = link.offer({"w": torch.zeros(2, dtype=torch.float8_e5m2)})
    with pytest.raises(weightsync.UnsupportedError, match=r"'w' is float8_e5m2.*ml_dtypes"):
        update.load(print, framework="numpy")
    assert "ml_dtypes" in str(sent.exception(PATIENCE))


@each_form
@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
def test_dlpack_arrays_are_sent_and_written(link, device, form, wrap):
    spec = SMALL | {"stepped": (torch.float32, (9, 9), "stepped")}
    target = weights_of(spec, 0, device)
    for version in (1, 2):
        weights = weights_of(spec, version, device)
        foreign = {name: wrap(tensor) for name, tensor in weights.items()}
        link.apply(form(foreign), {name: wrap(tensor) for name, tensor in target.items()})
        assert_same(target, weights)


def freed():
    tensor = torch.rand(10)
    view = tensor[4:]
    tensor.untyped_storage().resize_(0)
    return view


def fake():
    with FakeTensorMode():
        return torch.rand(3)


REFUSED = {
    "meta device": lambda: torch.empty(3, device="meta"),
    "needs 40 bytes of storage, but has 0": freed,
    "FakeTensor, which has no real storage": fake,
    "no storage yet": torch.nn.UninitializedParameter,
    "no plain storage": lambda: torch.eye(3).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "is a list, not": lambda: [1.0, 2.0],
    "is a NoneType, not": lambda: None,
    "dtype that is not supported": lambda: torch.zeros(2, dtype=torch.complex128),
    "dtype >f4": lambda: np.zeros(2, ">f4"),
    "dtype object": lambda: np.zeros(2, object),
    "17 dimensions": lambda: torch.zeros([1] * 17),
    "not a whole number of elements": lambda: np.zeros(3, "u1,f4")["f1"],
    "could not be exported": lambda: Foreign(torch.rand(2, requires_grad=True)),
}


@each_form
@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_bad_tensor_is_named_with_its_cause(link, form, cause):
    link.load({"good": torch.ones(1)})
    with pytest.raises(weightsync.InvalidError, match=f"'bad'.*{cause}"):
        link.producer.publish(form({"bad": REFUSED[cause]()}), version=1)
    assert list(link.load({"good": torch.ones(1)})) == ["good"]


def test_storage_that_is_freed_after_registering_is_noticed(link, device):
    weights = {"w": torch.rand(10, device=device)[2:]}
    link.producer.register(weights)
    link.load()
    weights["w"].untyped_storage().resize_(0)
    with pytest.raises(weightsync.InvalidError, match="was it freed"):
        link.producer.publish(version=2)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (np.broadcast_to(np.zeros(4, np.float32), (4,)), "read-only"),
        (torch.zeros(1).expand(4), "share an address"),
        (torch.empty(4, device="meta"), "meta device"),
        (torch.zeros(4, dtype=torch.complex64).conj().imag, "negated view"),
        (np.float32(0), "NumPy scalar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_target_that_cannot_be_written_is_refused_on_both_sides(link, target, cause):
    sent, update = link.offer({"w": torch.ones(4)})
    with pytest.raises(weightsync.InvalidError, match=cause):
        update.apply({"w": target})
    assert cause in sent.exception(PATIENCE).report.failed[0].reason
    assert link.consumer.state == "empty"


@pytest.mark.parametrize("name", [3, None, b"w", "a\0b", "\ud800"], ids=ascii)
def test_a_bad_name_is_refused(link, name):
    with pytest.raises(weightsync.InvalidError, match="name must be a str"):
        link.producer.publish({name: torch.ones(1)}, version=1)


def _swap(weights):
    torch.utils.swap_tensors(weights["w"], weights["w"] + 1)


def _give_other_data(weights):
    weights["w"].data = weights["w"] + 1


def _rename(weights):
    weights["v"] = weights.pop("w")


@pytest.mark.parametrize(
    "change",
    [
        _swap,
        _give_other_data,
        _rename,
        lambda weights: weights["w"].t_(),
        lambda weights: weights["w"].unsqueeze_(0),
        lambda weights: weights["w"].as_strided_((4, 4), (4, 1), 16),
        lambda weights: setattr(weights["w"], "data", weights["w"].view(torch.int32)),
        lambda weights: weights.update(w=weights["w"].t()),
    ],
)
@pytest.mark.parametrize("is_registered", [False, True])
def test_any_change_to_a_tensors_metadata_is_noticed(link, device, change, is_registered):
    weights = {"w": torch.arange(32.0, device=device)[:16].view(4, 4).detach()}
    if is_registered:
        link.producer.register(weights)
    for _ in range(2):
        assert_same(link.load(None if is_registered else weights), weights)
    change(weights)
    assert_same(link.load(None if is_registered else weights), weights)
