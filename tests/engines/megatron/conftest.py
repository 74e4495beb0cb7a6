"""Sets the process up as vLLM's tests do, which hides any GPU."""

import runpy
from pathlib import Path

import pytest

pytest.register_assert_rewrite("ranks", "training")

# It holds a temporary folder, which must last as long as the tests.
_vllm = runpy.run_path(str(Path(__file__).parents[1] / "vllm" / "conftest.py"))
endpoint = _vllm["endpoint"]

collect_ignore = ["gpu"]
