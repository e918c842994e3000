#!/bin/bash
# Task N of an array compresses a model by recipe or job file N, from 0, into FOLDER/NAME.
#   sbatch --array=0-1 recipes.sbatch MODEL FOLDER w4a16-gptq my-job.json --calibration text.txt
#SBATCH --job-name=shardpress --output=%x-%A_%a.log
#SBATCH --nodes=1 --ntasks-per-node=2 --cpus-per-task=8 --mem=32G --time=4:00:00
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append
set -euo pipefail
# shellcheck source=slurm/launch.sh
source "${SHARDPRESS_CHECKOUT:?export it as the folder that holds slurm/}/slurm/launch.sh"

(($# >= 3)) || fail "too few arguments" "give MODEL FOLDER RECIPE... [FLAG...]"
model=$1 folder=$2 recipes=()
shift 2
while (($# > 0)) && [[ $1 != -* ]]; do
  recipes+=("$1")
  shift
done
((${#recipes[@]} > 0)) || fail "no recipe was given" "give MODEL FOLDER RECIPE... [FLAG...]"
if [[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || ((SLURM_ARRAY_TASK_ID >= ${#recipes[@]})); then
  fail "this job is not the array task of any recipe" "submit with --array=0-$((${#recipes[@]} - 1))"
fi

recipe=${recipes[SLURM_ARRAY_TASK_ID]}
run_shardpress compress "$model" "$folder/$(basename "$recipe" .json)" --job "$recipe" "$@"
