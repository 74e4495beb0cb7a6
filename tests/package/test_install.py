"""The installed C library, as a user's build finds and links it."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WEIGHTSYNC_PROGRAM", ROOT / "build/bin/weightsync")).parents[1]
USER = Path(__file__).parent / "user"


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libdir(prefix):
    return next(prefix.rglob("libweightsync.a")).parent


def check_program(program, libdir, shared):
    assert "did you mean slots?" in run(program, LD_LIBRARY_PATH=libdir)
    assert ("[libweightsync.so.0]" in run("readelf", "--dynamic", program)) == shared


@pytest.mark.parametrize("library", ["weightsync::weightsync", "weightsync::static"])
def test_a_cmake_project_links_the_moved_package(prefix, libdir, library, tmp_path):
    run(
        "cmake", "-S", USER, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLIBRARY={library}"
    )
    run("cmake", "--build", tmp_path)
    check_program(tmp_path / "user", libdir, shared=library != "weightsync::static")


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "static"])
def test_pkg_config_gives_flags_that_link(libdir, shared, tmp_path):
    query = ["pkg-config", "--cflags", "--libs", "weightsync", *([] if shared else ["--static"])]
    flags = run(*query, PKG_CONFIG_PATH=libdir / "pkgconfig")
    if not shared:
        flags = flags.replace("-lweightsync", "-l:libweightsync.a")
    strict = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("cc", *strict, USER / "user.c", "-o", tmp_path / "user", *shlex.split(flags))
    check_program(tmp_path / "user", libdir, shared)


@pytest.mark.parametrize(
    ("library", "table"), [("libweightsync.so", "--dynamic"), ("libweightsync.a", "--extern-only")]
)
def test_a_library_defines_just_what_the_headers_declare(prefix, libdir, library, table):
    headers = "".join(path.read_text() for path in (prefix / "include/weightsync").iterdir())
    declared = re.findall(r"^WSYNC_API[^(;]*\b(wsync_\w+)\(", headers, re.MULTILINE)
    symbols = run("nm", "--defined-only", table, libdir / library)
    assert set(re.findall(r"^\w+ \w (\S+)$", symbols, re.MULTILINE)) == set(declared)


def test_only_the_program_needs_jansson(prefix, libdir):
    assert "jansson" in run("readelf", "--dynamic", prefix / "bin/weightsync")
    assert "jansson" not in run("readelf", "--dynamic", libdir / "libweightsync.so")
    for description in [libdir / "pkgconfig/weightsync.pc", *libdir.glob("cmake/weightsync/*")]:
        assert "jansson" not in description.read_text()


@pytest.mark.parametrize("name", ["libweightsync.so", "weightsync"])
def test_loading_needs_nothing_from_nvidia(prefix, name):
    binary = next(path for path in prefix.rglob(name) if path.is_file())
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", binary))
    assert "libc.so.6" in needed
    assert not [library for library in needed if re.search("cuda|nccl|nv", library)]
    assert run(prefix / "bin/weightsync", "--version").startswith("weightsync ")


@pytest.mark.parametrize(
    "header", sorted((ROOT / "include/weightsync").iterdir()), ids=lambda path: path.name
)
def test_each_header_compiles_alone_as_cpp(prefix, header):
    include = prefix / "include"
    strict = ["-std=c++11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    run("c++", *strict, f"-I{include}", "-x", "c++", include / "weightsync" / header.name)
