"""Runs a guide's trainer against a real engine, with a tiny model in place of the one it names."""

import torch

import manual
from small_llama import PROMPT, small_model

# transformers prefers a folder of this name to the hub.
MODEL = "Qwen/Qwen3-0.6B"
TOLERANCE = 2e-4
_SEED = "import torch\ntorch.manual_seed(0)\n"
_END = "dist.destroy_process_group()"
_SAVE = f"""
expected = model(torch.tensor([{PROMPT}])).logits[0, -1].log_softmax(-1).detach()
if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
    torch.save(expected, "expected.pt")
"""


def save_model(folder):
    small_model(0).save_pretrained(folder / MODEL)
    return folder / MODEL


def train(page, title, folder, command=None):
    """Gives the trained model's log-probabilities of the token after PROMPT."""
    save_model(folder)
    program, end, _ = page.program(title).partition(_END)
    (folder / title).write_text(_SEED + program + _SAVE + end)
    manual.run(command or f"python {title}", folder)
    return torch.load(folder / "expected.pt")


def assert_is_trained(token, served, expected):
    """The engine's greedy token and its log-probability are not those of the checkpoint."""
    assert token == expected.argmax()
    assert abs(expected[token] - served) < TOLERANCE
    untrained = small_model(0)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
    assert abs(untrained[token] - served) > 10 * TOLERANCE
