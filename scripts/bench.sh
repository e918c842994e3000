#!/usr/bin/env bash
# Compares shardpress with llm-compressor in time, peak memory and KL divergence.
# Usage: scripts/bench.sh CALIBRATION_TEXT TEST_TEXT [OPTION...]
#    or: scripts/bench.sh --generated SHAPE [OPTION...]; --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
if (($# >= 2)) || [[ ${1:-} == --generated=* ]]; then # Else all that follows is the usage, which needs no build.
  configure -DCMAKE_BUILD_TYPE=Release
  compile shardpress sgemm_rate
fi
use_local_mpi
PYTHONPATH=$checkout/scripts exec "$judge/bin/python" "$checkout/benchmarks/bench.py" "$@"
