#!/usr/bin/env bash
# Times conversions against a copy, and Paddle's quantization against Paddle. --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
prepare_overlay frameworks
run_benchmark convert_bench.py "$@"
