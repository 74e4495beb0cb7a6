"""The README's trainer and worker, as printed."""

import re
from concurrent.futures import ThreadPoolExecutor

import torch

from support import ROOT, assert_same, run_python

RUN_AND_SAVE = """
import runpy, sys, torch
torch.save(runpy.run_path(sys.argv[1])["model"].state_dict(), sys.argv[1] + ".pt")
"""


def test_the_worker_ends_with_the_trainers_weights(tmp_path, endpoint):
    section = (ROOT / "README.md").read_text().split("## From Python")[1].split("\n## ")[0]
    programs = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    paths = [tmp_path / "trainer.py", tmp_path / "worker.py"]
    for path, program in zip(paths, programs, strict=True):
        path.write_text(program)

    variables = {"WEIGHTSYNC_ENDPOINT": endpoint, "WEIGHTSYNC_TIMEOUT": "60"}
    with ThreadPoolExecutor() as threads:
        _, output = threads.map(lambda p: run_python("-c", RUN_AND_SAVE, p, **variables), paths)

    assert output.splitlines() == [f"serving version {version}" for version in (1, 2, 3)]
    trainer, worker = (torch.load(f"{path}.pt") for path in paths)
    assert_same(worker, trainer)
