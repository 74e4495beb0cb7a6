"""The results of a run as a table."""

from __future__ import annotations

from typing import Any

Results = dict[str, Any]


def table(results: Results) -> str:
    lines = [f"{results['device']}, PyTorch {results['torch']}"]
    for model in results["models"]:
        floor = model["floor_seconds"]
        lines += [
            "",
            f"{model['model']}: {model['tensors']:,} tensors, {model['bytes'] / 1e9:.1f} GB, "
            f"floor {floor * 1e3:.2f} ms",
            "",
            "| Method | Warm, ms | Times the floor | First, ms | Extra GPU memory, MiB |",
            "|---|--:|--:|--:|--:|",
        ]
        lines += [
            f"| {row['method']} | {row['warm_seconds'] * 1e3:.1f} "
            f"| {row['warm_seconds'] / floor:.2f} | {row['first_seconds'] * 1e3:.0f} "
            f"| {row['extra_gpu_bytes'] / 2**20:,.0f} |"
            for row in model["rows"]
        ]
    return "\n".join(lines) + "\n"
