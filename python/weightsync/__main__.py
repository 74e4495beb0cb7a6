"""The `weightsync` command: the C program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _find_nccl() -> None:
    """PyTorch's NCCL is in a wheel, where the program's loader would not look."""
    folders = (Path(entry, "nvidia", "nccl", "lib") for entry in sys.path)
    paths = [os.environ.get("LD_LIBRARY_PATH"), *(str(f) for f in folders if f.is_dir())]
    if len(paths) > 1:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))


def main() -> NoReturn:
    # Python ignores these two, and a program inherits that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _find_nccl()
    # The program runs `doctor --engine` in Python, and this one is known to have the package.
    os.environ["WEIGHTSYNC_PYTHON"] = sys.executable
    program = Path(__file__).parent / "bin" / "weightsync"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
