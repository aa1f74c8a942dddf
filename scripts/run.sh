#!/usr/bin/env bash
# Installs megapos into .venv if need be, and runs `megapos train` with the given overrides.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
setup
exec megapos train "$@"
