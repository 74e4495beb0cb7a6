"""vLLM runs on the CPU as it does in the GRPO example, with only loopback for a network."""

import importlib
import os
import sys
from pathlib import Path

import pytest

import loopback

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]

loopback.isolate()
os.environ.update(CUDA_VISIBLE_DEVICES="-1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
_users_variables = dict(os.environ)
# The process that jobs are forked from finds its modules only by this variable.
_paths = [os.getenv("PYTHONPATH"), str(HERE), str(ROOT / "tests/python/engine_helpers")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
sys.path.append(str(ROOT / "examples/grpo"))
importlib.import_module("on_cpu").set_up()


@pytest.fixture
def users_variables():
    """The environment without what makes vLLM run on the CPU."""
    return _users_variables


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from trl_job import save_checkpoint

    from small_llama import small_model

    return save_checkpoint(tmp_path_factory.mktemp("model"), small_model(0))


@pytest.fixture(scope="session")
def server(checkpoint):
    """It starts with dummy weights."""
    from serving import SYNCED, serve

    flags = ["--served-model-name", checkpoint, "--max-num-seqs=16"]
    with serve(checkpoint, *SYNCED, *flags, "--logprobs-mode=processed_logprobs") as started:
        # The tests compare its answers before a sync too.
        started.call("/update_weight_version", {"new_version": "dummy"})
        yield started
