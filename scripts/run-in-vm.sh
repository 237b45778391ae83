#!/usr/bin/env bash
# Runs a command as root in an emulated machine whose kernel has WireGuard and VLANs.
# The machine has one core and no network card, and sees this one's files read-only.
# With COUNT_INSTRUCTIONS=1 each instruction takes a nanosecond of its clock.
set -euo pipefail
kernel=$(cd "$(dirname "$0")/.." && pwd)/.build/e2e/kernel
[ -d "$kernel" ] || {
	echo "run-in-vm.sh: there is no kernel; run scripts/install-e2e.sh" >&2
	exit 1
}
release=$(ls "$kernel/lib/modules")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/root/{bin,sbin,host,proc,lib}
cp "$(command -v busybox)" "$work/root/bin/"
ln -s "/host$kernel/lib/modules" "$work/root/lib/modules"
ln -s /bin/busybox "$work/root/sbin/modprobe"
printf 'cd %q && %s\n' "$PWD" "$(printf '%q ' "$@")" >"$work/root/command"

{
	echo '#!/bin/busybox sh'
	echo '/bin/busybox --install -s /bin'
	# Only what it takes to mount the host; the kernel loads all else from there on demand.
	modprobe -d "$kernel" -S "$release" -a --show-depends virtio_pci 9pnet_virtio 9p | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
		while read -r module; do
			cp "$module" "$work/root/"
			echo "insmod /$(basename "$module")"
		done
	cat <<'INIT'
mount -t proc proc /proc
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=524288 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs devtmpfs /host/dev
ln -s /proc/self/fd /host/dev/fd
mount -t tmpfs tmpfs /host/run
modprobe tun
PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run KEYBRIDGE_LAB_CGROUPS=1 chroot /host /bin/bash -c "$(cat /command)"
echo "exit status: $?"
poweroff -f
INIT
} >"$work/root/init"
chmod +x "$work/root/init"
(cd "$work/root" && find . | cpio --quiet -o -H newc) >"$work/initramfs"

clock=()
[ -z "${COUNT_INSTRUCTIONS:-}" ] || clock=(-icount shift=0)
"$(dirname "$0")/emulate.sh" "${clock[@]}" -nic none -kernel "$kernel/boot/vmlinuz-$release" -initrd "$work/initramfs" -append loglevel=1 \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null | tee "$work/console"
grep -q '^exit status: 0' "$work/console"
