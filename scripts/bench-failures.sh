#!/usr/bin/env bash
# Times the refusal of oversized input, and the end of a job in which one rank fails. It fails if a
# time is over its bound, so run it on an idle machine.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
configure -DBUILD_TESTING=ON
compile io_faults
run_benchmark failure_bench.py "$@"
