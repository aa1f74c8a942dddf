#!/usr/bin/env bash
# A Slurm template: `sbatch scripts/slurm.sbatch experiment=gpt2_124m data.train=corpus`.
# Five minutes before its time is up the job saves, and it then requeues itself until the run is finished.
#SBATCH --job-name=megapos
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# A requeued job keeps its id, and so its run folder, which must be on storage that all nodes share.
srun --wait=60 bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
  exec python -m megapos.train "$@"' rank "run_dir=runs/slurm-$SLURM_JOB_ID" "$@"
status=$?

# A run that has saved and stopped on SIGUSR1 exits with 128 + 10.
if [ "$status" -eq 138 ]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
