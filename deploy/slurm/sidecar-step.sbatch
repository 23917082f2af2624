#!/bin/bash
# The sidecars are a step of their own, and nothing stands between this script and its srun.
# It needs a central server.
#
#   STALLWATCH_SERVER=http://monitor:8642 sbatch sidecar-step.sbatch train.py --epochs 3
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2

srun --overlap --export=ALL --job-name=stallwatch --mpi=none \
    --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 stallwatch sidecar --once &
sidecars=$!

# All nodes must see this folder.
if probe=$(stallwatch sidecar --copy-probe "$HOME/.cache/stallwatch"); then
    export PYTHONPATH=$probe${PYTHONPATH:+:$PYTHONPATH}
fi

srun --overlap --export=ALL --mpi="${SLURM_MPI_TYPE:-pmi2}" python "$@"
status=$?

# The end of this script ends all steps, so leave time for the last reports.
timeout 5 tail --pid="$sidecars" --sleep-interval=0.2 --follow /dev/null
exit "$status"
