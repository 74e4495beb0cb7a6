#!/usr/bin/env bash
# Usage: build.sh TARGET...    Sets up, configures $BUILD with $CMAKE_FLAGS, and builds.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build

# CMake reads this only for a new folder.
if has ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
# The flags are read as a shell would, so that one may be quoted.
eval "flags=($CMAKE_FLAGS)"
# The extension takes DLPack's header from a Python package. pip installs that for its own builds.
if [[ " $* " == *" weightsync_python "* ]]; then
    scripts/setup.sh python
    tools=$(realpath -m "$BUILD/dlpack-environment")
    scripts/environment.sh "$tools" --no-deps "$(dlpack_requirement)" </dev/null
    flags+=("-DPython_EXECUTABLE=$tools/bin/python")
fi
cache=$BUILD/CMakeCache.txt
if [[ -f $cache && ! $(sed -n 's/^CMAKE_HOME_DIRECTORY:INTERNAL=//p' "$cache") -ef . ]]; then
    fail "$BUILD was made for a checkout in another place. Run make clean, and try again."
fi
# What needs attention comes on standard error.
cmake -S . -B "$BUILD" --log-level=NOTICE "${flags[@]}" >/dev/null
# A parent make would otherwise impose its own number of jobs.
MAKEFLAGS=--no-print-directory cmake --build "$BUILD" --parallel "$JOBS" --target "$@"
