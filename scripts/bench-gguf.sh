#!/usr/bin/env bash
# Compares our GGUF files with llama.cpp's own, in KL divergence, size, time and memory.
# Usage: scripts/bench-gguf.sh CALIBRATION_TEXT TEST_TEXT [OPTION...]; --help lists the options.
# With SHARDPRESS_BUILD set, it takes the program in that folder as it is, and builds nothing.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
prepare_llama_cpp
if (($# >= 2)) && [[ -z ${SHARDPRESS_BUILD:-} ]]; then
  configure -DCMAKE_BUILD_TYPE=Release
  compile shardpress
fi
use_local_mpi
PYTHONPATH=$checkout/scripts exec "$judge/bin/python" "$checkout/benchmarks/gguf_bench.py" "$@"
