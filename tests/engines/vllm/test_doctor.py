"""The doctor, against a server that is set up well and against some that are not."""

import pytest
from serving import PATIENCE, SYNCED, Client, serve

from engine_doctor import *  # noqa: F403
from engine_doctor import examine
from engine_faults import assert_serves, mixture
from small_llama import small_model
from weightsync.integrations import EngineError

pytestmark = pytest.mark.timeout(3 * PATIENCE)

TWO_WORKERS = ["--tensor-parallel-size=2", "--enable-expert-parallel"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("mixture")
    mixture(0).config.save_pretrained(made)
    return made


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *SYNCED, *TWO_WORKERS, "--skip-tokenizer-init") as started:
        yield Client(started.url)


def test_a_server_that_reloads_layer_by_layer_passes_and_goes_on_serving(tmp_path):
    small_model(0).save_pretrained(tmp_path)
    with serve(tmp_path, *SYNCED, "--enable-lora", "--skip-tokenizer-init") as started:
        server = Client(started.url)
        with server.drive() as driver:
            for version in (1, 2):
                driver.update(small_model(version), version=version)
                assert examine(server.url, "--model", tmp_path)[:2] == ("names", True)
                assert_serves(server, small_model(version), version)


def test_experts_of_another_data_parallel_rank_are_not_called_unused(tmp_path):
    """On the CPU, such a server loads but cannot generate."""
    mixture(0).save_pretrained(tmp_path)
    flags = ["--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
    with serve(tmp_path, *SYNCED, *flags, "--skip-tokenizer-init") as server:
        _, passed, detail = examine(server.url, "--model", tmp_path)
    assert (passed, detail.endswith("rank 0 can tell")) == (True, True), detail


def test_a_url_with_v1_is_named(server):
    name, _, detail = examine(server.url + "/v1")
    assert (name, "without /v1" in detail) == ("reachable", True)


@pytest.mark.parametrize(
    ("check", "remedy", "flags", "variables"),
    [
        ("dev mode", "VLLM_SERVER_DEV_MODE=1", [], {"VLLM_SERVER_DEV_MODE": "0"}),
        # With two workers, a call that raised in them would spoil the later ones.
        ("plugin", "VLLM_PLUGINS", TWO_WORKERS, {"VLLM_PLUGINS": "eager"}),
        ("backend", "--weight-transfer-config", [], {}),
    ],
)
def test_what_a_server_lacks_is_named_and_it_goes_on_serving(
    folder, check, remedy, flags, variables
):
    flags = ["--load-format=dummy", "--skip-tokenizer-init", *flags]
    with serve(folder, *flags, **variables) as started:
        before = Client(started.url).generate()
        name, passed, detail = examine(started.url)
        assert (name, passed, remedy in detail) == (check, False, True), detail
        flag = remedy if check == "dev mode" else "--weight-transfer-config"
        with Client(started.url).drive() as driver, pytest.raises(EngineError, match=flag):
            driver.connect()
        assert Client(started.url).generate() == before
