#!/bin/bash
# horovodrun starts one rank for each SLURM task, through MPI or ssh.
#
#   sbatch horovodrun.sbatch train.py --epochs 3
#
# With STALLWATCH_SERVER set, the job reports to that server. Otherwise it gets its own, on its
# first node. Every option of `stallwatch run` has a variable, such as STALLWATCH_WEBHOOK.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --requeue
#SBATCH --open-mode=append

hosts=$(scontrol show hostnames | sed "s/\$/:$SLURM_NTASKS_PER_NODE/" | paste -sd,)

exec stallwatch run -- \
    horovodrun -np "$SLURM_NTASKS" -H "$hosts" python "$@"
