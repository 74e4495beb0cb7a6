"""The GRPO example, as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    # vLLM computes in bfloat16.
    assert max(gaps) < 0.05
