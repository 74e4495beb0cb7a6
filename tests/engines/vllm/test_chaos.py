"""Updates of three servers under load, while servers, relays and the trainer are killed."""

import os
import subprocess
import sys

import pytest


@pytest.mark.timeout(0)
def test_no_answer_names_a_version_that_did_not_compute_it_and_all_engines_catch_up(tmp_path):
    """The run needs a network of its own, and so a new process. Each of its waits has a limit."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-um", "chaos", tmp_path], env=variables, check=True)
