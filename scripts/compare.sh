#!/usr/bin/env bash
# Usage: compare.sh [ARGUMENT...]    Installs the peers, and runs bench/compare into $BUILD/compare.
source "$(dirname "$0")/common.sh"

scripts/test-environment.sh
peers=$BUILD/compare-peers
if [[ ! -d $peers ]]; then
    # Only their transfer modules are loaded, so their own pins of PyTorch and the rest are left out.
    install=("$VENV/bin/python" -m pip install --quiet --no-compile --target "$peers.new" --upgrade)
    "${install[@]}" --no-deps vllm==0.36.0 verl==0.9.1
    "${install[@]}" pyzmq
    mv "$peers.new" "$peers"
fi
PYTHONPATH=$peers "$VENV/bin/python" bench/compare/run.py "$BUILD/compare" "$@"
