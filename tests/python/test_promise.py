"""The names that scripts depend on. A release may add to these, but not remove or change one."""

import dataclasses
import inspect
import json
import operator
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

import weightsync
from support import PROGRAM, consumer_on

TARGET = (
    "target, *, only=None, strict=True, allow_missing=False, allow_unexpected=False, cast=False"
)
BATCHES = "*, only=None, borrow=False, framework=None"
HANDLE = {"setting": "key", "cancel": "", "close": "", "__enter__": ""}

# Each class with its methods' parameters; "" is the class or the function itself.
CALLS = {
    "Producer": HANDLE
    | {
        "": "endpoint=None, *, config=None, **settings",
        "publish": "weights=None, *, version, partial=False, consumers=None, transform=None,"
        " tensors=None, before_offer=None, wait=True",
        "status": "",
        "invite": "ids, *, awaited=True",
        "drop": "ids, reason",
        "register": "weights",
        "unregister": "",
        "release": "",
    },
    "Relay": HANDLE
    | {
        "": "upstream, endpoint=None, *, upstream_settings=None, config=None, **settings",
        "status": "",
        "take_reports": "",
        "serve_forever": "",
    },
    "Delivery": {"wait": "timeout=None"},
    "Consumer": HANDLE
    | {
        "": "endpoint=None, *, config=None, framework=None, **settings",
        "bind": TARGET,
        "poll": "timeout=None",
        "verify": "target",
        "release": "",
    },
    "Update": {
        "apply": TARGET,
        "load": f"callback, {BATCHES}",
        "batches": BATCHES,
        "begin": "",
        "hold": "seconds",
        "find_unused": "unused",
        "report_loader": "count, why",
        "commit": "",
        "abort": "reason='the consumer aborted the update'",
        "__enter__": "",
    },
    "Shard": {"": "tensor, global_shape, offset"},
    "TensorInfo": {"": "name, dtype, shape"},
    "Group": HANDLE
    | {
        "": "name=None, *, rank=None, world_size=None, config=None, **settings",
        "all_reduce": "tensor, op='sum', out=None",
        "all_gather": "tensor, dim=-1, out=None",
        "broadcast": "tensor, src=0",
        "barrier": "",
        "synchronize": "",
        "prepare": "device='cuda'",
        "shared_buffer": "nbytes, device='cpu'",
        "register": "tensor",
    },
    "SharedBuffer": {"tensor": "rank=None, *, framework=None", "free": ""},
    "layouts.source": {"": "name, shape"},
    "layouts.fuse": {"": "parts, dim=0"},
    "layouts.stack": {"": "parts"},
    "layouts.from_config": {
        "": "config, rank=0, world_size=1, *, trainer_experts=None, expert_parallel=False, "
        "vocab_multiple=64, fp8=None"
    },
    "layouts.Part": {
        "narrow": "dim, start, length",
        "split": "dim, rank, world_size, *, heads=None",
        "pad": "dim, multiple",
    },
    "layouts.Layout": {
        "": "parts, *, tied=None",
        "renamed": "rename",
        "with_fp8": "patterns",
        "allocate": "dtype, device=None",
        "bind": "engine, *, ignore=()",
        "items": "",
    },
    "layouts.Targets": {"items": ""},
}

ATTRIBUTES = {
    "Producer": "endpoint",
    "Relay": "endpoint version",
    "Delivery": "version done",
    "Report": """version tensors bytes wire_bytes seconds waiting_seconds planning_seconds
        copying_seconds committed staged busy failed""",
    "ConsumerReport": "name reason transport passed_over bytes why_full loader_tensors why_loader",
    "ConsumerStatus": "id name connection state version step error",
    "Consumer": "state version dirty transport",
    "Update": "version partial tensors",
    "Shard": "tensor global_shape offset",
    "TensorInfo": "name dtype shape",
    "Group": "rank world_size",
    "SharedBuffer": "nbytes pointers device",
    "Error": "report",
    "CorruptError": "names",
    "layouts.Part": "shape dtype names",
    "layouts.Layout": "shapes tied",
}

# By what catches them, besides weightsync.Error.
ERRORS = {
    Exception: """Cancelled Mismatch Peer Aborted Protocol Corrupt Resource Device Transport InUse
        Auth Unsupported Superseded""",
    ValueError: "Invalid Settings",
    MemoryError: "OutOfMemory",
    TimeoutError: "Timeout",
    weightsync.TimeoutError: "Pending",
}


def public(name):
    return operator.attrgetter(name)(weightsync)


def parameters_of(function):
    listed = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in listed if each.name != "self"]


@pytest.mark.parametrize(("owner", "method"), [(a, b) for a in CALLS for b in CALLS[a]])
def test_a_call_keeps_its_parameters_and_gains_only_optional_ones(owner, method):
    promised = parameters_of(eval(f"lambda {CALLS[owner][method]}: None"))
    found = parameters_of(public(f"{owner}.{method}".rstrip(".")))
    positional = [each for each in promised if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert found[: len(positional)] == positional
    assert [each for each in promised if each not in found] == []
    assert [each for each in found if each not in promised and each.default is each.empty] == []


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_a_class_keeps_its_attributes(owner):
    found = {*dir(public(owner)), *inspect.get_annotations(public(owner))}
    assert set(ATTRIBUTES[owner].split()) <= found


def test_each_error_is_caught_as_before():
    for base, names in ERRORS.items():
        for name in names.split():
            assert {base, weightsync.Error} <= set(public(f"{name}Error").__mro__), name


def test_nothing_else_looks_public():
    promised = {*CALLS, *ATTRIBUTES, *(f"{n}Error" for ns in ERRORS.values() for n in ns.split())}
    found = {*dir(weightsync), *(f"layouts.{name}" for name in dir(weightsync.layouts))}
    found = {name for name in found if not name.rpartition(".")[2].startswith("_")}
    assert found - {"layouts", "integrations", "metrics", "sources"} == promised
    assert isinstance(weightsync.__version__, str)


def test_the_json_of_produce_is_a_report(endpoint, tmp_path):
    save_file({"w": np.ones(3)}, tmp_path / "model.safetensors")
    command = [PROGRAM, "produce", "--model", tmp_path, "--endpoint", endpoint, "--json", "--watch"]
    with (
        consumer_on(endpoint, name="idle"),
        subprocess.Popen([*command, "--accept-timeout", "200ms"], stdout=subprocess.PIPE) as run,
    ):
        try:
            result = next(each for each in map(json.loads, run.stdout) if each["busy"])
        finally:
            run.kill()
    [busy] = result["busy"]
    assert (busy["name"], result["failed"], result["ok"]) == ("idle", [], False)
    assert {field.name for field in dataclasses.fields(weightsync.Report)} <= result.keys()
    assert {field.name for field in dataclasses.fields(weightsync.ConsumerReport)} == busy.keys()
