#!/usr/bin/env bash
# Installs the linters that are missing and runs them all. It changes no source.
set -euo pipefail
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

# Copies the host compiler's commands for our own sources into a folder, and lists those sources.
# That covers CUDA files as the emulation compiles them, and leaves out what is not built here.
keep_host_commands() {
  mkdir -p "$1"
  "$linters/bin/python" - "$build" "$1" <<'PYTHON'
import json, pathlib, sys
build, folder = map(pathlib.Path, sys.argv[1:])
commands = json.loads((build / "compile_commands.json").read_text())
kept = [c for c in commands if " -x cu " not in c["command"] and build not in pathlib.Path(c["file"]).parents]
(folder / "compile_commands.json").write_text(json.dumps(kept))
print(*{c["file"] for c in kept}, sep="\n")
PYTHON
}

# Starts with the largest files, so that no core is left alone with one at the end.
run_clang_tidy() {
  # Clang's omp.h is in a package that conflicts with its other versions, so borrow GCC's, less the
  # one attribute that Clang cannot read.
  local openmp=("--extra-arg=-idirafter$(g++ -print-file-name=include)"
    '--extra-arg=-D__malloc__(...)=__malloc__')
  keep_host_commands "$build/tidy" | xargs -d '\n' ls -S |
    xargs -d '\n' -n 1 -P "$(nproc)" "$clang_tidy" -p "$build/tidy" --quiet "${openmp[@]}" 2>&1 |
    sed -E '/^[0-9]+ warnings? generated\.$/d'
}

# check NAME COMMAND...: goes on after a failure, so that one run shows all findings.
check() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

cd "$checkout"
# Configuring writes the compile commands that clang-tidy reads.
configure -DBUILD_TESTING=ON
has_command shellcheck || install_packages shellcheck
find_clang_tools
linters=$cache/lint
prepare_venv "$linters"

cpp_folders=(include src tests benchmarks)
failed=()
check clang-format find "${cpp_folders[@]}" -regex '.*\.\(cpp\|h\|cu\|cuh\)' \
  -exec "$clang_format" --dry-run --Werror {} +
check shellcheck shellcheck --external-sources scripts/*.sh benchmarks/*.sh slurm/* .ci/run tests/releases/*.sh
check layers "$linters/bin/python" scripts/check_layers.py
check "ruff check" "$linters/bin/ruff" check
check "ruff format" "$linters/bin/ruff" format --diff
check mypy "$linters/bin/mypy"
check clang-tidy run_clang_tidy

((${#failed[@]} == 0)) || fail "these checks failed: ${failed[*]}" "fix the findings above"
say "All checks passed"
