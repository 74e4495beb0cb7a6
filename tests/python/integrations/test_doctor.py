"""`weightsync doctor --engine`, against servers that are not what they should be.

tests/engines has it against real ones.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import pytest
from safetensors.numpy import save_file

import weightsync
from support import PROGRAM
from weightsync.integrations.sglang import LOADER

PLUGIN = {"release": weightsync.__version__, "backend": "weightsync"}
VLLM = {
    "/version": {"version": "0.36.0"},
    "/get_world_size": {"world_size": 1},
    "/collective_rpc": {"results": [PLUGIN | {"refusal": "", "has_all_experts": True}]},
    "/weight_info": {"weight_version": "3"},
    "/is_paused": {"is_paused": True},
}
SGLANG = {"version": "1.0.1", "custom_weight_loader": [LOADER]} | dict.fromkeys(
    ("tp_size", "dp_size", "pp_size"), 1
)


class Handler(BaseHTTPRequestHandler):
    """A route's answer is JSON, or a number for an error."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        answer = self.server.routes.get(self.path, 404)
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.routes, made.requests, made.url = VLLM, [], f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=(0.02,), daemon=True).start()
        yield made
        made.shutdown()


def doctor(*flags, code, python=sys.executable):
    environment = os.environ | {"WEIGHTSYNC_PYTHON": str(python)}
    command = [PROGRAM, "doctor", *flags]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (result.returncode, result.stderr.count("error: ")) == (code, bool(code)), result.stderr
    return result.stdout + result.stderr


def test_the_server_gets_the_key_and_the_tensors_as_a_producer_would_send_them(server, tmp_path):
    save_file(
        {"b": numpy.ones(3), "w": numpy.ones((130, 2), "float32")}, tmp_path / "a.safetensors"
    )
    (tmp_path / "key").write_text("secret\n")
    flags = "--model", tmp_path, "--fp8", "w", "--spare", "x,y", "--api-key-file", tmp_path / "key"
    said = doctor("--engine", server.url, *flags, code=0)
    assert "it holds version 3, and is paused" in said
    assert "secret" not in said
    assert {key for _, key, _ in server.requests} == {"Bearer secret"}
    assert json.loads(server.requests[-1][2])["args"] == [
        [
            ["b", "float64", [3]],
            ["w", "float8_e4m3fn", [130, 2]],
            ["w_scale_inv", "float32", [2, 1]],
        ],
        {"ignore": [], "spare": ["x", "y"]},
    ]


@pytest.mark.parametrize(("is_paused", "words"), [(True, "is paused until"), (False, "needs")])
def test_a_server_with_no_whole_version_is_said_to_need_an_update(server, is_paused, words):
    state = {"/weight_info": {"weight_version": "none"}, "/is_paused": {"is_paused": is_paused}}
    server.routes = VLLM | state
    said = doctor("--engine", server.url, code=0)
    assert f"it holds no whole version, and {words} a full update" in said


@pytest.mark.parametrize(
    ("routes", "check", "remedy"),
    [
        ({}, "reachable", "without /v1"),
        ({"/version": 401}, "reachable", "--api-key-file"),
        ({"/version": 301}, "reachable", "follows no redirect"),
        (VLLM | {"/version": {"version": "0.3\x1b[31m"}}, "version", "install one of those"),
        (VLLM | {"/collective_rpc": 500}, "plugin", "the server's log"),
        (VLLM | {"/collective_rpc": []}, "plugin", "not a router's"),
        (
            VLLM | {"/collective_rpc": {"results": [{"release": "9"}]}},
            "plugin",
            "trainer's release",
        ),
        ({"/server_info": SGLANG | {"version": "1.0.10"}}, "version", "install one of those"),
        ({"/server_info": SGLANG | {"custom_weight_loader": None}}, "flags", LOADER),
        ({"/server_info": SGLANG | {"pp_size": 2}}, "flags", "drop --pp-size"),
    ],
)
def test_a_failure_names_its_remedy_and_ends_the_checks(server, routes, check, remedy):
    server.routes = routes
    said = doctor("--engine", server.url, code=1)
    [failure] = [line for line in said.splitlines() if " fails: " in line]
    assert (failure.startswith(f"  {check} "), remedy in failure) == (True, True), said
    assert " ok" not in said.partition(failure)[2]
    assert "\x1b" not in said


def test_servers_that_refuse_or_hang_do_not_hide_a_good_one(server):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in (closed, mute)]
        said = doctor("--engine", ",".join([*urls, server.url]), "--json", "--timeout", "1", code=1)
    refusing, hanging, good = json.loads(said.splitlines()[0])["engines"]
    assert "host and port" in refusing["checks"]["reachable"]["detail"]
    assert "raise --timeout" in hanging["checks"]["reachable"]["detail"]
    assert (good["engine"], good["ok"], good["checks"]["names"]["ok"]) == ("vLLM", True, None)


def test_bad_usage_is_refused_before_any_request(server, tmp_path):
    engine = "--engine", server.url
    assert "http://HOST:PORT" in doctor("--engine", f"{server.url},8000", code=2)
    assert "--model needs --engine" in doctor("--model", tmp_path, code=2)
    assert "--spare needs --model" in doctor(*engine, "--spare", "x", code=2)
    assert "without --engine" in doctor(*engine, "--bytes", "4096", code=2)
    assert "cannot read" in doctor(*engine, "--api-key-file", tmp_path / "absent", code=2)
    assert "safetensors" in doctor(*engine, "--model", tmp_path, code=1)
    assert "WEIGHTSYNC_PYTHON" in doctor(*engine, code=1, python=tmp_path / "absent")
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -I -S "$@"\n')
    bare.chmod(0o755)
    assert "pip install" in doctor(*engine, code=1, python=bare)
    assert server.requests == []
