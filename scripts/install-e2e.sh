#!/usr/bin/env bash
# Installs what make e2e and make lint need, on Debian 12 for amd64, as root.
# Debian's packages go onto the system; all else goes into .build/e2e.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.build/e2e

debian=(iproute2 iptables nftables wireguard-tools qemu-system-x86 busybox-static kmod cpio containerd runc podman catatonit tini rpm e2fsprogs mmdebstrap
	passt sudo qbittorrent-nox chromium unzip zip curl libnl-genl-3-200 libsnmp40 libnetfilter-cthelper0 libnetfilter-queue1
	libmnl0 libnftnl11 libcurl4 libevent-2.1-7 libminiupnpc17 libnatpmp1 libdevmapper1.02.1 libaudit1)
conda=(golangci-lint=2.12.2 vault=2.0.1 nomad=1.11.3 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 coredns=1.8.4
	kubernetes-helm=4.2.0)
# These stay off the PATH, where Debian's podman is.
podman5=(podman=5.8.2 netavark aardvark-dns docker-compose=2.40.1)

command -v micromamba >/dev/null || {
	echo "install-e2e.sh: install micromamba first; it brings conda-forge's programs" >&2
	exit 1
}

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${debian[@]}" >/dev/null

# create makes a conda environment, unless the folder has just these packages.
create() {
	local folder=$1
	shift
	[ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ] || return 0
	rm -rf "$folder"
	micromamba create -q -y -p "$folder" -c conda-forge "$@"
	echo "$*" >"$folder/.packages"
}

create "$prefix" "${conda[@]}"
create "$prefix-podman5" "${podman5[@]}"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 777 "$work"

# unpack puts Debian packages into a folder of the prefix. To install them would start their servers, or
# change how this machine boots.
unpack() {
	local folder=$1
	shift
	[ "$(cat "$prefix/$folder/.packages" 2>/dev/null)" != "$*" ] || return 0
	(cd "$work" && rm -rf ./* && apt-get download -qq "$@")
	for package in "$work"/*.deb; do dpkg -x "$package" "$work/root"; done
	if [ -d "$work/root/lib/modules" ]; then depmod -b "$work/root" "$(ls "$work/root/lib/modules")"; fi
	echo "$*" >"$work/root/.packages"
	rm -rf "${prefix:?}/$folder"
	mv "$work/root" "$prefix/$folder"
}

unpack kernel "$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')"
unpack debian miniupnpd-nftables transmission-daemon transmission-common transmission-cli docker.io nscd prometheus keepalived conntrackd

# The real host's disk is made anew when its recipe has changed.
recipe=$(cat test/e2e/host/build.sh test/e2e/host/shell* | sha256sum)
if [ "$(cat "$prefix-host/.recipe" 2>/dev/null)" != "$recipe" ]; then
	rm -rf "$prefix-host"
	test/e2e/host/build.sh "$prefix-host"
	echo "$recipe" >"$prefix-host/.recipe"
fi
