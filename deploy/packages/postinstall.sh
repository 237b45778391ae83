#!/bin/sh
# Enables the agent once, so that an operator who disables it is not overruled by an upgrade.
set -e
root=${DPKG_ROOT-}
unit=keybridge-agent.service
wants=$root/etc/systemd/system/multi-user.target.wants
stamp=$root/var/lib/keybridge/agent-enabled

if [ ! -e "$stamp" ]; then
	mkdir -p "$wants" "${stamp%/*}"
	[ -L "$wants/$unit" ] || ln -s "/usr/lib/systemd/system/$unit" "$wants/$unit"
	: >"$stamp"
fi
if [ -z "$root" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	if systemctl --quiet is-enabled "$unit"; then
		systemctl restart "$unit" || echo "keybridge: the agent did not start; see journalctl -u $unit" >&2
	else
		systemctl try-restart "$unit" || true
	fi
fi
