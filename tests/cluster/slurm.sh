#!/usr/bin/env bash
# Runs scripts/slurm.sbatch under Debian's Slurm, on one node in a network namespace. It needs root.
# Arguments name the checks to run; the default is all.
# shellcheck source=tests/cluster/sandbox.bash
source "$(dirname "$0")/sandbox.bash"
need slurmctld slurmctld
need slurmd slurmd
need sbatch slurm-client
enter_sandbox "$@"

start_slurm() {
  hostname node
  printf '127.0.0.1 localhost\n127.0.1.1 node\n' >hosts
  mount --bind hosts /etc/hosts
  ip address add 127.0.0.2/8 dev lo # Slurm resolves no name unless there is an address besides 127.0.0.1
  mkdir state spool
  for index in 0 1 2 3; do
    ln -s /dev/null "gpu$index"
  done
  echo "Name=gpu File=$PWD/gpu[0-3] Flags=nvidia_gpu_env" >gres.conf
  cat >slurm.conf <<EOF
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
NodeName=node CPUs=4 Gres=gpu:4
PartitionName=all Nodes=node Default=YES
EOF
  export SLURM_CONF=$PWD/slurm.conf
  slurmctld -D >slurmctld.log 2>&1 &
  slurmd -D >slurmd.log 2>&1 &
  wait_until 60 node_is_idle
}

node_is_idle() {
  [ "$(sinfo --noheader --format=%T)" = idle ]
}

# Usage: job_has JOB PATTERN
job_has() {
  [[ $(scontrol --oneliner show job "$1") =~ $2 ]]
}

# Usage: expect_success JOB
expect_success() {
  wait_until 300 job_has "$1" "JobState=(COMPLETED|FAILED|TIMEOUT)"
  job_has "$1" JobState=COMPLETED || { cat "job-$1.log" >&2; fail "job $1 did not complete"; }
}

submit() {
  sbatch --parsable --nodes=1 --cpus-per-task=1 --output=job-%j.log "$@"
}

# The template asks for its signal 300 s before the time is up. Once the run is under way its limit is cut to
# five minutes, so Slurm itself sends that signal, at its next look at the clock, within 30 s.
check_requeue() {
  local job stopped run=("${TINY[@]}" train.steps=1000000 launch.timeout=120 --config-dir=conf +end=soon)
  mkdir -p conf/end
  echo "# @package _global_" >conf/end/soon.yaml
  job=$(submit --ntasks-per-node=2 --gpus-per-node=2 "$CHECKOUT/scripts/slurm.sbatch" "${run[@]}")
  wait_until 120 test -s "runs/slurm-$job/metrics.jsonl"
  scontrol update "JobId=$job" TimeLimit=5
  wait_until 120 job_has "$job" "JobState=PENDING.*Restarts=1"
  expect_text "job-$job.log" "Stopped by SIGUSR1 and saved step"
  stopped=$(sed -n 's/^Stopped by SIGUSR1 and saved step \([0-9]*\).*/\1/p' "job-$job.log")

  # How far the run got depends on the machine, so only now is it given an end, in the file that it reads.
  echo "train: {stop_at: $((stopped + 20))}" >>conf/end/soon.yaml
  scontrol update "JobId=$job" TimeLimit=60 StartTime=now+5
  expect_success "$job"
  expect_text "job-$job.log" "tensor 1 x data 2"
  expect_text "job-$job.log" "Resuming from step $stopped\$"
  megapos train "${run[@]}" parallel.data=2 run_dir=unbroken >unbroken.log
  same_losses "runs/slurm-$job" unbroken
}

# Usage: submit_with_stand_ins OPTIONS_OF_SBATCH...
# Slurm hands out the GPUs and the template starts four ranks, but its `python` is stand_in_gpus.py.
submit_with_stand_ins() {
  mkdir -p bin
  printf '#!/usr/bin/env bash\nshift 2 # -m megapos.train\nexec %q %q "$@"\n' \
    "$(command -v python)" "$HERE/stand_in_gpus.py" >bin/python
  chmod +x bin/python
  PATH=$PWD/bin:$PATH submit --ntasks-per-node=4 "$@" "$CHECKOUT/scripts/slurm.sbatch" launch.timeout=120
}

check_gpus_per_task() {
  local job
  job=$(submit_with_stand_ins --gpus-per-node=4 --gpus-per-task=1)
  expect_success "$job"
  for rank in 0 1 2 3; do
    expect_text "job-$job.log" "^task $rank sees GPUs $rank and runs on cuda:0 with LOCAL_RANK=0 over lo$"
  done
}

check_too_few_gpus() {
  local job
  job=$(submit_with_stand_ins --gpus-per-node=1)
  wait_until 300 job_has "$job" "JobState=(COMPLETED|FAILED)"
  job_has "$job" JobState=FAILED || fail "four ranks were let onto one GPU"
  expect_text "job-$job.log" "^error: ranks 0 and 1 would share a GPU: node has 4 ranks on 1 GPU"
}

start_slurm
[ $# -gt 0 ] || set -- requeue gpus_per_task too_few_gpus
for check; do
  "check_$check"
  echo "ok $check"
done
