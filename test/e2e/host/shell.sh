#!/bin/bash
# Runs the scripts that come over a serial port, each ended by a NUL. Each reply is the exit code, a space, the output and a NUL.
# A serial port needs no network, so no firewall can lock the test out.
exec <>"/dev/virtio-ports/$1" >&0 || exit
exec {never}<> <(:)
while true; do
	if ! read -r -d '' script; then
		read -r -t 1 -u "$never" # Nobody is connected. To start sleep would keep an emulator busy.
		continue
	fi
	output=$(mktemp -p /run)
	bash -e -c "$script" </dev/null >"$output" 2>&1
	printf '%d %s\0' $? "$(tr -d '\0' <"$output")"
	rm "$output"
done
