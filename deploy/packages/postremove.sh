#!/bin/sh
# dpkg says remove or purge, and rpm 0, when this is no upgrade.
set -e
case "$1" in remove | purge | 0) ;; *) exit 0 ;; esac
root=${DPKG_ROOT-}
unit=keybridge-agent.service

if [ -z "$root" ] && [ -d /run/systemd/system ]; then
	systemctl stop "$unit" 2>/dev/null || true
	systemctl daemon-reload
fi
rm -f "$root/etc/systemd/system/multi-user.target.wants/$unit" "$root/var/lib/keybridge/agent-enabled"
rmdir "$root/var/lib/keybridge" 2>/dev/null || true
