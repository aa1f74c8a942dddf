#!/usr/bin/env bash
# Everything that needs a GPU, in the active environment: the GPU tests, a short run and the benchmark.
# Each part has a time limit, and together they stay under eight minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch finds no GPU")' || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
status=0

part() {
  echo "== ${*:2}"
  timeout --kill-after=5 "$1" python "${@:2}" || { echo "== failed with code $?"; status=1; }
}

part 130 -m pytest -q -m gpu --numprocesses 8
part 50 -m megapos.train train.device=cuda "run_dir=$scratch/run"
part 190 -m scripts.bench gpt2 --device cuda --rounds 1
part 85 -m scripts.bench head --device cuda --rounds 1
exit "$status"
