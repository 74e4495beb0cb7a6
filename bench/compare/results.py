"""The results of a run as a table and as a chart."""

from __future__ import annotations

from pathlib import Path
from typing import Any

Results = dict[str, Any]
VARIANTS = ("no digest", "transposed", "float32", "2 GiB", "expandable")
"""Rows with one of these in their title are left out of the chart."""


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


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    models = results["models"][:2]
    figure = Figure(figsize=(8.5, 0.5 + 2.1 * len(models)), layout="constrained")
    for model, (axes,) in zip(models, figure.subplots(len(models), squeeze=False), strict=True):
        floor = model["floor_seconds"] * 1e3
        times = {
            row["method"]: row["warm_seconds"] * 1e3
            for row in sorted(model["rows"], key=lambda row: -row["warm_seconds"])
            if not any(variant in row["method"] for variant in VARIANTS)
        }
        colours = ["#1f6fb2" if name.startswith("weightsync") else "#9aa3ab" for name in times]
        bars = axes.barh(list(times), list(times.values()), color=colours)
        axes.bar_label(bars, [f"{time:.1f} ms" for time in times.values()], padding=4)
        axes.axvline(floor, color="black", linestyle=":", linewidth=1)
        axes.set_title(f"{model['model']}; dotted: one plain copy, {floor:.1f} ms", loc="left")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"One warm update between two processes, {results['device']}")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
