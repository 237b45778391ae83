#!/bin/bash
# Calls the name that is given from each tunnelled workload, with that workload's own resolver files.
for pid in $(pgrep -f '^(\S*busybox )?httpd'); do
	nsenter -t "$pid" -n ip link show wg0 >/dev/null 2>&1 || continue
	(
		inside() { timeout 10 nsenter -t "$pid" -n -m -r -w "$@" 2>&1; }
		if [ -e "/proc/$pid/root/usr/bin/curl" ]; then
			echo "$pid: $(inside curl -sS "http://$1")"
		else
			echo "$pid: $(inside /bin/wget -q -O- "http://$1")"
			inside /bin/wget -q -O- http://plain:8080 | grep -q 404 && echo "$pid knows its neighbour"
		fi
	) &
done
wait
