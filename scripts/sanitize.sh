#!/usr/bin/env bash
# Runs the unit tests under AddressSanitizer and UBSan. Arguments go to ctest, such as -R text.
set -euo pipefail
export SHARDPRESS_BUILD=${SHARDPRESS_SANITIZE_BUILD:-$(dirname "$0")/../build-sanitize}
export SHARDPRESS_CUDA=OFF
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

configure -DBUILD_TESTING=ON -DSHARDPRESS_INSTRUMENT=TESTS -DCMAKE_BUILD_TYPE=None
compile unit_tests
use_local_mpi

say "Running the unit tests under AddressSanitizer and UBSan"
export UBSAN_OPTIONS=print_stacktrace=1
export LSAN_OPTIONS=print_suppressions=0:suppressions=$checkout/tests/support/leaks.supp
ctest --test-dir "$build" --output-on-failure --no-tests=error "$@"
