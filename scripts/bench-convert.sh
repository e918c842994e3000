#!/usr/bin/env bash
# Times conversions against a copy, and Paddle's quantization against Paddle. --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
prepare_overlay frameworks
configure -DCMAKE_BUILD_TYPE=Release
compile shardpress
use_local_mpi
export PYTHONPATH=$checkout/scripts
exec "$judge/bin/python" "$checkout/benchmarks/convert_bench.py" "$@"
