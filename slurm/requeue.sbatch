#!/bin/bash
# Runs a long compress job on CPU nodes, in slices of 30 minutes to 2 hours that fit gaps in the
# schedule. It requeues itself two minutes before each slice ends.
#   sbatch requeue.sbatch compress MODEL OUTPUT --job w4a16-best --calibration text.txt
#SBATCH --job-name=shardpress --output=%x-%j.log
#SBATCH --nodes=2 --ntasks-per-node=2 --cpus-per-task=8 --mem=32G --time=2:00:00 --time-min=30
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append
set -euo pipefail
# shellcheck source=slurm/launch.sh
source "${SHARDPRESS_CHECKOUT:?export it as the folder that holds slurm/}/slurm/launch.sh"

run_shardpress "$@"
