"""The conftest.py of the folder above hides the GPU, so run these with --confcutdir."""

import sys
from pathlib import Path

import pytest

_here = Path(__file__).resolve().parent
sys.path += [str(_here.parent), str(_here.parents[3] / "bench" / "vllm_update")]
pytest.register_assert_rewrite("training")
