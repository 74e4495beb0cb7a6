"""The guide to TRL, from its own text."""

import os
from functools import partial

import pytest
import trl
import trl_job
from serving import PATIENCE, serve

from engine_guides import MODEL
from manual import Page
from small_llama import small_model

pytestmark = pytest.mark.timeout(2 * PATIENCE)

GUIDE = "docs/guides/trl.md"
ON_CPU = {"use_cpu": True, "bf16": False, "vllm_max_model_length": 128}
# With this, an engine that missed a sync would be far from the trainer.
LARGE_STEPS = {"learning_rate": 2e-3, "logging_steps": 1}


def logs_of(program, folder, **options):
    os.chdir(folder)
    trl.GRPOConfig = partial(trl.GRPOConfig, **ON_CPU, **LARGE_STEPS, **options)
    names = {}
    exec(program, names)
    return trl_job.logs_of(names["trainer"])


def assert_engine_followed(logs):
    assert len(logs) == 3
    assert logs[0]["grad_norm"] > 0
    for row in logs:
        assert row["weightsync/seconds"] > 0
        assert row["sampling/sampling_logp_difference/max"] < trl_job.MATCHES


@pytest.fixture
def model(tmp_path):
    return trl_job.save_checkpoint(tmp_path / MODEL, small_model(0))


def test_with_vllm_inside_the_trainer(model, tmp_path):
    assert_engine_followed(*trl_job.run(1, logs_of, Page(GUIDE).program("grpo.py"), tmp_path))


def test_with_a_server(model, tmp_path):
    page = Page(GUIDE, {'vllm_mode="colocate"': 'vllm_mode="server"'})
    variables, (name, *flags) = page.command("vllm serve")
    with serve(model, f"--served-model-name={name}", *flags, **variables) as server:
        program = page.program("grpo.py")
        logs = trl_job.run(1, logs_of, program, tmp_path, vllm_server_base_url=server.url)
    assert_engine_followed(*logs)
