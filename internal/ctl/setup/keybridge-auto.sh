#!/bin/sh
# This is the OCI runtime keybridge-auto. keybridgectl setup has written it, and writes it again: do not edit it.
# An engine starts a container only with the runtime that it was made with. So this file outlasts keybridgectl setup --undo
# and keybridge itself. You can remove it once no container uses it, and the engine's configuration does not name it.
# record: {{record}}

# A container without a keybridge annotation goes to the engine's former default runtime.
former() { exec {{former}} "$@"; }

verb='' log='' bundle=. previous=''
for argument; do
	case $previous in
	--log) log=$argument ;;
	--bundle | -b) bundle=$argument ;;
	esac
	case $argument in
	--log=*) log=${argument#*=} ;;
	--bundle=* | -b=*) bundle=${argument#*=} ;;
	create | run | restore | start | exec | checkpoint | delete) verb=${verb:-$argument} ;;
	esac
	previous=$argument
done
[ -n "$verb" ] || former "$@"
# keybridge-runc leaves this file when it creates a plain container, whose id is the last argument.
[ "$verb" != start ] || [ ! -f "${XDG_RUNTIME_DIR:-/run}/keybridge-auto/$previous" ] || former "$@"
{{keybridge}}
# From here on there is no keybridge to make a tunnel, so a container that asks for one must not start.
state() {
	for argument; do
		shift
		[ "$argument" != start ] || argument=state
		set -- "$@" "$argument"
	done
	former "$@"
}
case $verb in
create | run | restore) ;;
start) bundle=$(state "$@" | command -p sed -n 's/.*"bundle": *"\([^"]*\)".*/\1/p' | command -p head -n 1) ;;
*) former "$@" ;;
esac
command -p grep -Eiq '"keybridge/[^"\\]*" *:|"KEYBRIDGE_SECRET=' "$bundle/config.json"
[ $? != 1 ] || former "$@"

message='keybridge: this container asks for a tunnel, and keybridge is removed or not set up: install it, and run keybridgectl setup'
echo "$message" >&2
# Docker shows only what a runtime writes to its log.
[ -z "$log" ] || printf '{"level": "error", "msg": "%s"}\n' "$message" >>"$log"
exit 1
