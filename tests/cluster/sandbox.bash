# shellcheck shell=bash
# Sourced by the checks that play a cluster. It runs the calling script again in namespaces of its own for the
# network, mounts, host name and processes. So the script reaches no real network, and its processes, mounts
# and files all end with it. CHECKOUT names another clone to check, which must have a .venv.
set -euo pipefail

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Usage: need PROGRAM DEBIAN_PACKAGE
need() {
  command -v "$1" >/dev/null || { apt-get update -qq && apt-get install -y -qq --no-install-recommends "$2"; }
}

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
CHECKOUT=$(cd "${CHECKOUT:-$HERE/../..}" && pwd)

# Usage: enter_sandbox "$@"
enter_sandbox() {
  if [ $$ != 1 ] || [ -z "${MEGAPOS_SANDBOX:-}" ]; then
    [ "$(id -u)" = 0 ] || fail "namespaces need root"
    [ -x "$CHECKOUT/.venv/bin/python" ] || fail "$CHECKOUT has no .venv; scripts/test.sh makes one"
    need ip iproute2
    export CHECKOUT MEGAPOS_SANDBOX
    MEGAPOS_SANDBOX=$(mktemp -d)
    trap 'rmdir "$MEGAPOS_SANDBOX"' EXIT
    unshare --net --mount --uts --ipc --pid --mount-proc --kill-child bash "$0" "$@"
    exit
  fi
  trap 'exit 130' INT TERM # the first process of a namespace ignores signals that it has no handler for
  mount -t tmpfs tmpfs "$MEGAPOS_SANDBOX"
  mount -t tmpfs tmpfs /dev/shm
  cd "$MEGAPOS_SANDBOX"
  ip link set lo up
  export PATH=$CHECKOUT/.venv/bin:$PATH HOME=$PWD TMPDIR=$PWD XDG_CACHE_HOME=$PWD OMP_NUM_THREADS=1
  unset GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME CUDA_VISIBLE_DEVICES
}

# shellcheck disable=SC2034
TINY=(model.layers=1 model.hidden=24 model.context=16 model.dropout=0.1 parallel.tensor=1 train.global_batch=4
  train.device=cpu train.precision=fp32 train.log_every=1 train.sample_tokens=0 data.val_samples=2
  log.tensorboard=false)

# Usage: same_losses RUN BASELINE
same_losses() {
  python "$HERE/same_losses.py" "$@" || fail "$1 does not have the losses of $2"
}

# Usage: expect_text FILE PATTERN
expect_text() {
  grep -qE -- "$2" "$1" || { cat "$1" >&2; fail "$1 does not say: $2"; }
}

# Usage: wait_until SECONDS COMMAND...
wait_until() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    [ "$SECONDS" -lt "$deadline" ] || { tail -n 20 ./*.log >&2; fail "waited $1 s for: ${*:2}"; }
    sleep 0.2
  done
}
