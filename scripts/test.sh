#!/usr/bin/env bash
# Installs what is missing, builds, and runs every test but those of slow-tests.sh. Arguments go to
# pytest, such as -k gptq.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

configure -DBUILD_TESTING=ON -DSHARDPRESS_WERROR=ON
# For the tests of two network namespaces and of the manual page.
install_packages iproute2 groff-base
# Ubuntu has Chromium only as a snap, so there the tests in a browser are skipped.
if grep -qsx ID=debian /etc/os-release; then install_packages chromium; fi
# The judge's downloads need little of the cores.
(
  prepare_judge
  prepare_llama_cpp
) &
judge_install=$!
status=0
compile all || status=$?
wait "$judge_install"
((status == 0)) || exit "$status"
use_local_mpi

say "Running the unit tests"
ctest --test-dir "$build" --parallel 2 --output-on-failure --no-tests=error

say "Running the tests against transformers, tokenizers and llm-compressor"
cd "$checkout"
# Three workers keep two cores busy, since many tests wait for Slurm, mpirun or a time-out.
SHARDPRESS_BUILD=$build "$judge/bin/python" -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@"
