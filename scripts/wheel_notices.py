"""Finds the notices of the libraries that a wheel carries, in the packages that they came from.

Usage: wheel_notices.py UNPACKED_WHEEL BUILD_FOLDER

It copies them to the wheel's `licenses` folder, and fails if some library has none.
"""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

NOTICE = re.compile(r"licen[cs]e|copying|copyright|notice|eula", re.IGNORECASE)


def output_of(*command: str | Path) -> str:
    """Empty if the program is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout if result.returncode == 0 else ""


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def from_debian(library: Path) -> list[Path]:
    # /lib is a link to /usr/lib, and dpkg knows a file by only one of its two names.
    for name in (str(library), str(library).removeprefix("/usr")):
        package = output_of("dpkg-query", "--search", name).partition(":")[0]
        notice = Path("/usr/share/doc", package, "copyright")
        if package and notice.exists():
            # Debian keeps the text of a common licence apart, and the notice only names it.
            text = notice.read_text(errors="replace")
            named = set(map(Path, re.findall(r"/usr/share/common-licenses/[\w.-]*\w", text)))
            return [notice, *sorted(path for path in named if path.is_file())]
    return []


def from_rpm(library: Path) -> list[Path]:
    listed = output_of("rpm", "--query", "--licensefiles", "--file", library).splitlines()
    return [path for path in map(Path, listed) if path.is_file()]


def from_conda(library: Path) -> list[Path]:
    for prefix in library.parents:
        for path in prefix.glob("conda-meta/*.json"):
            record = json.loads(path.read_text())
            if str(library.relative_to(prefix)) in record["files"]:
                return files_in(Path(record["extracted_package_dir"], "info/licenses"))
    return []


def from_cuda_toolkit(library: Path) -> list[Path]:
    """NVIDIA's installer and archives put the notice in the toolkit's root, and its wheels in the
    metadata of the runtime's."""
    for root in library.parents[:4] if library.name.startswith("libcudart") else []:
        found = [path for path in root.iterdir() if path.is_file() and NOTICE.match(path.name)]
        for pattern in ("nvidia_cuda_runtime*-info", "dist-info/nvidia_cuda_runtime*-info"):
            found += [path for each in root.glob(pattern) for path in files_in(each / "licenses")]
        if found:
            return found
    return []


def notices_of(library: Path) -> list[Path]:
    for find in (from_conda, from_debian, from_rpm, from_cuda_toolkit):
        if found := find(library.resolve()):
            return found
    sys.exit(
        f"The wheel would carry {library}, but its licence cannot be found. Install that library "
        "from a Debian, RPM or conda package, with its documentation."
    )


def stem_of(library: str) -> str:
    """Without its version, and without the hash that auditwheel adds."""
    return re.sub(r"(-[0-9a-f]{8}\b.*|\.so\b.*|\.a$)", "", library).partition(".")[0]


def libraries_inside(wheel: Path, build: Path) -> list[Path]:
    """Where each one came from."""
    loaded = output_of("ldd", build / "bin/weightsync", build / "lib/_native.abi3.so")
    origins = {}
    for path in map(Path, re.findall(r"=> (/\S+)", loaded)):
        origins[stem_of(path.resolve().name)] = path
    copied = [origins[stem_of(path.name)] for path in wheel.glob("weightsync.libs/*")]
    linked = re.findall(r"^CUDART_STATIC:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.M)
    return [*copied, *map(Path, linked)]


def main(wheel: Path, build: Path) -> None:
    notices = {stem_of(path.name): notices_of(path) for path in libraries_inside(wheel, build)}
    # The extension is compiled with the copy of DLPack's header that this package has.
    carrier = metadata.files("apache-tvm-ffi") or []
    notices["dlpack"] = [Path(path.locate()) for path in carrier if path.parent.name == "licenses"]
    [description] = wheel.glob("*.dist-info")
    for library, paths in notices.items():
        folder = description / "licenses" / library
        folder.mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
