#!/usr/bin/env bash
# Usage: wheel.sh [FOLDER]    Writes a wheel that carries its native libraries to FOLDER, or dist.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python
tools=$(realpath -m "$BUILD/wheel-environment")
scripts/environment.sh "$tools" 'auditwheel>=6.3' patchelf </dev/null

plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT
CMAKE_ARGS="${CMAKE_ARGS:-} $CMAKE_FLAGS" CMAKE_BUILD_PARALLEL_LEVEL=$JOBS \
    "$tools/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$plain" .
# This copies in each library that manylinux does not promise, under a name that clashes with none.
PATH=$tools/bin:$PATH auditwheel repair --wheel-dir "${1:-dist}" "$plain"/*.whl
