"""A server with a worker extension refuses requests for as long as it has no weights."""

import pytest
from serving import PATIENCE, SYNCED, Client, serve

from engine_faults import assert_refuses_requests, assert_serves
from small_llama import small_model

pytestmark = pytest.mark.timeout(3 * PATIENCE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small_model(0).config.save_pretrained(folder)
    flags = ["--skip-tokenizer-init", "--worker-extension-cls=extension.Extension"]
    with serve(folder, *SYNCED, *flags) as started:
        yield Client(started.url)


def test_a_dummy_start_answers_once_its_extension_may_have_loaded_weights(server):
    server.server.call("/collective_rpc", {"method": "check_health"})
    assert_refuses_requests(server)
    server.server.call("/collective_rpc", {"method": "load_in_its_own_way"})
    server.generate()
    server.probe(server.readiness)


def test_weights_that_a_sleep_has_discarded_are_not_served(server):
    model = small_model(1)
    with server.drive() as driver:
        driver.update(model, version=1)
        server.server.call("/sleep?level=1")
        server.server.call("/wake_up")
        assert_serves(server, model, 1)
        server.server.call("/sleep?level=2")
        server.server.call("/wake_up")
        assert_refuses_requests(server)
        driver.update(model, version=2)
    assert_serves(server, model, 2)


def test_vllms_own_reload_takes_the_version_away(tmp_path):
    model = small_model(2)
    model.save_pretrained(tmp_path)
    with serve(tmp_path, *SYNCED, "--load-format=auto", "--skip-tokenizer-init") as started:
        server = Client(started.url)
        with server.drive() as driver:
            driver.update(small_model(1), version=1)
        server.server.call("/collective_rpc", {"method": "reload_weights"})
        assert_serves(server, model, "none")
