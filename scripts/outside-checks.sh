#!/usr/bin/env bash
# Has Paddle and MindSpore judge our files, and takes files of over 4 GiB there and back. It fetches
# 3.4 GB, and needs 15 GB of disk and 10 GB of memory. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_judge
prepare_overlay frameworks
configure
compile shardpress
use_local_mpi
cd "$checkout"
SHARDPRESS_BUILD=$build SHARDPRESS_SLOW_TESTS=1 "$judge/bin/python" -m pytest tests/interop/test_frameworks.py "$@"
