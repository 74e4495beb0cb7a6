#!/usr/bin/env bash
# Provides the Prometheus that checks the alert rules and the dashboard, unless PATH has one.
source "$(dirname "$0")/common.sh"

PATH=$PWD/.prometheus/usr/bin:$PATH
if has prometheus && has promtool; then exit 0; fi
if ! has apt-get; then
    echo "The tests of monitoring need prometheus and promtool on PATH; conda-forge has them" >&2
    exit 1
fi
scripts/setup.sh download

# The packages are only unpacked: installing would start a server on every interface.
rm -rf .prometheus && mkdir .prometheus && cd .prometheus
unpack() { apt-get -qq download "$1" && dpkg-deb --extract "$1"_*.deb . && rm "$1"_*.deb; }
unpack prometheus
# Later releases have it in a package of its own.
has promtool || unpack promtool
