#!/usr/bin/env bash
# Makes $VENV hold the package as it now stands, with what its tests need.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python
find CMakeLists.txt pyproject.toml bench/commands checkpoint cli cmake common consumer include \
    kernels producer python relay -name __pycache__ -prune -o -type f -print0 | sort -z |
    xargs -0 sha256sum |
    scripts/environment.sh "$VENV" '.[test]' --config-settings=build-dir="$BUILD/pip"
