#!/usr/bin/env bash
# Usage: slow-tests.sh [PART...]
# Runs the checks that take too long for .ci/run, by default all of these parts:
#   sanitizers   the unit tests under AddressSanitizer and UBSan
#   lint         the linters, with clang-tidy on each file alone, which also finds missing includes
#   tests        the end-to-end tests that are marked slow; they fetch 3.2 GB of trained models
#   engines      vLLM and SGLang as judges; it fetches them and a model, and needs 12 GB of memory
#   outside      Paddle and MindSpore as judges, and very large files; it needs 15 GB of disk
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

known=(sanitizers lint tests engines outside)
(($# > 0)) || set -- "${known[@]}"
for part; do
  printf '%s\n' "${known[@]}" | grep -qxFe "$part" || fail "there is no part '$part'" "choose from: ${known[*]}"
done

run_part() {
  local scripts=$checkout/scripts
  case $1 in
  sanitizers) "$scripts/sanitize.sh" ;;
  lint) SHARDPRESS_UNITY=OFF "$scripts/lint.sh" ;;
  tests) SHARDPRESS_SLOW_TESTS=1 "$scripts/test.sh" -m slow ;;
  engines) "$scripts/engine-checks.sh" ;;
  outside) "$scripts/outside-checks.sh" ;;
  esac
}

failed=()
for part; do
  say "Slow tier: $part"
  run_part "$part" || failed+=("$part")
done
((${#failed[@]} == 0)) || fail "these parts failed: ${failed[*]}" "fix them, then run: $0 ${failed[*]}"
say "These parts passed: $*"
