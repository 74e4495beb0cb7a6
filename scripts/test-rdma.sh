#!/usr/bin/env bash
# Runs the rdma transport's tests on real verbs: soft-RoCE, in an emulated guest with no network.
# It needs Debian on x86-64. CK_RUN_CASE chooses one case.
source "$(dirname "$0")/common.sh"

programs=(end_to_end_rdma_transfers end_to_end_rdma_faults end_to_end_rdma_choice)
# In the order of loading. A kernel may have some of them built in.
modules=(crc32_generic dummy ib_core ib_uverbs udp_tunnel ip6_udp_tunnel rdma_rxe)
guest=$(realpath -m "$BUILD/guest")
root=$guest/root
ucx=$guest/ucx

# From conda-forge, since Debian's is too old and the wheel has no verbs. Rattler, the conda project's
# installer, is a Python package, so no conda need be there.
install_ucx() {
    scripts/setup.sh python
    scripts/environment.sh "$guest/installer" py-rattler~=0.30.0 </dev/null
    "$guest/installer/bin/python" - "$ucx" <<'END'
import asyncio, sys, rattler

system = rattler.VirtualPackage.detect()
packages = asyncio.run(rattler.solve(["conda-forge"], ["ucx=1.22"], virtual_packages=system))
asyncio.run(rattler.install(packages, sys.argv[1], show_progress=False))
END
}

# The package is only unpacked, so this machine's own kernel stays as it is.
fetch_kernel() {
    local package folder=$guest/download
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-/ { print $2; exit }')
    rm -rf "$folder" && mkdir -p "$folder"
    (cd "$folder" && apt-get -qq download "$package" && dpkg-deb --extract ./*.deb .)
    mkdir -p "$guest/modules"
    for i in "${!modules[@]}"; do
        find "$folder" -name "${modules[i]}.ko*" -exec xz -dcf {} + >"$guest/modules/$i.ko"
    done
    find "$guest/modules" -empty -delete
    mv "$folder"/boot/vmlinuz-* "$guest/kernel"
    rm -rf "$folder"
}

libraries_of() { ldd "$@" | grep -oP '\s\K/\S+(?= \()'; }

fill_root() {
    rm -rf "$root" && mkdir -p "$root"/{bin,dev,proc,sys,tmp,tests}
    cp -r tests/guest/init "$guest/modules" "$root"
    cp /bin/busybox "$(PATH=$PATH:/usr/sbin command -v rdma)" "$root/bin"
    for program in "${programs[@]}" end_to_end_updates_fp8; do
        cp "$BUILD/tests/$program" "$root/tests"
    done
    local loaded=("$ucx"/lib/{libucp.so.0,ucx/libuct_ib.so.0,libibverbs/librxe-*})
    {
        printf '%s\n' "${loaded[@]}" "$ucx"/etc/libibverbs.d/rxe.driver
        libraries_of "${loaded[@]}" "$root"/{bin/rdma,tests/*}
    } | xargs -d '\n' realpath --no-symlinks | sort -u |
        xargs -d '\n' cp --dereference --parents --target-directory="$root"
    {
        echo "export WEIGHTSYNC_UCX_LIBRARY='${loaded[0]}'; failed=0"
        [[ -z ${CK_RUN_CASE:-} ]] || echo "export CK_RUN_CASE='$CK_RUN_CASE'"
        printf '/tests/%s || failed=1\n' "${programs[@]}"
        echo 'CK_RUN_CASE=rdma /tests/end_to_end_updates_fp8 && exit $failed'
    } >"$root/commands"
}

scripts/setup.sh build guest
scripts/build.sh "${programs[@]}" end_to_end_updates_fp8
[[ -f $guest/kernel ]] || fetch_kernel
[[ -f $ucx/lib/libucp.so.0 ]] || install_ucx
fill_root
(cd "$root" && find . | cpio --quiet --create --format=newc) >"$guest/initrd"

timeout --foreground --signal=KILL 1800 qemu-system-x86_64 -accel tcg -cpu max -m 2048 -nic none \
    -display none -serial stdio -no-reboot -kernel "$guest/kernel" -initrd "$guest/initrd" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off" </dev/null | tee "$guest/log"
grep -q "^== the guest's tests passed" "$guest/log"
