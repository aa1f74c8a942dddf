#!/usr/bin/env bash
# Runs the checks in this folder, which need root or a large download, and prints a line for each.
# The output of a check that fails goes to standard error.
set -uo pipefail

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
for script in "$(dirname "$0")"/*.sh; do
  name=$(basename "$script")
  if [ "$name" = run.sh ]; then
    continue
  elif bash "$script" >"$log" 2>&1 </dev/null; then
    echo "pass $name"
  else
    echo "fail $name"
    sed 's/^/    /' "$log" >&2
    status=1
  fi
done
exit "$status"
