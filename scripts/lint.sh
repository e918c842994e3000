#!/usr/bin/env bash
# Usage: lint.sh [FOLDER...]
# Installs the linters that are missing and runs them all. It changes no source. With folders, such
# as src/io, it runs only clang-tidy, and only on those. clang-tidy takes each layer as one file,
# or with SHARDPRESS_UNITY=OFF each file alone.
set -euo pipefail
export SHARDPRESS_BUILD=${SHARDPRESS_LINT_BUILD:-$(dirname "$0")/../build-lint}
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

# Each version of the clang tools formats and warns differently, so all systems get version 22:
# from the distribution if it has that, else as Python wheels. Earlier versions of clang-tidy
# also examine system headers, which takes seven times as long.
find_clang_tools() {
  clang_format=clang-format-22 clang_tidy=clang-tidy-22
  if has_command "$clang_format" && has_command "$clang_tidy"; then
    return
  fi
  if has_command apt-cache; then
    update_package_lists
    if apt-cache show "$clang_tidy" &>/dev/null; then
      install_packages "$clang_format" "$clang_tidy"
      return
    fi
  fi
  prepare_venv "$cache/clang"
  clang_format=$cache/clang/bin/clang-format clang_tidy=$cache/clang/bin/clang-tidy
}

# check NAME COMMAND...: goes on after a failure, so that one run shows all findings.
check() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

cd "$checkout"
# Configuring writes the compile commands that clang-tidy reads.
configure -DBUILD_TESTING=ON "-DSHARDPRESS_UNITY=${SHARDPRESS_UNITY:-ON}"
has_command shellcheck || install_packages shellcheck
find_clang_tools
linters=$cache/lint
prepare_venv "$linters"

failed=()
if (($# == 0)); then
  check clang-format find include src tests benchmarks -regex '.*\.\(cpp\|h\|cu\|cuh\)' \
    -exec "$clang_format" --dry-run --Werror {} +
  check shellcheck shellcheck --external-sources scripts/*.sh benchmarks/*.sh slurm/* .ci/run tests/releases/*.sh
  check layers "$linters/bin/python" scripts/check_layers.py
  check "ruff check" "$linters/bin/ruff" check
  check "ruff format" "$linters/bin/ruff" format --diff
  check mypy "$linters/bin/mypy"
fi
check clang-tidy "$linters/bin/python" scripts/tidy.py "$clang_tidy" "$build" "$cache/tidy" "$@"

((${#failed[@]} == 0)) || fail "these checks failed: ${failed[*]}" "fix the findings above"
say "All checks passed"
