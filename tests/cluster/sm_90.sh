#!/usr/bin/env bash
# Builds our compiled kernels for an H100, on a machine that has no GPU. It needs no root, but downloads
# Triton, about 700 MB, into a temporary folder. TRITON may name a folder that has it already.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ -z "${TRITON:-}" ]; then
  TRITON=$scratch/triton
  .venv/bin/python -m pip install --quiet --no-deps --target "$TRITON" triton==3.7.1  # that of torch 2.13
fi
export PYTHONPATH=$TRITON TORCHINDUCTOR_CACHE_DIR=$scratch/inductor TRITON_CACHE_DIR=$scratch/kernels
.venv/bin/python -m pytest -q -s --timeout 1800 tests/cluster/sm_90.py "$@"
