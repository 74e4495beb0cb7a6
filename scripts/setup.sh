#!/usr/bin/env bash
# Usage: setup.sh GROUP...
# Installs what the groups (build, python, network, guest, download, lint, fuzz) need and is missing.
source "$(dirname "$0")/common.sh"

# Each is the Debian packages that would do, with | between, best first.
missing=()
need() { "${@:2}" >/dev/null 2>&1 || missing+=("$1"); }

has_library() { pkg-config --exists "$@"; }
has_msgpack() { has_library msgpack-c || has_library msgpack; }
wants_ini() { [[ "WEIGHTSYNC_INI=${WEIGHTSYNC_INI:-} $CMAKE_FLAGS" != *WEIGHTSYNC_INI=OFF* ]]; }
has_compilers() { has "${CC:-cc}" && has c++ && has make; }
has_python_headers() {
    "$PYTHON" -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

offers() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) =~ Candidate:\ [0-9] ]]; }

# Another release will do only where the system does not offer the chosen one.
has_llvm_tool() { has "$1-$LLVM_RELEASE" || { has "$1" && ! offers "$1-$LLVM_RELEASE"; }; }

has_static_busybox() { [[ -x /bin/busybox ]] && ! ldd /bin/busybox; }

has_libfuzzer() { compgen -G "$("$(llvm_tool clang)" -print-runtime-dir)/libclang_rt.fuzzer*"; }

for group; do
    case $group in
    build)
        need build-essential has_compilers
        need cmake has cmake
        need pkg-config has pkg-config
        need libzmq3-dev has_library libzmq
        need 'libmsgpack-c-dev|libmsgpack-dev' has_msgpack
        need libyaml-dev has_library yaml-0.1
        if wants_ini; then need libinih-dev has_library inih; fi
        need libjansson-dev has_library jansson
        need libzstd-dev has_library libzstd
        need check has_library check
        ;;
    python)
        need python3-venv "$PYTHON" -c 'import ensurepip'
        need python3-dev has_python_headers
        need git has git
        ;;
    network)
        # The tests between network namespaces run only as root.
        if (($(id -u) == 0)); then need iproute2 has ip; fi
        ;;
    guest)
        need qemu-system-x86 has qemu-system-x86_64
        need busybox-static has_static_busybox
        need iproute2 env PATH="$PATH:/usr/sbin" rdma -V
        need cpio has cpio
        need xz-utils has xz
        # Its kernel is downloaded.
        ;&
    download)
        # For that, apt needs its lists of packages.
        need apt compgen -G "/var/lib/apt/lists/*_Packages*"
        ;;
    lint)
        need "clang-format-$LLVM_RELEASE|clang-format" has_llvm_tool clang-format
        need "clang-tidy-$LLVM_RELEASE|clang-tidy" has_llvm_tool clang-tidy
        ;;
    fuzz)
        need "clang-$LLVM_RELEASE|clang" has_llvm_tool clang
        need "libclang-rt-$LLVM_RELEASE-dev|libclang-rt-dev" has_libfuzzer
        ;;
    *)
        echo "setup.sh: unknown group \"$group\"; the groups are build, python, network, guest, download, lint and fuzz" >&2
        exit 2
        ;;
    esac
done
((${#missing[@]})) || exit 0

# The first that apt offers, or else the last.
choose_packages() {
    packages=()
    for choices in "${missing[@]}"; do
        for package in ${choices//|/ }; do
            if offers "$package"; then break; fi
        done
        packages+=("$package")
    done
}

give_up() {
    choose_packages
    echo "$1 Install these, or your system's equivalents, and try again:" >&2
    echo "    apt-get install ${packages[*]}" >&2
    echo "Without root, environment.yml makes a conda environment to build in." >&2
    exit 1
}

has apt-get || give_up "Some packages are missing, and this system has no apt."
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if (($(id -u) != 0)); then
    echo "Missing, and to be installed as root: ${missing[*]%%|*}"
    # sudo may ask for a password only where someone can type it.
    has sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; } ||
        give_up "Neither root nor sudo is available."
    apt=(sudo "${apt[@]}")
fi

# One unreachable source fails the update, though the others may have all that is needed.
"${apt[@]}" update || true
choose_packages
echo "Installing with apt: ${packages[*]}"
"${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null || give_up "apt failed."
