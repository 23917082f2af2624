#!/bin/bash
# One rank for each SLURM task: mpi4py, or Horovod with MPI.
#
#   sbatch srun.sbatch train.py --epochs 3
#
# With STALLWATCH_SERVER set, the job reports to that server. Otherwise it gets its own, on its
# first node. Every option of `stallwatch run` has a variable, such as STALLWATCH_WEBHOOK.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --requeue
#SBATCH --open-mode=append

# The MPI library decides: pmi2 for MPICH, pmix for Open MPI.
exec stallwatch run -- \
    srun --export=ALL --mpi="${SLURM_MPI_TYPE:-pmi2}" python "$@"
