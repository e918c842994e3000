#!/usr/bin/env bash
# Measures mixtures of experts, memory limits, resuming and `plan`. --help lists the options.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
run_benchmark scale_bench.py "$@"
