#!/usr/bin/env bash
# Builds the programs that make peers tests, from the Go module proxy, into .build/peers/bin.
set -euo pipefail
cd "$(dirname "$0")/.."
peers=$PWD/.build/peers
mkdir -p "$peers/bin"

# build takes a module at a version, and the arguments of go build.
build() {
	local module=$1 stamp=$peers/${1//\//-}.built work
	shift
	[ ! -e "$stamp" ] || return 0
	work=$(mktemp -d)
	(
		cd "$work"
		cp -r --no-preserve=mode "$(go mod download -json "$module" | awk -F'"' '$2 == "Dir" { print $4 }')/." .
		# Docker keeps its module's files under other names.
		if [ -e vendor.mod ]; then cp vendor.mod go.mod && cp vendor.sum go.sum; fi
		CGO_ENABLED=0 go build -mod=mod -buildvcs=false -trimpath -o "$peers/bin/" "$@"
	)
	rm -rf "$work"
	touch "$stamp"
}

build github.com/docker/docker@v28.5.2+incompatible -tags exclude_graphdriver_btrfs \
	-ldflags '-X github.com/docker/docker/dockerversion.Version=28.5.2' ./cmd/dockerd ./cmd/docker-proxy
build github.com/containerd/containerd/v2@v2.4.2 -tags no_btrfs ./cmd/containerd ./cmd/ctr ./cmd/containerd-shim-runc-v2
build github.com/containerd/nerdctl/v2@v2.4.2 ./cmd/nerdctl
build sigs.k8s.io/kube-network-policies@v0.8.0 ./cmd
