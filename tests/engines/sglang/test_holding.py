"""A server refuses requests for as long as it has no weights, however it was started."""

import subprocess
import sys
from pathlib import Path

import pytest
import requests
from serving import PATIENCE, serving

from engine_faults import assert_refuses_requests, assert_serves
from small_llama import greedy, small_model
from weightsync.integrations import EngineError

pytestmark = pytest.mark.timeout(2 * PATIENCE)


def test_after_its_warmups_a_release_and_an_update_of_its_own(tmp_path):
    model, tags = small_model(1), {"tags": ["weights"]}
    flags, launcher = ["--tp-size=1", "--warmups=small"], [Path(__file__).with_name("launch.py")]
    with serving(model.config, tmp_path, *flags, launcher=launcher) as server:
        assert_refuses_requests(server)
        server.name_version("dummy")
        server.generate()
        assert any(requests.get(f"{server.url}/ready", timeout=60).ok for _ in range(1000))
        server.call("/release_memory_occupation", tags)
        server.call("/resume_memory_occupation", tags)
        assert_refuses_requests(server)
        with server.drive() as driver:
            driver.update(model, version=1)
        assert_serves(server, model, 1)
        server.probe(server.readiness)
        small_model(2).save_pretrained(tmp_path / "other")
        other = {"model_path": str(tmp_path / "other"), "load_format": "auto"}
        server.call("/update_weights_from_disk", other)
        assert server.version() == "none"


def test_with_separate_prefill_and_decode(tmp_path):
    flags = ["--disaggregation-mode=decode", "--disaggregation-transfer-backend=fake"]
    # The default needs CUDA.
    flags.append("--disaggregation-decode-retraction-backup=none")
    body = {"input_ids": [7], "sampling_params": {"max_new_tokens": 2}}
    body |= {"bootstrap_host": "127.0.0.1", "bootstrap_room": 0}
    model = small_model(1)
    with serving(model.config, tmp_path, "--tp-size=1", *flags) as server:
        with pytest.raises(EngineError, match=r"gave 503.*does not have the trainer's weights"):
            server.call("/generate", body)
        with server.drive() as driver:
            driver.update(model, version=1)
        server.probe(server.readiness)
        assert server.version() == "1"


def test_with_several_tokenizer_workers(tmp_path):
    """The kernel chooses the worker for each request, so several are sent."""
    with serving(
        small_model(1).config, tmp_path, "--tp-size=1", "--tokenizer-worker-num=2"
    ) as server:
        for _ in range(10):
            assert_refuses_requests(server)
        with server.drive() as driver:
            for version in (1, 2, 3):
                driver.update(model := small_model(version), version=version)
                expected = greedy(model), str(version)
                assert [server.answer() for _ in range(10)] == [expected] * 10
        (tmp_path / "key").write_text(server.key)
        command = [sys.executable, "-m", "weightsync", "doctor", "--engine", server.url]
        said = subprocess.check_output([*command, "--api-key-file", tmp_path / "key"], text=True)
    assert ("may disagree on its version" in said, "it holds" in said) == (True, False), said
