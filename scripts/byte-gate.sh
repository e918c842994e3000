#!/usr/bin/env bash
# Usage: byte-gate.sh COMMIT [PATTERN]
# Builds a commit and the working tree, and compares what the two write for a matrix of tiny jobs.
# A regular expression chooses some of the jobs by name.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

(($# >= 1)) || fail "no commit was given" "run, for example: $0 HEAD"
commit=$(git -C "$checkout" rev-parse --verify --quiet "$1^{commit}") ||
  fail "'$1' is no commit" "give a hash, a branch or a tag"
earlier=$cache/gate/$commit

build_programs() {
  configure -DBUILD_TESTING=ON -DSHARDPRESS_WERROR=ON
  compile shardpress shardpress_cuda_emulated
}

# With that commit's own scripts, which know its packages.
build_earlier() {
  [[ ! -f $earlier/built ]] || return 0
  mkdir -p "$earlier"
  git -C "$checkout" archive "$commit" | tar --extract --directory "$earlier"
  SHARDPRESS_BUILD=$earlier/build bash -euc \
    "source '$earlier/scripts/common.sh'; $(declare -f build_programs); build_programs" "$0"
  touch "$earlier/built"
}

alone gate build_earlier
build_programs
use_local_mpi
PYTHONPATH=$checkout/scripts python3 -m gate.compare "$earlier/build" "$build" "$cache/gate" "${@:2}"
