#!/usr/bin/env bash
# Times compression that needs no data against a copy and llm-compressor. --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
configure -DCMAKE_BUILD_TYPE=Release
compile shardpress
use_local_mpi
export PYTHONPATH=$checkout/scripts
exec "$judge/bin/python" "$checkout/benchmarks/stream_bench.py" "$@"
