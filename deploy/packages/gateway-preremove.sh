#!/bin/sh
# dpkg says remove, and rpm 0, when this is no upgrade. The tickets and leases stay.
set -e
case "$1" in remove | 0) ;; *) exit 0 ;; esac
if [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
	systemctl disable --now keybridge-gateway.service || true
	[ ! -e /etc/keybridge/gateway.json ] || keybridge-gateway down || true
fi
