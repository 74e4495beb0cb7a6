"""Staging and healing, with two tensor-parallel workers."""

from contextlib import ExitStack

import pytest
from serving import PATIENCE, Client, serving

from engine_faults import assert_serves, checkpoint_of, mixture
from engine_staging import *  # noqa: F403
from engine_staging import ATOMIC

pytestmark = pytest.mark.timeout(2 * PATIENCE)


class RestartingClient(Client):
    keeps_requests = "retract"

    def __init__(self, folder, running):
        super().__init__()
        self._folder, self._running = folder, running
        self.restart()

    def restart(self):
        self._running.close()
        self._running.enter_context(serving(mixture(0).config, self._folder))
        # It must be healthy though it refuses requests.
        self.call("/health", method="GET")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ExitStack() as running:
        yield RestartingClient(tmp_path_factory.mktemp("model"), running)


def test_partial_updates_are_staged_between_full_ones(server):
    model, other = mixture(20), checkpoint_of(mixture(21))
    with server.drive(**ATOMIC) as driver:
        driver.update(model, version=1)
        for version, part in enumerate(["lm_head", "layers.1.self_attn.k_proj", "lm_head"], 2):
            some = {name: version * each for name, each in other.items() if part in name}
            driver.update(some, version=version, partial=True)
            model.load_state_dict(some, strict=False)
            assert_serves(server, model, version)
        report = driver.update(other, version=5).transfer
    assert_serves(server, mixture(21), 5)
    assert all(each.bytes < 0.6 * report.bytes for each in report.staged)
