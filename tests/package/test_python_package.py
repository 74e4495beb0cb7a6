"""The Python package, installed each way into a new environment that has no PyTorch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

ROOT = Path(__file__).resolve().parents[2]
USER = Path(__file__).parent / "user" / "user.py"

# The kernels and the optimiser take most of a build's time, and neither is under test here.
QUICK = "-DWEIGHTSYNC_CUDA=OFF -DCMAKE_C_FLAGS_RELEASE=-O0"


def run(*command, folder=None, status=0, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = inherited | {"CMAKE_ARGS": QUICK, "CMAKE_FLAGS": ""} | variables
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def checkout(tmp_path):
    def unwanted(folder, names):
        if Path(folder) != ROOT:
            return ["__pycache__"]
        return [name for name in names if re.match(r"build|dist$|\.(?!gitignore)", name)]

    return Path(shutil.copytree(ROOT, tmp_path / "checkout", ignore=unwanted))


def install_and_use(requirement, checkout, **variables):
    """Gives the package's folder."""
    environment = checkout.parent / "environment"
    run(sys.executable, "-m", "venv", environment)
    pip = environment / "bin/pip"
    run(pip, "install", "--no-compile", requirement, folder=checkout, **variables)
    shutil.rmtree(checkout)

    output = run(environment / "bin/python", USER, folder=environment)
    version, package = output.split()
    assert Path(package).is_relative_to(environment)
    assert (Path(package) / "py.typed").exists()
    command = environment / "bin/weightsync"
    assert run(command, "--version").startswith(f"weightsync {version}")
    assert "did you mean" in run(command, "config", "--slot", "3", status=2)
    return Path(package)


def test_pip_installs_a_checkout(checkout):
    package = install_and_use(".", checkout)
    symbols = run("nm", "--dynamic", "--defined-only", package / "_native.abi3.so")
    assert re.findall(r"\S+$", symbols, re.MULTILINE) == ["PyInit__native"]


def test_pip_installs_a_git_url_without_inih(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-verify", "--no-gpg-sign", "-m", "Everything")
    package = install_and_use(f"git+{checkout.as_uri()}", checkout, WEIGHTSYNC_INI="OFF")
    program = package / "bin/weightsync"
    assert "inih" not in run("ldd", program)
    show = [program, "config", "--config"]
    assert "my-run" in run(*show, ROOT / "configs/weightsync.yaml")
    assert "write the settings as YAML" in run(*show, ROOT / "configs/weightsync.ini", status=2)


def test_the_wheel_serves_every_python_and_carries_its_libraries(checkout):
    run("make", "wheel", "BUILD=build", f"PYTHON={sys.executable}", folder=checkout, MAKEFLAGS="")
    [wheel] = (checkout / "dist").iterdir()
    assert re.fullmatch(r"weightsync-[\d.]+-cp310-abi3-manylinux.*\.whl", wheel.name)
    package = install_and_use(wheel, checkout)
    for binary in [package / "_native.abi3.so", package / "bin/weightsync"]:
        loaded = dict(re.findall(r"(\S+) => (\S+)", run("ldd", binary)))
        assert not [name for name in loaded if re.search("torch|python|cuda", name)]
        for library in ["libzmq", "libyaml", "libinih", "libzstd"]:
            [path] = [path for name, path in loaded.items() if name.startswith(library)]
            assert Path(path).resolve().parent == package.parent / "weightsync.libs"

    [notices] = package.parent.glob("weightsync-*.dist-info/licenses")
    carried = [path.name for path in (package.parent / "weightsync.libs").iterdir()]
    for name in [*carried, "dlpack"]:
        folders = notices.glob(re.match(r"[^.-]+", name)[0] + "*")
        texts = [path.read_text(errors="replace") for each in folders for path in each.iterdir()]
        assert "copyright" in "".join(texts).lower(), name
        assert re.search(r"comes from the \w+ package \S+[=-]\d", "".join(texts)), name
