"""One case's results as text."""

from __future__ import annotations

from typing import Any

_HEADER = [
    "| Method | Worker, ms | Times the floor | First, ms | Whole, ms | Pause and resume, ms "
    "| Added, ms | PyTorch, MiB | Process, MiB |",
    "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
]


def _mebibytes(size: int | None) -> str:
    return "unknown" if size is None else f"{size / 2**20:,.0f}"


def _listed(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {each * 1e3:.1f}" for name, each in seconds.items())


def _line(row: dict[str, Any], floor: float) -> str:
    warm = row["warm"]
    cells = [
        row["method"],
        f"{warm['worker'] * 1e3:.1f}",
        f"{warm['worker'] / floor:.2f}",
        f"{row['first']['worker'] * 1e3:.0f}",
        *(f"{warm[key] * 1e3:.1f}" for key in ("whole", "pause_and_resume", "added")),
        *(_mebibytes(row[key]) for key in ("extra_torch_bytes", "extra_process_bytes")),
    ]
    return f"| {' | '.join(cells)} |"


def _details(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [f"{row['method']} FAILED: {row['error']}"]
    lines = [row["method"], f"  worker's calls, ms: {_listed(row['calls'])}"]
    if row["steps"]:
        lines += [
            f"  driver's steps, ms: {_listed(row['steps'])}",
            f"  in the first update: {_listed(row['first_steps'])}",
            f"  {row['transport']}; {row['loader_tensors']} tensors through the loader",
        ]
        lines[-1] += f": {row['why_loader']}" if row["why_loader"] else ""
    return lines


def table(case: dict[str, Any]) -> str:
    floor = case["floor_seconds"]
    title = (
        f"{case['title']}: {case['tensors']:,} tensors, {case['bytes'] / 1e9:.1f} GB, "
        f"floor {floor * 1e3:.2f} ms"
    )
    measured = [_line(row, floor) for row in case["rows"] if "error" not in row]
    details = [line for row in case["rows"] for line in _details(row)]
    return "\n".join([title, "", *_HEADER, *measured, "", *details, ""])


def profiles(case: dict[str, Any]) -> str:
    return "".join(
        f"{case['title']}; {row['method']}; in the {side}\n{text}"
        for row in case["rows"]
        for side, text in row.get("profiles", {}).items()
    )
