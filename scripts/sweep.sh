#!/usr/bin/env bash
# Measures what transformers, vLLM, SGLang and llama.cpp do with our outputs, and rewrites
# src/engine/loaders.jsonl and the manual's tables. Arguments such as --only NAME go to each step.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
prepare_vllm
prepare_sglang
prepare_llama_cpp
configure
use_local_mpi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Each step's outputs depend on what the steps before it put in the table.
for step in names runs probes gguf check docs; do
  compile shardpress
  say "Step: $step"
  SHARDPRESS_BUILD=$build PYTHONPATH=$checkout/scripts TQDM_DISABLE=1 \
    "$judge/bin/python" -m loaders.sweep "$step" "$work" "$@"
done
