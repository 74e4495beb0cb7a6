"""A newcomer's likely mistakes on the command line, and what each message says to do."""

import pytest

HASTE = "--accept-timeout 50ms"


@pytest.mark.parametrize(
    ("command", "code", "remedy"),
    [
        (f"produce --model model.safetensors {HASTE}", 1, "start one with the same endpoint"),
        (f"consume --output out {HASTE}", 1, "start one with the same endpoint"),
        ("status --timeout 50ms", 1, "with --endpoint"),
        ("produce --model Qwen/Qwen3-8B", 1, "download a model from a hub first"),
        ("produce --model empty", 1, "name the folder that the model was saved in"),
        ("produce --model model.pt", 1, "not a safetensors file; save it as one"),
        ("produce --model cut.safetensors", 1, "copy it again"),
        ("consume --output absent/out", 1, "make that folder first"),
        ("consume --output out --endpoint tcp://127.0.0.1:1 --key-file absent", 2, "keygen"),
        ("keygen model.pt", 1, "name a new one"),
    ],
)
def test_the_error_says_what_to_do(start, model, tmp_path, command, code, remedy):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04" + bytes(range(1, 60)))
    (tmp_path / "cut.safetensors").write_bytes(model.read_bytes()[:-1])
    assert remedy in start(*command.split()).failure(code)
