"""The GRPO example, as a user runs it."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import manual

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/grpo/train.py"
STEPS = 8


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("flags", [[], ["--server"]], ids=["colocated", "server"])
def test_vllm_follows_the_trainer_and_the_reward_rises(flags, users_variables):
    command = [sys.executable, EXAMPLE, f"--steps={STEPS}", *flags]
    output = subprocess.check_output(command, env=users_variables, text=True)
    rows = re.findall(r"step \d+: reward ([\d.]+); synced 1.4 MB .* gap ([\d.]+)", output)
    rewards, gaps = ([float(text) for text in column] for column in zip(*rows, strict=True))
    assert len(rewards) == STEPS
    assert rewards[-1] > rewards[0] + 0.2
    assert max(gaps) < 0.001


@pytest.mark.timeout(1800)
def test_on_cpu_stands_in_for_vllm_in_the_guide(users_variables, tmp_path):
    import tiny_model
    from server import is_listening

    port = manual.free_port()
    changes = {"Qwen/Qwen3-0.6B": tiny_model.save(str(tmp_path / "model")), ":8000": f":{port}"}
    page = manual.Page("docs/guides/vllm.md", changes)
    variables, arguments = page.command("vllm serve")
    command = [sys.executable, EXAMPLE.with_name("on_cpu.py"), "serve", *arguments]
    command += ["--max-model-len", "1024", f"--port={port}"]
    with subprocess.Popen(command, env=users_variables | variables) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.5)
            said = manual.run(page.block("weightsync doctor"), tmp_path)
        finally:
            server.terminate()
    assert "it holds the weights that it started with" in said
