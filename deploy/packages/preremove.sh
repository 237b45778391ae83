#!/bin/sh
# Refuses while workloads run, since their DEL needs the plugin. dpkg says remove, and rpm 0, when this is no upgrade.
# The runtime keybridge-auto is no file of the package: it stays, and becomes a stub once keybridge-runc is gone.
set -e
case "$1" in remove | 0) ;; *) exit 0 ;; esac
if [ -z "${DPKG_ROOT-}" ] && [ -x /usr/bin/keybridgectl ]; then
	/usr/bin/keybridgectl check-unused
fi
