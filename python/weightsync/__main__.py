"""The `weightsync` command: the C program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these two, and a program inherits that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = Path(__file__).parent / "bin" / "weightsync"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
