import os
import subprocess

import pytest
from agents import Fleet
from namespaces import Network


@pytest.fixture
def fleet(tmp_path):
    agents = Fleet(tmp_path)
    yield agents
    agents.close()


@pytest.fixture
def network():
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    made = Network()
    try:
        try:
            made.build(3)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces with unshare, nsenter and ip: {error}")
        yield made
    finally:
        made.close()
