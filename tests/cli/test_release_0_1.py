"""The programs in the README of release 0.1.0, and its settings files, which users have copied."""

import sys
from pathlib import Path

import pytest
from program import assert_holds, weights
from safetensors.torch import load_file

RELEASE = Path(__file__).with_name("release_0.1")
RUN_AND_SAVE = """
import runpy, sys
from safetensors.torch import save_file
save_file(runpy.run_path(sys.argv[1])["model"].state_dict(), sys.argv[2])
"""


def test_its_worker_ends_with_its_trainers_weights(start, tmp_path):
    trainer, worker = (
        start(
            *("-c", RUN_AND_SAVE, RELEASE / f"{name}.py", name),
            program=sys.executable,
            variables={"WEIGHTSYNC_TIMEOUT": "60"},
        )
        for name in ("trainer", "worker")
    )
    trainer.finish()
    assert worker.finish().output.splitlines() == [f"serving version {n}" for n in (1, 2, 3)]
    assert_holds(tmp_path / "worker", load_file(tmp_path / "trainer"))


@pytest.mark.parametrize("name", ["weightsync.yaml", "weightsync.ini"])
def test_its_settings_file_serves_both_sides(start, model, output, name):
    config = "--config", RELEASE / name
    assert "64MiB" in start("config", "--role", "producer", *config).finish().output
    consumer = start("consume", "--output", output, *config)
    start("produce", "--model", model, *config).finish()
    consumer.finish()
    assert_holds(output, weights(1))
