#!/bin/sh
# The gateway needs a configuration first, so it is only restarted where it runs.
set -e
if [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	systemctl try-restart keybridge-gateway.service || true
fi
