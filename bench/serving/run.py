"""Measures what an update costs a real vLLM that keeps serving, and what it costs the trainer.

One server with the shapes of Qwen3-0.6B answers a steady load of requests, and is paused in `keep`
mode. It takes updates in place and staged, with no network and behind a paced link on loopback. The
trainer's stall is taken on the shapes of Qwen3-8B, which needs 70 GB. All weights are verified.
"""

from __future__ import annotations

import argparse
import json
import runpy
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

_STARTED = time.monotonic()
_ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(_ROOT / "bench/vllm_update"), str(_ROOT / "bench/compare")]

if TYPE_CHECKING:
    from models import Shape
    from pauses import Case

_LOCAL_UPDATES = 9
# As long as rollouts, so that nearly every step of the engine is a short one that only decodes.
_LONGEST_ANSWER, _LONGEST_ANSWER_ON_CPU = 640, 64
_QUIET_SECONDS = 4
# No request that counts toward the usual throughput may have met a pause.
_MARGIN_SECONDS = 2
_GPU_FLAGS = [f"--kv-cache-memory-bytes={2 << 30}", "--max-model-len=1024"]
_CPU_FLAGS = [
    *("--enforce-eager", '--compilation-config={"custom_ops": ["none"]}'),
    *("--block-size=32", "--kv-cache-memory-bytes=33554432"),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="a folder for the table, JSON and the log")
    parser.add_argument("--gbits", type=float, default=1, help="the link's speed, in Gbit/s")
    parser.add_argument("--updates", type=int, default=3, help="staged ones over the link, each")
    parser.add_argument(
        "--cpu", action="store_true", help="try it out with tiny shapes; the figures mean nothing"
    )
    arguments = parser.parse_args()
    if arguments.gbits <= 0 or arguments.updates < 1:
        parser.error("--gbits and --updates are above 0")
    return arguments


def note(what: str) -> None:
    print(f"{time.monotonic() - _STARTED:5.1f} s  {what}", file=sys.stderr, flush=True)


def measure_serving(arguments: argparse.Namespace, shape: Shape, device: str) -> dict[str, Any]:
    from link import Link
    from load import CLIENTS, Load, throughput
    from pauses import Case, Updater
    from qwen import write_config
    from servers import GRAPHS, SHARED_GPU, Server, dummy_start
    from trainer import Trainer

    flags = [*dummy_start(), *(_CPU_FLAGS if arguments.cpu else GRAPHS + SHARED_GPU + _GPU_FLAGS)]
    longest = _LONGEST_ANSWER_ON_CPU if arguments.cpu else _LONGEST_ANSWER
    spares, rate = dict.fromkeys(["cpu", device]), arguments.gbits * 1e9 / 8
    cases = [Case(spare, has_link) for spare in (*spares, None) for has_link in (False, True)]
    with ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_config(model, shape, tie_word_embeddings=True)
        server = Server(model, arguments.output / "vllm.log", [*flags, f"--max-num-seqs={CLIENTS}"])
        stack.callback(server.stop)
        link = stack.enter_context(closing(Link()))
        load = stack.enter_context(closing(Load(server.url, longest)))
        trainer = Trainer(shape, device)
        del trainer.weights["lm_head.weight"]
        size = sum(each.nbytes for each in trainer.weights.values())
        server.wait()
        load.start()
        note("the server is under load")
        updater, quiet = Updater(server, trainer, link, rate), []
        for case in cases:
            count = _LOCAL_UPDATES if not case.has_link else arguments.updates if case.spare else 1
            try:
                updater.measure(case, count)
            except Exception as error:
                print(traceback.format_exc(), server.log_tail(20), file=sys.stderr)
                case.error = f"{type(error).__name__}: {error}"
                # The requests would otherwise wait for ever.
                server.post("/resume")
            note(f"{case.title}: {case.error or [round(1e3 * each, 1) for each in case.pauses]}")
            if case.spare and not case.has_link:
                start = time.monotonic() + _MARGIN_SECONDS
                quiet.append((start, start + _QUIET_SECONDS))
                time.sleep(_QUIET_SECONDS + 2 * _MARGIN_SECONDS)
        requests = load.stop()

    def row_of(case: Case) -> dict[str, Any]:
        is_long = case.has_link and case.staging
        tokens = throughput(requests, case.staging) if is_long else None
        return asdict(case) | {"title": case.title, "tokens_per_second": tokens}

    return {
        "title": shape.title,
        "bytes": size,
        "cases": list(map(row_of, cases)),
        "usual_tokens_per_second": throughput(requests, quiet),
        "requests": len(requests),
        "failures": [each.error for each in requests if each.error],
    }


def verdict(text: str, target: str, is_met: bool) -> str:
    return f"- {text} (target: {target}; {'met' if is_met else 'MISSED'})"


def describe_serving(found: dict[str, Any], gbits: float) -> list[str]:
    usual, failures = found["usual_tokens_per_second"], found["failures"]
    lines = [
        f"{found['title']}, {found['bytes'] / 1e9:.2f} GB, a link of {gbits:g} Gbit/s, "
        f"usually {usual:.0f} tokens/s\n",
        "| Update | Transport | Updates | Median pause, ms | Least | Most | Transfer |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    verdicts, local = [], {}
    for case in found["cases"]:
        title, pauses = case["title"], case["pauses"]
        if case["error"]:
            verdicts.append(f"- {title} FAILED: {case['error']}")
            continue
        pause = statistics.median(pauses)
        transfer = statistics.median(each["transfer"] for each in case["steps"])
        seconds = pause, min(pauses), max(pauses), transfer
        times = " | ".join(f"{1e3 * each:.1f}" for each in seconds)
        lines.append(f"| {title} | {case['transport']} | {len(pauses)} | {times} |")
        if not case["has_link"]:
            local[case["spare"]] = pause
        elif case["spare"] and case["spare"] in local:
            ratio, share = pause / local[case["spare"]], case["tokens_per_second"] / usual
            text = f"{title}: {ratio:.2f} times the pause with no network"
            verdicts.append(verdict(text, "at most 1.2", ratio <= 1.2))
            text = f"{title}: {share:.0%} of the usual throughput while staging"
            verdicts.append(verdict(text, "at least 90%", share >= 0.9))
    text = f"{len(failures)} of {found['requests']} requests failed"
    return [*lines, "", *verdicts, verdict(text, "0", not failures), *failures[:3]]


def describe_stall(found: dict[str, Any]) -> str:
    ratio = found["seconds"] / found["floor_seconds"]
    text = (
        f"{found['title']}: with wait=False the trainer stalls {1e3 * found['seconds']:.1f} ms, "
        f"{ratio:.2f} times one copy of {1e3 * found['floor_seconds']:.1f} ms"
    )
    return verdict(text, "at most 1.5", ratio <= 1.5)


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.cpu:
        # The tests' platform runs vLLM without a GPU, for as long as its variables are kept.
        _platform = runpy.run_path(str(_ROOT / "tests/engines/vllm/conftest.py"))
    # Only here, since the processes of the link and the load import this file too.
    import torch
    from models import SHAPES, Shape
    from stall import IdleEngine, measure_stall

    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit("PyTorch sees no GPU; --cpu tries the benchmark out without one")
    device, tiny = "cpu" if arguments.cpu else "cuda", Shape("Tiny", 2, 256, 2, 1, 512, 0, 8192)
    served = tiny if arguments.cpu else Shape("Qwen3-0.6B", 28, 1024, 16, 8, 3072)
    trained = tiny if arguments.cpu else SHAPES["dense"]
    card = "CPU" if arguments.cpu else torch.cuda.get_device_name()
    results: dict[str, Any] = {"device": card, "torch": torch.__version__, "vllm": version("vllm")}
    lines: list[str] = []

    def show(*added: str) -> None:
        lines.extend(added)
        print(*added, sep="\n", flush=True)
        (arguments.output / "serving.md").write_text("\n".join([*lines, ""]))
        (arguments.output / "serving.json").write_text(json.dumps(results, indent=1) + "\n")

    show("{device}, PyTorch {torch}, vLLM {vllm}\n".format(**results))
    with closing(IdleEngine(trained, device)) as engine:
        results["serving"] = serving = measure_serving(arguments, served, device)
        show(*describe_serving(serving, arguments.gbits))
        results["stall"] = measure_stall(engine, trained, device)
        show(describe_stall(results["stall"]))
    note("done")
    if serving["failures"] or any(case["error"] for case in serving["cases"]):
        sys.exit("some updates or requests failed")


if __name__ == "__main__":
    main()
