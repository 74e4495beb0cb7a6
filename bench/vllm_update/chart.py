"""Draws the README's chart from the results of run.py.

python bench/vllm_update/chart.py FOLDER/vllm_update.json docs/images/vllm-update.svg
"""

from __future__ import annotations

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

BLUE, GREY, LIGHT_GREY = "#1f6fb2", "#7b8794", "#cbd2d9"
# The methods that are drawn, by their names in the results.
METHODS = {"weightsync, registered": ("weightsync", BLUE), "vLLM's ipc": ("vLLM's own ipc", GREY)}
WIDTH, MARGIN, BARS_START, LONGEST_BAR = 760, 16, 140, 530
TITLE_HEIGHT, ROW_HEIGHT, CASE_HEIGHT = 44, 24, 112


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words, quote=False)}</text>'


def bars_of(case: dict[str, Any]) -> list[tuple[str, str, float]]:
    """The label, colour and seconds of each bar. There are none unless every method has a time."""
    times = {row["method"]: row["warm"]["worker"] for row in case["rows"] if "error" not in row}
    if not METHODS.keys() <= times.keys():
        return []
    bars = [(*look, times[method]) for method, look in METHODS.items()]
    return [("One plain copy", LIGHT_GREY, case["floor_seconds"]), *bars]


def draw_case(case: dict[str, Any], top: int) -> list[str]:
    bars = bars_of(case)
    longest = max(seconds for _, _, seconds in bars)
    title = f"{case['title']}: {case['tensors']:,} tensors, {case['bytes'] / 1e9:.1f} GB"
    shapes = [text(MARGIN, top + 16, title, 'font-weight="bold"')]
    for row, (label, colour, seconds) in enumerate(bars, 1):
        y, length = top + row * ROW_HEIGHT + 2, LONGEST_BAR * seconds / longest
        shapes += [
            text(BARS_START - 8, y + 14, label, 'text-anchor="end"'),
            f'<rect x="{BARS_START}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>',
            text(BARS_START + length + 6, y + 14, f"{seconds * 1e3:.1f} ms"),
        ]
    return shapes


def draw(results: dict[str, Any]) -> str:
    cases = [case for case in results["cases"] if bars_of(case)]
    if not cases:
        raise SystemExit(f"no case has a time for each of: {'; '.join(METHODS)}")
    height = TITLE_HEIGHT + CASE_HEIGHT * len(cases)
    title = f"One update in a worker of vLLM {results['vllm']}, on one {results['device']}"
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="14" '
        'fill="#1f2933">',
        # The page behind it may be dark.
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>',
        text(MARGIN, 28, title, 'font-size="16"'),
    ]
    for index, case in enumerate(cases):
        shapes += draw_case(case, TITLE_HEIGHT + index * CASE_HEIGHT)
    return "\n".join([*shapes, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="the vllm_update.json that run.py wrote")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    arguments.chart.write_text(draw(json.loads(arguments.results.read_text())))


if __name__ == "__main__":
    main()
