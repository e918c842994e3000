#!/usr/bin/env bash
# Times compression that needs no data against a copy and llm-compressor. --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
run_benchmark stream_bench.py "$@"
