#!/usr/bin/env bash
# Trains across two nodes, which are network namespaces joined by a veth pair. As on Debian and Ubuntu, each
# node resolves its own name to 127.0.1.1. It needs root. Arguments name the checks to run; the default is all.
# shellcheck source=tests/cluster/sandbox.bash
source "$(dirname "$0")/sandbox.bash"
enter_sandbox "$@"

RUN=("${TINY[@]}" train.steps=4 launch.timeout=60)
declare -A HOLDER # for each node, a process that keeps its namespaces alive
PORT=29500

# Usage: on NODE COMMAND...
on() {
  nsenter --target "${HOLDER[$1]}" --net --mount --uts env --chdir="$PWD" "${@:2}"
}

# Usage: make_node NAME OTHER_NAME OTHER_ADDRESS
make_node() {
  printf '127.0.0.1 localhost\n127.0.1.1 %s\n%s %s\n' "$1" "$3" "$2" >"hosts-$1"
  unshare --net --mount --uts sh -c "hostname $1 && mount --bind hosts-$1 /etc/hosts && touch $1.up &&
    exec sleep infinity" &
  HOLDER[$1]=$!
  wait_until 10 test -e "$1.up"
  on "$1" ip link set lo up
  # The first interface leads nowhere, like a container bridge, and must not be chosen.
  on "$1" ip link add decoy type veth peer name decoy-end
  on "$1" ip address add 10.99.0.1/24 dev decoy
  on "$1" ip link set decoy up
  on "$1" ip link set decoy-end up
}

# Usage: make_cluster ADDRESS_OF_A ADDRESS_OF_B PREFIX_LENGTH [OPTION_OF_IP_ADDRESS_ADD]
make_cluster() {
  rm -f ./*.up hosts-*
  make_node node-a node-b "$2"
  make_node node-b node-a "$1"
  ip link add wire-a netns "${HOLDER[node-a]}" type veth peer name wire-b netns "${HOLDER[node-b]}"
  on node-a ip address add "$1/$3" dev wire-a "${@:4}"
  on node-b ip address add "$2/$3" dev wire-b "${@:4}"
  on node-a ip link set wire-a up
  on node-b ip link set wire-b up
}

# Usage: on_both STATUS FUNCTION ARGUMENTS...
# Calls `FUNCTION NODE INDEX ARGUMENTS...` for both nodes at once. Each must exit with STATUS.
on_both() {
  local first=0 second=0
  PORT=$((PORT + 1))
  "$2" node-b 1 "${@:3}" >node-b.log 2>&1 &
  "$2" node-a 0 "${@:3}" >node-a.log 2>&1 || first=$?
  wait $! || second=$?
  if [ "$first $second" != "$1 $1" ]; then
    tail -n 15 node-a.log node-b.log >&2
    fail "the nodes exited with $first and $second, not $1 (124 is a hang)"
  fi
}

by_variables() {
  on "$1" env MASTER_ADDR="${MASTER:-node-a}" MASTER_PORT="$PORT" WORLD_SIZE=2 RANK="$2" LOCAL_RANK=0 \
    timeout -k 5 "${LIMIT:-120}" python -m megapos.train "${RUN[@]}" "${@:3}"
}

by_torchrun() {
  on "$1" timeout -k 5 180 torchrun --nnodes=2 --nproc-per-node="${RANKS:-1}" --node-rank="$2" \
    --master-addr=node-a --master-port="$PORT" -m megapos.train "${RUN[@]}" "${@:3}"
}

by_elastic_torchrun() {
  on "$1" timeout -k 5 240 torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d --max-restarts=3 \
    --rdzv-endpoint="node-a:$PORT" -m megapos.train "${RUN[@]}" "${@:3}"
}

by_deepspeed() {
  printf 'node-a slots=1\nnode-b slots=1\n' >"hostfile-$1"
  on "$1" timeout -k 5 180 python "$(command -v deepspeed)" --hostfile="hostfile-$1" --no_ssh --node_rank="$2" \
    --master_addr=node-a --master_port="$PORT" --module megapos.train "${RUN[@]}" "${@:3}"
}

# Usage: expect_baseline RUN [DATA_RANKS]
expect_baseline() {
  [ -d baseline ] || megapos train "${RUN[@]}" parallel.data=1 run_dir=baseline >baseline.log
  expect_text "$1/train.log" "tensor 1 x data ${2:-2}"
  same_losses "$1" baseline
}

check_variables() {
  on_both 0 by_variables run_dir=variables
  expect_baseline variables
}

check_torchrun() {
  on_both 0 by_torchrun run_dir=torchrun
  expect_baseline torchrun
}

check_two_ranks_each() {
  RANKS=2 on_both 0 by_torchrun run_dir=two-each
  expect_baseline two-each 4
}

check_deepspeed() {
  on_both 0 by_deepspeed run_dir=deepspeed
  expect_baseline deepspeed
}

# One rank is killed once there is a checkpoint, and torchrun starts both again.
check_restart() {
  local long=(train.steps=150 checkpoint.every=10)
  (
    wait_until 120 test -d restart/checkpoints/step_10
    kill -KILL "$(pgrep --ns "${HOLDER[node-b]}" --nslist net -f -- '-u -m megapos.train' | head -n 1)"
  ) &
  on_both 0 by_elastic_torchrun "${long[@]}" run_dir=restart
  expect_text restart/train.log "Resuming from step"
  megapos train "${RUN[@]}" "${long[@]}" parallel.data=1 run_dir=unbroken >unbroken.log
  same_losses restart unbroken
}

# The user's interface is obeyed, even when it cannot work. Then both nodes say so, and neither hangs.
check_wrong_interface() {
  GLOO_SOCKET_IFNAME=lo LIMIT=50 on_both 1 by_variables launch.timeout=15 run_dir=wrong
  expect_text node-a.log "^error: rank 0 could not connect .* GLOO_SOCKET_IFNAME"
  expect_text node-b.log "^error: rank 1 could not connect .* GLOO_SOCKET_IFNAME"
}

check_cut_wire() {
  on node-a ip link set wire-a down
  LIMIT=40 on_both 1 by_variables launch.timeout=5 run_dir=cut
  expect_text node-a.log "^error: rank 1 of 2 did not join in launch.timeout=5 s"
  expect_text node-b.log "^error: rank 1 found nobody at MASTER_ADDR=node-a"
}

check_ipv6() {
  make_cluster fd77::1 fd77::2 64 nodad
  on_both 0 by_variables run_dir=ipv6-name
  expect_baseline ipv6-name
  MASTER=fd77::1 on_both 0 by_variables run_dir=ipv6-address
  expect_baseline ipv6-address
}

[ $# -gt 0 ] || set -- variables torchrun two_ranks_each deepspeed restart ipv6 wrong_interface cut_wire
for check; do
  make_cluster 10.77.0.1 10.77.0.2 24
  "check_$check"
  echo "ok $check"
done
