"""The guide to SGLang, from its own text."""

import pytest
import serving

from engine_guides import MODEL, assert_is_trained, train
from manual import Page
from small_llama import PROMPT, small_model

pytestmark = pytest.mark.timeout(2 * serving.PATIENCE)

PORT = 30010


def test_sglang(tmp_path, monkeypatch):
    changes = {"$ADMIN_KEY": serving.KEY, ":30000": f":{PORT}", f"--model-path {MODEL}": ""}
    _, flags = Page("docs/guides/sglang.md", changes).command("sglang serve")
    # Only the page may name the loader and the key.
    ours = ("--custom-weight-loader", serving.LOADER, "--admin-api-key", "--tp-size")
    for_cpu = [flag for flag in serving.FLAGS if not flag.startswith(ours)]
    monkeypatch.setattr(serving, "FLAGS", for_cpu)
    monkeypatch.setenv("ADMIN_KEY", serving.KEY)

    with serving.serving(small_model(0).config, tmp_path, *flags, port=PORT) as server:
        page = Page("docs/guides/sglang.md", {":30000": f":{PORT}"})
        expected = train(page, "train.py", tmp_path)
        body = {"input_ids": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 1}}
        facts = server.call("/generate", body | {"return_logprob": True})["meta_info"]
    ((served, token, _),) = facts["output_token_logprobs"]
    assert_is_trained(token, served, expected)
    assert facts["weight_version"] == "3"
