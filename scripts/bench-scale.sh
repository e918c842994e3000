#!/usr/bin/env bash
# Measures mixtures of experts, memory limits, resuming and `plan`. --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
configure -DCMAKE_BUILD_TYPE=Release
compile shardpress
use_local_mpi
export PYTHONPATH=$checkout/scripts
exec "$judge/bin/python" "$checkout/benchmarks/scale_bench.py" "$@"
