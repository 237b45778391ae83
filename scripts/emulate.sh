#!/usr/bin/env bash
# Starts QEMU as every test does, with further arguments. The kernel's options of -append are added to those below.
set -euo pipefail

options="console=ttyS0 quiet panic=-1"
# These turn off work that is slow under emulation, such as hardening, self-tests and the clearing of huge pages.
options+=" mitigations=off norandmaps init_on_alloc=0 randomize_kstack_offset=off transparent_hugepage=never audit=0 cryptomgr.notests"
# On a busy host the watchdogs raise false alarms, after which the kernel would take a much slower clock.
options+=" tsc=reliable nowatchdog"

args=()
while [ $# -gt 0 ]; do
	if [ "$1" = -append ]; then
		options+=" $2"
		shift
	else
		args+=("$1")
	fi
	shift
done

# With a second core, the emulator can crash the kernel: see CONTRIBUTING.md.
exec qemu-system-x86_64 -accel tcg,tb-size=1024 -smp 1 -m 4G -display none -monitor none -serial stdio -no-reboot -append "$options" "${args[@]}"
