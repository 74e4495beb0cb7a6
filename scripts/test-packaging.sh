#!/usr/bin/env bash
# Builds the Python package from a checkout, from a git URL and as a wheel, and uses each elsewhere.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python
tools=$BUILD/packaging-environment
scripts/environment.sh "$tools" pytest pytest-timeout pytest-xdist </dev/null
# One builds while another downloads.
"$tools/bin/python" -m pytest --quiet --numprocesses=3 -m packaging tests/package/test_python_package.py
