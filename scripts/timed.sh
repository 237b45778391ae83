#!/usr/bin/env bash
# Runs one part of the tests: timed.sh NAME COMMAND... Its output is printed in one piece when it ends, so parts can run side by side.
# The part's outcome and time are also added to the file that KEYBRIDGE_TIMES names, with the assertions that have failed.
set -uo pipefail
name=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo "== $(date +%T) $name starts"
TIMEFORMAT='%0R %0U %0S'
{ time "$@" >"$work/output" 2>&1; } 2>"$work/time"
status=$?

outcome=passed
[ "$status" = 0 ] || outcome=FAILED
read -r real user system < <(tail -n 1 "$work/time")
summary=$(printf '%-12s %s in %4d s, with %4d s of CPU time' "$name" "$outcome" "$real" $((user + system)))
printf '== the output of %s\n%s\n== %s %s\n' "$name" "$(cat "$work/output")" "$(date +%T)" "$summary"
echo "$summary" >>"${KEYBRIDGE_TIMES:-/dev/null}"
if [ "$status" != 0 ]; then
	# The servers' logs follow a failed assertion, and push it out of sight.
	grep -E -A 2 '^\s+(Error Trace|Error|Messages):|^panic:' "$work/output" | tr -s ' \t' ' ' | cut -c -500 | head -n 24 >>"${KEYBRIDGE_TIMES:-/dev/null}"
fi
exit "$status"
