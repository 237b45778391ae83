#!/usr/bin/env bash
# Runs a command in a cgroup namespace whose root is a new child of the current cgroup, so that
# the cgroups which keybridge, Nomad and the container runtimes make are removed afterwards.
set -euo pipefail

if [ "${1-}" = --inside ]; then
	shift
	findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS | while read -r target type options; do
		umount -l "$target"
		mount -t "$type" -o "$options" "$type" "$target"
	done
	# Under cgroup v2, only a cgroup without processes can hand controllers to its children.
	if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
		mkdir /sys/fs/cgroup/init
		echo $$ >/sys/fs/cgroup/init/cgroup.procs
	fi
	KEYBRIDGE_LAB_CGROUPS=1 exec "$@"
fi

children=()
trap 'for child in "${children[@]}"; do find "$child" -depth -type d -exec rmdir {} + || true; done' EXIT
while IFS=: read -r _ controllers path; do
	if [ -n "$controllers" ]; then filter=(-t cgroup -O "$controllers"); else filter=(-t cgroup2); fi
	target=$(findmnt -rnf -o TARGET "${filter[@]}") || continue
	child=$target${path%/}/keybridge-e2e-$$
	mkdir "$child"
	children+=("$child")
	if [[ $controllers == *cpuset* ]]; then
		cat "$child/../cpuset.cpus" >"$child/cpuset.cpus"
		cat "$child/../cpuset.mems" >"$child/cpuset.mems"
	fi
done </proc/self/cgroup

(
	for child in "${children[@]}"; do echo $BASHPID >"$child/cgroup.procs"; done
	exec unshare --cgroup --mount "$0" --inside "$@"
)
