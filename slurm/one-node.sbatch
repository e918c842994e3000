#!/bin/bash
# Runs any command on the cores of one node.
#   sbatch one-node.sbatch compress MODEL OUTPUT --job w4a16-gptq --calibration text.txt
#SBATCH --job-name=shardpress --output=%x-%j.log
#SBATCH --nodes=1 --ntasks-per-node=2 --cpus-per-task=8 --mem=32G --time=4:00:00
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append
set -euo pipefail
# shellcheck source=slurm/launch.sh
source "${SHARDPRESS_CHECKOUT:?export it as the folder that holds slurm/}/slurm/launch.sh"

run_shardpress "$@"
