"""What CMake says and does on machines that differ from this one."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def configure(tmp_path):
    def run(cuda="OFF", **variables):
        options = [f"-DWEIGHTSYNC_CUDA={cuda}", "-DWEIGHTSYNC_TESTS=OFF"]
        result = subprocess.run(
            ["cmake", "-S", ROOT, "-B", tmp_path / "build", *options],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
        )
        return result.returncode, " ".join(result.stderr.split())

    return run


@pytest.mark.parametrize("ini", ["ON", "OFF"])
def test_every_missing_library_is_named_at_once(configure, tmp_path, ini):
    nowhere = dict.fromkeys(["PKG_CONFIG_LIBDIR", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH"], tmp_path)
    status, said = configure(WEIGHTSYNC_INI=ini, **nowhere)
    assert status != 0
    assert "install libmsgpack-dev libzmq3-dev libyaml-dev libjansson-dev libzstd-dev" in said
    assert ("libinih-dev" in said) == (ini == "ON")


def test_a_relative_folder_in_msgpacks_flags_is_passed_over(configure, tmp_path):
    (tmp_path / "msgpack-c.pc").write_text(
        "Name: MessagePack\nDescription: As on Debian 13\nVersion: 6.0.1\n"
        f"Cflags: -Iinclude -I{tmp_path}\n"
    )
    status, said = configure(PKG_CONFIG_PATH=f"{tmp_path}:{os.environ.get('PKG_CONFIG_PATH', '')}")
    assert status == 0, said
    assert f"-isystem {tmp_path} " in (tmp_path / "build/compile_commands.json").read_text()


def test_configuring_again_leaves_nothing_to_compile_again(configure, tmp_path):
    commands = []
    for _ in range(2):
        status, said = configure("AUTO")
        assert status == 0, said
        commands.append((tmp_path / "build/compile_commands.json").read_text().splitlines())
    assert commands[0] == commands[1]


@pytest.mark.parametrize("cuda", ["AUTO", "ON"])
def test_an_nvcc_that_does_not_work_is_named(configure, cuda):
    status, said = configure(cuda, CUDACXX="/bin/false")
    assert "/bin/false cannot compile a test program" in said
    assert (status == 0) == ("Building without GPU support" in said) == (cuda == "AUTO")
