#!/usr/bin/env bash
# Installs megapos and its test tools into .venv if need be, and runs pytest with the given arguments.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
setup dev
cd "$root"
exec pytest -q --numprocesses 2 --dist worksteal "$@"
