"""The RL example, with its real pretrained model, and with deltas."""

import re

from sharding import model_of
from support import ROOT, run_python

STEPS = 5


def test_workers_follow_the_trainer_and_the_reward_rises(device):
    output = run_python(ROOT / "examples/rl/train.py", "--steps", STEPS, "--device", device)
    rows = re.findall(r"version (\d+): reward ([\d.]+);.* 2 workers match weights (\w+)", output)
    versions, rewards, hashes = zip(*rows, strict=True)
    assert list(map(int, versions)) == list(range(STEPS + 1))
    assert len(set(hashes)) == STEPS + 1
    assert float(rewards[-1]) > float(rewards[0]) + 0.05


def save_small_model(folder):
    """It says digits and letters at random. The pretrained one is slow in bfloat16 on a CPU."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = model_of("llama", vocab_size=len(tokenizer))
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("0123456789abcdefghij"))] *= 30
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def test_a_bfloat16_worker_follows_the_trainer_by_deltas(device, tmp_path):
    save_small_model(tmp_path)
    flags = ["--delta", "--workers", 1, "--samples", 2, "--steps", 3, "--device", device]
    output = run_python(ROOT / "examples/rl/train.py", "--model", tmp_path, *flags)
    rows = re.findall(r"([\d.]+) of (\d+) MB over tcp.* match weights (\w+)", output)
    assert len({weights for _, _, weights in rows}) == 4
    assert all(float(sent) < int(size) / 4 for sent, size, _ in rows[1:])
