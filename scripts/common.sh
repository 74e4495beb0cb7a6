# Sourced by the other scripts, which then run from the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

: "${BUILD:=build}" "${VENV:=.venv}" "${PYTHON:=python3}" "${JOBS:=$(nproc)}" "${CMAKE_FLAGS:=}"
export BUILD VENV PYTHON JOBS CMAKE_FLAGS

# Releases of clang-format lay code out differently, and releases of clang-tidy find other things.
LLVM_RELEASE=14

has() { command -v "$1" >/dev/null; }

fail() {
    echo "$1" >&2
    exit 1
}

dlpack_requirement() { grep -o 'apache-tvm-ffi~[^"]*' pyproject.toml; }

llvm_tool() {
    command -v "$1-$LLVM_RELEASE" && return
    echo "$1-$LLVM_RELEASE is not available, so $1 may disagree with CI" >&2
    echo "$1"
}

# Usage: step NAME COMMAND... A failure does not stop later steps; `finish` reports it.
failed=()
step() {
    echo "== $1"
    "${@:2}" || failed+=("$1")
}

finish() {
    if ((${#failed[@]})); then
        printf 'FAILED: %s\n' "${failed[@]}" >&2
        exit 1
    fi
    echo "== all passed"
}

# Usage: tests_at_once FOR_EACH_CORE
# Most tests sleep until some deadline passes, so several share a core. Those that use a GPU fill it
# or measure its free memory, and must be alone.
tests_at_once() {
    if nvidia-smi --list-gpus &>/dev/null && [[ $CMAKE_FLAGS != *WEIGHTSYNC_CUDA=OFF* ]]; then
        echo "${TESTS_AT_ONCE:-1}"
    else
        echo "${TESTS_AT_ONCE:-$(($1 * JOBS < 8 ? $1 * JOBS : 8))}"
    fi
}

# Usage: run_c_tests FOR_EACH_CORE [CTEST_ARGUMENT...]
run_c_tests() {
    ctest --test-dir "$BUILD" --output-on-failure --no-tests=error --parallel "$(tests_at_once "$1")" "${@:2}"
}
