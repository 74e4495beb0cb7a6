#!/usr/bin/env bash
# Usage: wheel.sh [FOLDER]    Writes a wheel to FOLDER, or dist, that carries its native libraries
# and their notices.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python
tools=$(realpath -m "$BUILD/wheel-environment")
scripts/environment.sh "$tools" 'auditwheel>=6.3' patchelf wheel "$(dlpack_requirement)" </dev/null
PATH=$tools/bin:$PATH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
CMAKE_ARGS="${CMAKE_ARGS:-} $CMAKE_FLAGS" CMAKE_BUILD_PARALLEL_LEVEL=$JOBS \
    python -m pip wheel --quiet --no-deps --wheel-dir "$work/plain" \
    --config-settings=build-dir="$work/build" .
# This copies in each library that manylinux does not promise, under a name that clashes with none.
auditwheel repair --wheel-dir "$work/repaired" "$work"/plain/*.whl

wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl >/dev/null
python scripts/wheel_notices.py "$work"/unpacked/* "$work/build"
mkdir -p "${1:-dist}"
wheel pack --dest-dir "${1:-dist}" "$work"/unpacked/*
