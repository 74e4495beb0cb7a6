#!/usr/bin/env python3
"""Checks that the C sources' includes point one way. Usage: layers.py [ROOT]"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

FOLDERS = "bench/commands checkpoint cli common consumer kernels producer python/extension relay"

# Each order lists layers from the lowest. A file may include its own layer and lower ones, and
# names that no "<" separates may not include each other. A name is a folder, or the files that
# begin with it. A file is in the layer with the longest name that it matches, so a folder that is
# listed beside its subfolders stands for its remaining files. The first order covers every source.
ORDERS = [
    """kernels common/base < common/tensor common/device common/settings
       < common/shard common/plan common/control < common/protocol common/memory
       < common/collective common/copy common/delta < common/transport
       < producer consumer < checkpoint relay < cli python/extension < bench/commands""",
    """common/collective < common/collective/host < common/collective/buffer_set
       < common/collective/gpu < common/collective/group""",
    """common/transport
       < common/transport/direct common/transport/ipc common/transport/nccl
         common/transport/rdma common/transport/tcp""",
    """producer/machine < producer/ranks < producer/relayed < producer/send < producer/snapshot
       < producer""",
    """consumer/machine < consumer/input < consumer/output < consumer/transfer < consumer/atomic
       < consumer""",
    "cli/command < cli/interrupt cli/options cli/output < cli/trial < cli",
]

# Only files whose paths begin so may include these libraries' headers.
LIBRARY_USERS = {"zmq.h": "common/control/", "msgpack.h": "common/control/codec"}

HEADERS = (".h", ".cuh")
SOURCES = (".c", ".cu")


def read_sources(root: Path) -> dict[str, str]:
    """The text of each file, without its comments, by its path."""
    return {
        str(path.relative_to(root)): re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        for folder in FOLDERS.split()
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in HEADERS + SOURCES
    }


def includes(text: str) -> list[str]:
    return re.findall(r'^#include "(.*)"', text, re.MULTILINE)


def layers_of(order: str) -> dict[str, int]:
    return {name: level for level, row in enumerate(order.split("<")) for name in row.split()}


def layer_of(path: str, layers: dict[str, int]) -> str | None:
    matches = [name for name in layers if re.match(rf"{name}[/._]", path)]
    return max(matches, key=len, default=None)


def layer_faults(files: dict[str, str]) -> Iterator[str]:
    orders = [layers_of(order) for order in ORDERS]
    for path, text in files.items():
        for header in includes(text):
            for layers in orders:
                own, other = layer_of(path, layers), layer_of(header, layers)
                if own and other and own != other and layers[other] >= layers[own]:
                    yield f"{path}: {own} may not include {header}"
                elif layers is orders[0] and not (own and other):
                    yield f"{path}: {header if own else path} is in no layer"
        for header, users in LIBRARY_USERS.items():
            if f"#include <{header}>" in text and not path.startswith(users):
                yield f"{path}: only {users}* may include {header}"


def functions(text: str, ending: str) -> list[str]:
    """Those that are not static, and that the text declares (";") or defines ("{")."""
    pattern = rf"^(?!static|typedef)\w[^;(){{}}=#]*?(\w+)\([^;{{}}]*\)\s*{ending}"
    return re.findall(pattern, text, re.MULTILINE)


def modules_of(files: dict[str, str]) -> dict[str, str]:
    """A module is named by its header. A source with no header of its own belongs to the header
    that declares its functions: of several, the one in the outermost folder that declares most.
    If there is none, it is a module by itself."""
    headers = [path for path in files if path.endswith(HEADERS)]
    declared = defaultdict(list)
    for header in headers:
        for name in functions(files[header], ";"):
            declared[name].append(header)
    modules = {header: header for header in headers}
    for path in sorted(files.keys() - headers):
        own = str(Path(path).with_suffix(".h"))
        counts = Counter(home for name in functions(files[path], "{") for home in declared[name])
        homes = sorted((home.count("/"), -count, home) for home, count in counts.items())
        modules[path] = own if own in files else homes[0][2] if homes else path
    return modules


def circles(files: dict[str, str]) -> Iterator[str]:
    modules = modules_of(files)
    uses: dict[str, dict[str, str]] = defaultdict(dict)  # module -> header -> a file that uses it
    for path, text in files.items():
        for header in includes(text):
            if header != modules[path]:
                uses[modules[path]][header] = path
    while True:
        try:
            TopologicalSorter(uses).prepare()
            return
        except CycleError as error:
            steps = list(pairwise(reversed(error.args[1])))
        yield "a circle of includes:" + "".join(
            f"\n    {uses[module].pop(header)} includes {header}" for module, header in steps
        )


def main() -> int:
    files = read_sources(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])
    faults = [*layer_faults(files), *circles(files)]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
