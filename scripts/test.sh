#!/usr/bin/env bash
# Installs megapos and its test tools into .venv if need be, and runs pytest with the given arguments.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
setup dev
cd "$root"
export OMP_NUM_THREADS=1  # two tests run at once, and threads that wait for a core only spin
unset PYTHONDONTWRITEBYTECODE  # the tests start hundreds of processes
exec pytest -q --numprocesses 2 --dist worksteal "$@"
