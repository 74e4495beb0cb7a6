"""Reads the code on the manual's pages, and runs it as a reader would."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
PATIENCE = 600
FENCE = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str
    text: str


class Page:
    """`changes` replace text in its code, such as an address that only an example can have."""

    def __init__(self, path, changes=None):
        self.path = ROOT / path
        self.text = self.path.read_text()
        for old, new in (changes or {}).items():
            assert old in self.text, f"{path} no longer has {old}"
            self.text = self.text.replace(old, new)
        self.blocks = [Block(*found) for found in FENCE.findall(self.text)]

    def program(self, title):
        (text,) = (block.text for block in self.blocks if block.title == title)
        return text

    def block(self, words):
        """The first that has these words."""
        return next(block.text for block in self.blocks if words in block.text)

    def command(self, name):
        """The variables and the arguments of the first block that runs `name`, and nothing else."""
        before, _, after = self.block(name).replace("\\\n", " ").partition(name)
        return dict(each.split("=", 1) for each in shlex.split(before)), shlex.split(after)

    def save_programs(self, folder):
        for block in self.blocks:
            if block.title:
                (folder / block.title).write_text(block.text)


def free_port(after=0):
    """The ports that follow it by up to `after` are free too."""
    while True:
        with ExitStack() as held:
            port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            try:
                for each in range(port + 1, port + 1 + after):
                    held.enter_context(socket.create_server(("127.0.0.1", each)))
            except OSError:
                continue
            return port


@contextmanager
def started(script, folder, **variables):
    """Runs shell commands with this Python and this weightsync, and ends all that they start."""
    programs = os.getenv("WEIGHTSYNC_PROGRAM", sys.executable), sys.executable
    path = [*(str(Path(each).parent) for each in programs), os.environ["PATH"]]
    with subprocess.Popen(
        ["bash", "-e", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": os.pathsep.join(path)} | variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            yield shell
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def output_of(shell):
    output, _ = shell.communicate(timeout=PATIENCE)
    assert shell.returncode == 0, output
    return output


def run(script, folder, **variables):
    """Gives the output. The last command in the background must succeed too."""
    with started(f'{script}\n[[ -z "$!" ]] || wait $!', folder, **variables) as shell:
        return output_of(shell)
