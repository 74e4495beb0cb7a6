#!/usr/bin/env bash
# Checks that includes point one way, as docs/architecture.md draws them.
source "$(dirname "$0")/common.sh"

# A folder may include its own headers, and those of lower levels.
declare -A level=([kernels]=0 [common/base]=0
    [common/tensor]=1 [common/device]=1 [common/settings]=1
    [common/shard]=2 [common/plan]=2 [common/control]=2
    [common/protocol]=3 [common/memory]=3
    [common/collective]=4 [common/transport]=5 [common/copy]=6 [common/delta]=6
    [producer]=7 [consumer]=7 [checkpoint]=8 [cli]=9 [python]=9 [bench]=10)
folders=(bench/commands checkpoint cli common consumer kernels producer python/extension)

folder_of() { [[ $1 =~ ^(common/[^/]+|[^/]+) ]] && folder=${BASH_REMATCH[1]}; }

check_layers() {
    local broken=0
    while IFS='"' read -r place header _; do
        folder_of "$place" && from=$folder
        folder_of "$header"
        if [[ $folder != "$from" ]] && ((${level[$folder]:-99} >= ${level[$from]:--1})); then
            echo "${place%:*}: $from may not include $header"
            broken=1
        fi
    done < <(grep -rn '^#include "' "${folders[@]}")
    return $broken
}

# Usage: check_owner HEADER PATTERN    Only files that match include that library's header.
check_owner() {
    ! grep -rlF "#include <$1>" "${folders[@]}" |
        grep -vE "$2" | sed "s|$|: only $2 may include $1|" | grep .
}

check_layers
check_owner zmq.h '^common/control/channel'
check_owner msgpack.h '^common/control/codec'
