#!/usr/bin/env bash
# Usage: test-engines.sh [NAME...]    Tests the adapters in tests/engines/NAME, by default all.
# Each gets an environment in $ENGINE_ENVS, with this package and NAME's requirements.txt. If NAME
# also has a requirements-no-deps.txt, those are installed without what they depend on. A folder
# NAME-RELEASE has only requirements, and runs NAME's tests.
source "$(dirname "$0")/common.sh"

: "${ENGINE_ENVS:=.engines}"
# The environments are installed without bytecode. Each of an engine's many processes would compile
# all that it imports, and Ray gives its agents only seconds to start.
unset PYTHONDONTWRITEBYTECODE

install() {
    local tests=tests/engines/$1 folder=$ENGINE_ENVS/$1
    cat "$tests"/requirements*.txt |
        scripts/environment.sh "$folder" pytest pytest-timeout -r "$tests/requirements.txt" || return
    local pip=("$folder/bin/python" -m pip install --quiet --no-compile --no-deps)
    if [[ -f $tests/requirements-no-deps.txt ]]; then
        "${pip[@]}" -r "$tests/requirements-no-deps.txt" || return
    fi
    # A real install, since engines find the adapters by entry point.
    "${pip[@]}" --force-reinstall . --config-settings=build-dir="$BUILD/pip"
}

test_engine() {
    install "$1" && "$ENGINE_ENVS/$1/bin/python" -m pytest --quiet "tests/engines/${1%%-*}"
}

known=$(cd tests/engines && dirname -- */requirements.txt)
for name in "$@"; do
    if ! grep -qxF -- "$name" <<<"$known"; then
        echo "there are no tests for \"$name\"; choose from:" $known >&2
        exit 2
    fi
done

scripts/setup.sh build python
for name in ${@:-$known}; do
    step "$name" test_engine "$name"
done
finish
