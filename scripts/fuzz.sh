#!/usr/bin/env bash
# Usage: fuzz.sh [SECONDS] [TARGET...]
# Runs the libFuzzer targets of tests/fuzz in turn: by default all, for 600 seconds each.
set -euo pipefail
export SHARDPRESS_BUILD=${SHARDPRESS_FUZZ_BUILD:-$(dirname "$0")/../build-fuzz}
export SHARDPRESS_CUDA=OFF
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

seeds=$checkout/tests/fuzz/seeds

# Clang before 16 cannot compile the ranges of libstdc++, so take the newest that apt has.
install_clang() {
  clang="clang++"
  has_command apt-cache || return 0
  local version
  version=$(newest_clang)
  if [[ -z $version ]]; then
    update_package_lists
    version=$(newest_clang)
  fi
  ((${version:-0} >= 16)) || fail "apt has no Clang of version 16 or later" "use a newer release of the system"
  install_packages "clang-$version" "libclang-rt-$version-dev"
  clang=clang++-$version
}

newest_clang() {
  apt-cache pkgnames libclang-rt- | sed -nE 's/^libclang-rt-([0-9]+)-dev$/\1/p' | sort -n | tail -n 1
}

# The words that the parsers look for, alone and as keys.
write_dictionary() {
  grep -rohE '"[A-Za-z][A-Za-z0-9_.-]{1,40}"' "$checkout"/src/{models,io,tensors,formats,checkpoint,data} \
    "$checkout/src/base/dtype.cpp" "$checkout/jobs" | tr -d '"' | sort -u |
    sed -E 's/.*/"&"\n"\\"&\\":1,"\n"\\"&\\":true,"/' >"$build/words.dict"
}

# fuzz TARGET: what it learns stays in the build folder, for the next run.
fuzz() {
  local corpus=$build/corpus/$1 log=$build/$1.log
  mkdir -p "$corpus"
  say "Fuzzing $1 for $seconds s; the log is $log"
  if "$build/test-bin/fuzz_$1" -max_total_time="$seconds" -timeout=20 -max_len=8192 -len_control=0 \
    -dict="$build/words.dict" -artifact_prefix="$build/$1-" "$corpus" "$seeds/$1" 2>"$log"; then
    tail -n 1 "$log"
  else
    tail -n 60 "$log" >&2
    failed+=("$1")
  fi
}

seconds=600
if [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  seconds=$1
  shift
fi
known=("$seeds"/*)
known=("${known[@]##*/}")
(($# > 0)) || set -- "${known[@]}"
for target; do
  [[ " ${known[*]} " == *" $target "* ]] || fail "there is no target '$target'" "choose from: ${known[*]}"
done

install_clang
CXX=$clang configure -DBUILD_TESTING=ON -DSHARDPRESS_INSTRUMENT=FUZZERS -DCMAKE_BUILD_TYPE=None
compile "${@/#/fuzz_}"
write_dictionary

# Every input is written to files, which is many times faster in memory.
[[ ! -w /dev/shm ]] || export TMPDIR=/dev/shm
export UBSAN_OPTIONS=print_stacktrace=1
failed=()
for target; do
  fuzz "$target"
done
((${#failed[@]} == 0)) || fail "these targets found a fault: ${failed[*]}" \
  "fix it, and add the input that the log names to tests/fuzz/seeds"
