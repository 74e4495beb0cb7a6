"""The guide to Megatron, from its own text."""

import os

import pytest
import torch
from checkpoints import logits_of_transformers, random_checkpoint, small_config
from loading import load
from megatron_models import build
from ranks import on_ranks
from serving import PATIENCE, SYNCED, serve

from engine_guides import MODEL
from manual import Page

PROMPT = list(range(3, 43))


@pytest.mark.timeout(2 * PATIENCE)
def test_megatron(tmp_path):
    config = small_config("qwen3")
    config.save_pretrained(tmp_path / MODEL)
    versions = [random_checkpoint(config, seed) for seed in range(4)]

    def job():
        os.chdir(tmp_path)
        chunks, later = load(build(config, tp=2), versions[0]), iter(versions[1:])
        names = {"model": chunks, "train_step": lambda: load(chunks, next(later))}
        exec(page.program("train_megatron.py"), names)

    with serve(tmp_path / MODEL, *SYNCED, "--skip-tokenizer-init") as server:
        page = Page("docs/guides/megatron.md", {"http://127.0.0.1:8000": server.url})
        on_ranks(2, job)
        body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        answer = server.call("/v1/completions", body | {"return_tokens_as_token_ids": True})
    served = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][0])
    expected = logits_of_transformers(config, versions[3], PROMPT)[-1].log_softmax(-1).max()
    torch.testing.assert_close(served, expected, atol=1e-3, rtol=0)
