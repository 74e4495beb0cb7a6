"""Finds the notices of the libraries that a wheel carries, in the packages that they came from.

Usage: wheel_notices.py UNPACKED_WHEEL BUILD_FOLDER

It copies them to the wheel's `licenses` folder, and fails if some library has none. Beside each it
writes a file SOURCE, which names the package that has the library's source, as the LGPL asks.
"""

import json
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

NOTICE = re.compile(r"licen[cs]e|copying|copyright|notice|eula", re.IGNORECASE)


class Origin(NamedTuple):
    notices: list[Path]
    source: str


def output_of(*command: str | Path) -> str:
    """Empty if the program is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout if result.returncode == 0 else ""


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def distribution() -> str:
    return platform.freedesktop_os_release()["PRETTY_NAME"]


def from_debian(library: Path) -> Origin | None:
    # /lib is a link to /usr/lib, and dpkg knows a file by only one of its two names.
    for name in (str(library), str(library).removeprefix("/usr")):
        package = output_of("dpkg-query", "--search", name).partition(": ")[0]
        notice = Path("/usr/share/doc", package.partition(":")[0], "copyright")
        if package and notice.exists():
            # Debian keeps the text of a common licence apart, and the notice only names it.
            text = notice.read_text(errors="replace")
            named = set(map(Path, re.findall(r"/usr/share/common-licenses/[\w.-]*\w", text)))
            fields = "--showformat=${source:Package}=${source:Version}"
            source = output_of("dpkg-query", "--show", fields, package)
            return Origin(
                [notice, *sorted(path for path in named if path.is_file())],
                f"the source package {source} of {distribution()}.\n"
                f"On that system, `apt-get source {source}` downloads it.",
            )
    return None


def from_rpm(library: Path) -> Origin | None:
    listed = output_of("rpm", "--query", "--licensefiles", "--file", library).splitlines()
    if notices := [path for path in map(Path, listed) if path.is_file()]:
        source = output_of("rpm", "--query", "--queryformat=%{SOURCERPM}", "--file", library)
        return Origin(notices, f"the source package {source} of {distribution()}.")
    return None


def from_conda(library: Path) -> Origin | None:
    for prefix in library.parents:
        for path in prefix.glob("conda-meta/*.json"):
            record = json.loads(path.read_text())
            if str(library.relative_to(prefix)) in record["files"]:
                # A channel's address may be that of a private mirror, and hold a token.
                channel = record["channel"].removesuffix("/" + record["subdir"]).split("/")[-1]
                package = "{name}={version}={build}".format_map(record)
                return Origin(
                    files_in(Path(record["extracted_package_dir"], "info/licenses")),
                    f"the conda package {channel}::{package}.\n"
                    "That package's folder info/recipe says where its source is.",
                )
    return None


def from_cuda_toolkit(library: Path) -> Origin | None:
    """NVIDIA's installer and archives put the notice in the toolkit's root, and its wheels in the
    metadata of the runtime's."""
    for root in library.parents[:4] if library.name.startswith("libcudart") else []:
        found = [path for path in root.iterdir() if path.is_file() and NOTICE.match(path.name)]
        for pattern in ("nvidia_cuda_runtime*-info", "dist-info/nvidia_cuda_runtime*-info"):
            found += [path for each in root.glob(pattern) for path in files_in(each / "licenses")]
        if found:
            return Origin(found, "NVIDIA's CUDA toolkit, whose source is not published.")
    return None


def origin_of(library: Path) -> Origin:
    for find in (from_conda, from_debian, from_rpm, from_cuda_toolkit):
        if (found := find(library.resolve())) and found.notices:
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
    origins = {stem_of(path.name): origin_of(path) for path in libraries_inside(wheel, build)}
    # The extension is compiled with the copy of DLPack's header that this package has.
    carrier = metadata.distribution("apache-tvm-ffi")
    origins["dlpack"] = Origin(
        [Path(path.locate()) for path in carrier.files or [] if path.parent.name == "licenses"],
        f"the Python package {carrier.name}=={carrier.version}.",
    )
    [description] = wheel.glob("*.dist-info")
    for library, origin in origins.items():
        folder = description / "licenses" / library
        folder.mkdir(parents=True)
        (folder / "SOURCE").write_text(f"This wheel's {library} comes from {origin.source}\n")
        for path in origin.notices:
            shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
