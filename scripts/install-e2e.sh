#!/usr/bin/env bash
# Installs what make e2e and make lint need, on Debian 12 for amd64, as root.
# Debian's packages go onto the system; all else goes into .build/e2e.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.build/e2e

debian=(iproute2 iptables nftables wireguard-tools qemu-system-x86 busybox-static kmod cpio containerd runc podman rpm)
conda=(golangci-lint=2.12.2 vault=2.0.1 nomad=1.11.3 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16)

command -v micromamba >/dev/null || {
	echo "install-e2e.sh: install micromamba first; it brings conda-forge's programs" >&2
	exit 1
}

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${debian[@]}" >/dev/null

if [ "$(cat "$prefix/.packages" 2>/dev/null)" != "${conda[*]}" ]; then
	rm -rf "$prefix"
	micromamba create -q -y -p "$prefix" -c conda-forge "${conda[@]}"
	echo "${conda[*]}" >"$prefix/.packages"
fi

# The virtual machine's kernel is only unpacked: installing it would change how this machine boots.
if [ ! -d "$prefix/kernel" ]; then
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	chmod 777 "$work"
	package=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')
	(cd "$work" && apt-get download -qq "$package")
	dpkg -x "$work"/*.deb "$work/kernel"
	depmod -b "$work/kernel" "$(ls "$work/kernel/lib/modules")"
	mv "$work/kernel" "$prefix/kernel"
fi
