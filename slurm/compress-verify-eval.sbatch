#!/bin/bash
# Compresses a model, verifies the output, and compares it with the model on TEST_DATA. The flags
# are compress's; those after -- are eval's.
#   sbatch compress-verify-eval.sbatch MODEL OUTPUT TEST_DATA --job fp8 -- --samples 64
#SBATCH --job-name=shardpress --output=%x-%j.log
#SBATCH --nodes=1 --ntasks-per-node=2 --cpus-per-task=8 --mem=32G --time=4:00:00
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append
set -euo pipefail
# shellcheck source=slurm/launch.sh
source "${SHARDPRESS_CHECKOUT:?export it as the folder that holds slurm/}/slurm/launch.sh"

(($# >= 3)) || fail "too few arguments" "give MODEL OUTPUT TEST_DATA [FLAG...] [-- EVAL_FLAG...]"
model=$1 output=$2 test_data=$3 compress_flags=()
shift 3
while (($# > 0)) && [[ $1 != -- ]]; do
  compress_flags+=("$1")
  shift
done
eval_flags=("${@:2}")
[[ -r $test_data ]] || fail "cannot read the test data $test_data" "give it as the third argument"

finished_at() {
  stat --format=%y "$output/config.json" 2>/dev/null || true
}

before=$(finished_at)
run_shardpress compress "$model" "$output" "${compress_flags[@]}"
[[ $(finished_at) == "$before" ]] || compressed_in_this_run=yes
run_shardpress verify "$output"
run_shardpress eval "$output" --reference "$model" --data "$test_data" "${eval_flags[@]}"
