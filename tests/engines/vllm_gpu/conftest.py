"""A test names its setup with `@pytest.mark.parametrize("name", ...)`, and gets it in fixtures."""

import os
import sys
from pathlib import Path

import pytest
import torch

# The benchmark starts its servers and looks inside them in the same way.
_bench = Path(__file__).resolve().parents[3] / "bench"
sys.path += [str(_bench / "vllm_update"), str(_bench / "compare")]
pytest.register_assert_rewrite("state")


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        if os.environ.get("WEIGHTSYNC_REQUIRE_GPU") == "1":
            pytest.fail("WEIGHTSYNC_REQUIRE_GPU is set, but PyTorch sees no GPU")
        pytest.skip("there is no GPU")


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    from fleet import Fleet

    fleet = Fleet(tmp_path_factory.mktemp("servers"))
    try:
        for item in request.session.items:
            if "fleet" in item.fixturenames:
                fleet.prepare(item.callspec.params["name"])
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def server(fleet, name):
    server = fleet.server(name)
    yield server
    # pytest shows it if the test failed.
    print(server.log_tail(30))


@pytest.fixture
def cold(fleet, name):
    return fleet.cold(name)
