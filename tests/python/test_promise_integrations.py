"""The adapters' names that scripts depend on. verl's are pinned where verl is installed."""

import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest
from test_promise import parameters_of

import weightsync
from weightsync import integrations

ENGINE = "url, *, name=None, headers=None, relay=None"

# By module, each class with its methods' parameters; "" is the class or the function itself.
CALLS = {
    "": {
        "Driver": {
            "": "engines, endpoint=None, *, deadlines=None, required=None, engine_settings=None, "
            "config=None, **settings",
            "update": "weights=None, *, version, **options",
            "register": "weights",
            "unregister": "",
            "connect": "",
            "pause": "",
            "transfer": "weights=None, *, version, **options",
            "resume": "",
            "close": "",
            "__enter__": "",
        },
        "Deadlines": {
            "": "connect=60, pause=60, transfer=600, finish=120, reset_cache=30, set_version=30, "
            "resume=30"
        },
        "Deadline": {"": "seconds", "left": "", "missed": ""},
        "Engine": {
            "": ENGINE,
            "request": "path, deadline, body=None, method='POST'",
            "connect": "settings, deadline",
            "check": "version, deadline",
            "cancel": "deadline",
            "pause": "deadline",
            "transfer": "version, deadline",
            "finish": "deadline",
            "reset_cache": "deadline",
            "set_version": "version, deadline",
            "resume": "deadline",
        },
        "DriverReport": {},
        "EngineReport": {},
        "EngineError": {},
        "PendingUpdate": {"wait": "timeout=None"},
    },
    ".vllm": {"Vllm": {"": f"{ENGINE}, pause_mode='abort', workers=None"}, "register": {"": ""}},
    ".sglang": {
        "Sglang": {"": f"{ENGINE}, pause_mode='abort', unpack_experts=False"},
        "load": {"": "model, named_tensors"},
        "register": {"": ""},
    },
    ".trl": {
        "attach": {"": "trainer, endpoint=None, **options"},
        "WeightTransfer": {
            "": "trainer, endpoint=None, *, engines=None, deadlines=None, **options",
            "init_weight_transfer": "",
            "pause": "",
            "send_weights": "iterator",
            "resume": "",
            "destroy": "",
        },
    },
}


def module_of(suffix):
    return importlib.import_module(integrations.__name__ + suffix)


def assert_keeps_parameters(function, text):
    promised, found = parameters_of(eval(f"lambda {text}: None")), parameters_of(function)
    positional = [each for each in promised if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert found[: len(positional)] == positional, function
    assert [each for each in found if each in promised or each.default is each.empty] == promised


@pytest.mark.parametrize("suffix", CALLS)
def test_a_module_exports_these_names_and_their_calls_keep_their_parameters(suffix):
    module = module_of(suffix)
    assert sorted(module.__all__) == sorted(CALLS[suffix])
    for name, methods in CALLS[suffix].items():
        owner = getattr(module, name)
        for method, promised in methods.items():
            assert_keeps_parameters(getattr(owner, method) if method else owner, promised)


def test_no_other_module_looks_public():
    found = {each.name for each in pkgutil.iter_modules(integrations.__path__)}
    assert {name for name in found if not name.startswith("_")} == {"sglang", "trl", "verl", "vllm"}


def test_a_subclass_of_engine_needs_no_further_step():
    steps = {"connect", "pause", "transfer", "reset_cache", "resume"}
    assert integrations.Engine.__abstractmethods__ <= steps


def test_objects_keep_their_attributes(endpoint):
    def fields_of(kind):
        return {field.name for field in dataclasses.fields(kind)}

    engine = module_of(".vllm").Vllm("http://127.0.0.1:1")
    transfer = module_of(".trl").WeightTransfer(None, endpoint, engines=[engine])
    with transfer.driver as driver:
        for found, promised in [
            (dir(engine), "name url"),
            (dir(driver), "engines deadlines producer"),
            (dir(transfer), "driver report"),
            (dir(integrations.Deadline(1)), "seconds"),
            (inspect.get_annotations(integrations.EngineError), "status engines"),
            (fields_of(integrations.DriverReport), "version stall_seconds transfer updated failed"),
            (fields_of(integrations.EngineReport), "name step reason pause_seconds seconds"),
        ]:
            assert set(promised.split()) <= set(found)
    assert issubclass(integrations.EngineError, weightsync.PeerError)


def test_a_trainer_imports_no_engine_and_no_framework():
    """TRL's adapter prepares TRL, if that is installed."""
    modules = [integrations.__name__ + suffix for suffix in CALLS if suffix != ".trl"]
    code = f"import sys, {', '.join(modules)}\n"
    code += "assert not {'vllm', 'sglang', 'trl', 'verl', 'ray', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
