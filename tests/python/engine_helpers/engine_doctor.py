"""`weightsync doctor --engine`, as every real engine must answer it.

An engine's test module imports these tests. Its `server` is as for `engine_faults`, and also has a
`url` and a `key`, which may be None.
"""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import engine_faults as faults


def examine(url, *flags):
    """Gives the one check that fails, or else the last, as its name, its outcome and its text."""
    command = [sys.executable, "-m", "weightsync", "doctor", "--engine", url, "--json", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.stdout, result.stderr
    [engine] = json.loads(result.stdout)["engines"]
    assert result.returncode == (0 if engine["ok"] else 1)
    checks = [(name, each["ok"], each["detail"]) for name, each in engine["checks"].items()]
    return next((each for each in checks if each[1] is False), checks[-1])


@pytest.fixture
def examine_names(server, tmp_path):
    def examine_names(tensors, *flags):
        save_file(
            {name: each.clone() for name, each in tensors.items()}, tmp_path / "a.safetensors"
        )
        if server.key:
            (tmp_path / "key").write_text(server.key + "\n")
            flags += "--api-key-file", tmp_path / "key"
        name, passed, detail = examine(server.url, "--model", tmp_path, *flags)
        assert name == "names", detail
        return passed, detail

    return examine_names


def test_the_doctor_judges_names_as_a_driver_does_and_changes_nothing(server, examine_names):
    server.name_version("dummy")
    tensors, before = faults.checkpoint_of(faults.mixture(1)), (server.generate(), server.version())
    assert examine_names(tensors) == (True, f"all {len(tensors)} tensors would load")
    headed = tensors | {"v_head.weight": torch.zeros(1, 128)}
    for mistaken, words in [
        (
            faults.without(tensors, "experts.3.up_proj"),
            "lacks model.layers.1.mlp.experts.3.up_proj",
        ),
        (tensors | {"model.norm.weight": torch.zeros(64)}, "model.norm.weight"),
        (headed, "v_head.weight"),
    ]:
        passed, detail = examine_names(mistaken)
        assert (passed, words in detail) == (False, True), detail
    assert examine_names(headed, "--spare", "v_head.*")[0]
    passed, detail = examine_names(tensors, "--fp8", "*.o_proj.weight")
    assert (passed, "o_proj.weight_scale_inv" in detail) == (False, True), detail
    assert (server.generate(), server.version()) == before


def test_the_doctor_leaves_an_engine_to_its_trainer(server, examine_names):
    first, second = faults.mixture(1), faults.mixture(2)
    with server.drive() as driver:
        driver.update(first, version=1)
        workers = driver.producer.status()
        assert examine_names(faults.checkpoint_of(second))[0]
        assert not examine_names(faults.without(faults.checkpoint_of(second), "norm"))[0]
        faults.assert_serves(server, first, 1)
        assert driver.producer.status() == workers
        [engine] = driver.update(second, version=2).updated
    assert not {"connect", "check"} & engine.seconds.keys()
    faults.assert_serves(server, second, 2)
