"""`weightsync doctor --engine`. The program reads the flags and the model, and then runs `main`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from functools import partial as bind
from pathlib import Path
from typing import Any

from weightsync import __version__
from weightsync._errors import InvalidError
from weightsync.integrations._doctor.examination import Examination, Result
from weightsync.integrations._driver.threads import spawn

_FAILURE, _BAD_USAGE = 1, 2


def _printable(text: str) -> str:
    """A server's words must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _headers(key_file: str | None) -> dict[str, str]:
    if key_file is None:
        return {}
    try:
        key = Path(key_file).read_text(errors="replace").strip()
    except OSError as error:
        raise InvalidError(f"cannot read --api-key-file {key_file}: {error.strerror}") from None
    if not (key and key.isascii() and key.isprintable()):
        raise InvalidError(f"{key_file} must hold only the server's key, as one line of ASCII")
    return {"Authorization": f"Bearer {key}"}


def _print_text(url: str, results: Iterable[Result]) -> None:
    print(url)
    for name, passed, detail in results:
        verdict = {True: "ok", False: "fails", None: "not checked"}[passed]
        print(f"  {name:<10} {verdict}" + (f": {_printable(detail)}" if detail else ""))


def _run(order: dict[str, Any]) -> int:
    headers = _headers(order["api_key_file"])
    servers = [Examination(url.strip(), headers, order) for url in order["urls"].split(",")]
    for call in [spawn(bind(Examination.run, each)) for each in servers]:
        call.result()
    if order["json"]:
        engines = [
            {
                "url": each.url,
                "engine": each.kind,
                "ok": each.has_passed,
                "checks": {row.name: {"ok": row.ok, "detail": row.detail} for row in each.results},
            }
            for each in servers
        ]
        print(json.dumps({"release": __version__, "engines": engines}))
    else:
        for each in servers:
            _print_text(each.url, each.results)
    if failed := [each.url for each in servers if not each.has_passed]:
        return _fail(f"a driver would fail to update {', '.join(failed)}", _FAILURE)
    return 0


def _fail(message: str, code: int) -> int:
    sys.stdout.flush()
    print(f"weightsync: error: {_printable(message)}", file=sys.stderr)
    return code


def main() -> int:
    """Its one argument is the descriptor of a file with the order, in JSON."""
    with open(int(sys.argv[1]), "rb") as file:
        order = json.load(file)
    try:
        return _run(order)
    except InvalidError as error:
        return _fail(str(error), _BAD_USAGE)
    except KeyboardInterrupt:
        return _fail("interrupted", _FAILURE)
