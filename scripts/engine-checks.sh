#!/usr/bin/env bash
# Has vLLM's loader and SGLang's config matching judge our outputs, without a GPU. It fetches the
# engines and a model of 2.7 GB, and needs 12 GB of memory. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_vllm
prepare_sglang
"$judge/bin/hf" download --quiet ibm-granite/granite-3.1-1b-a400m-instruct >&2
configure
compile shardpress
use_local_mpi
cd "$checkout"
SHARDPRESS_BUILD=$build SHARDPRESS_SLOW_TESTS=1 "$judge/bin/python" -m pytest \
  tests/interop/test_{vllm,vllm_families,sglang}.py "$@"
