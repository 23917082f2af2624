#!/bin/bash
# One torchrun on each node, which starts that node's ranks.
#
#   sbatch torchrun.sbatch train.py --epochs 3
#
# With STALLWATCH_SERVER set, the job reports to that server. Otherwise it gets its own, on its
# first node. Every option of `stallwatch run` has a variable, such as STALLWATCH_WEBHOOK.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
# Jobs that share a node need different ports.
port=$((20000 + SLURM_JOB_ID % 10000))

exec stallwatch run -- \
    srun --export=ALL torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks_per_node" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$(hostname):$port" \
    "$@"
