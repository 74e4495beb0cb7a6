"""The RL example, with its real pretrained model."""

import re

from support import ROOT, run_python

STEPS = 5


def test_workers_follow_the_trainer_and_the_reward_rises(device):
    output = run_python(ROOT / "examples/rl/train.py", "--steps", STEPS, "--device", device)
    rows = re.findall(r"version (\d+): reward ([\d.]+);.* 2 workers match weights (\w+)", output)
    versions, rewards, hashes = zip(*rows, strict=True)
    assert list(map(int, versions)) == list(range(STEPS + 1))
    assert len(set(hashes)) == STEPS + 1
    assert float(rewards[-1]) > float(rewards[0]) + 0.05
