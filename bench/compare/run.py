"""Runs weightsync and its peers on the same tensors, and verifies each. See `make compare`."""

from __future__ import annotations

import argparse
import copy
import json
import sys
from pathlib import Path

import torch
from methods import weightsync_methods
from models import SHAPES
from peers import peer_methods
from results import table
from trial import Trainer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder for the table and the JSON")
    real_models = [name for name in SHAPES if name != "tiny"]
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=real_models)
    parser.add_argument("--updates", type=int, default=7, help="warm ones, for each method")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu has no peers"
    )
    arguments = parser.parse_args()
    if arguments.updates < 1:
        parser.error("--updates is at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    on_gpu = arguments.device == "cuda"
    methods = weightsync_methods(on_gpu) + (peer_methods() if on_gpu else [])
    trainer = Trainer(arguments.device, on_gpu, arguments.updates)
    models = []
    for name in arguments.models:
        model = trainer.take_model(SHAPES[name]) | {"rows": []}
        for method in sorted(methods, key=lambda method: method.layout):
            if name in method.models:
                row = trainer.measure(copy.copy(method))
                print(name, method.title, f"{row['warm_seconds'] * 1e3:.1f} ms", file=sys.stderr)
                model["rows"].append(row)
        models.append(model)
    trainer.close()

    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    results = {"device": device, "torch": torch.__version__, "models": models}
    print(table(results))
    (arguments.output / "compare.json").write_text(json.dumps(results, indent=1) + "\n")
    (arguments.output / "compare.md").write_text(table(results))


if __name__ == "__main__":
    main()
