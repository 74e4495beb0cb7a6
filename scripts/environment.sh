#!/usr/bin/env bash
# Usage: environment.sh FOLDER [PIP_ARGUMENT...] < INPUTS
# Creates a Python environment if there is none. With arguments it runs pip install there, unless
# it last did so with the same arguments and the same text on standard input.
source "$(dirname "$0")/common.sh"

folder=$1
shift
if [[ ! -x $folder/bin/pip ]]; then
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "$PYTHON is not Python 3.10 or later. Name one that is, as in: make test PYTHON=python3.12"
    "$PYTHON" -m venv "$folder"
fi
(($#)) || exit 0

stamp=$folder/weightsync-inputs
inputs=$({ echo "$@" && cat; } | sha256sum)
if [[ ! -f $stamp || $(<"$stamp") != "$inputs" ]]; then
    echo "Installing into $folder: $*"
    rm -f "$stamp"
    # Compiling all of PyTorch to bytecode takes longer than compiling what is imported.
    "$folder/bin/python" -m pip install --quiet --no-compile "$@"
    echo "$inputs" >"$stamp"
fi
