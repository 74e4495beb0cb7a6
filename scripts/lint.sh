#!/usr/bin/env bash
# Runs every static check. It leaves warnings as errors in $BUILD, so that nothing is built twice.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python lint
tools=$BUILD/lint-environment
scripts/environment.sh "$tools" -r scripts/lint-requirements.txt <scripts/lint-requirements.txt

# Usage: sources PATTERN
sources() {
    find bench checkpoint cli common consumer examples include kernels producer python relay \
        tests -type f |
        grep -E "$1" | sort
}

check_format() {
    sources '\.(c|h|cu|cuh)$' | xargs "$(llvm_tool clang-format)" --dry-run --Werror
}

# A file that this build leaves out gets the flags of its neighbours. Those that need CUDA's or
# MPI's headers are checked only if the build found them. clang-tidy cannot parse .cu files.
tidy_sources() {
    for file in $(sources '\.c$'); do
        if [[ ! ${file/no_cuda/} =~ cuda|mpi ]] || grep -qF "/$file" "$BUILD/compile_commands.json"; then
            echo "$file"
        fi
    done
}

tidy() {
    tidy_sources | xargs -n 4 -P "$JOBS" "$(llvm_tool clang-tidy)" --quiet -p "$BUILD" \
        --extra-arg=-fno-caret-diagnostics
}

step clang-format check_format
step layers "$PYTHON" scripts/layers.py
step "ruff check" "$tools/bin/ruff" check --quiet
step "ruff format" "$tools/bin/ruff" format --check --quiet
step mypy "$tools/bin/mypy"
step "compiler warnings" env CMAKE_FLAGS="$CMAKE_FLAGS -DWEIGHTSYNC_WERROR=ON" scripts/build.sh all weightsync_python
step clang-tidy tidy
finish
