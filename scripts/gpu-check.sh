#!/usr/bin/env bash
# Checks shardpress on this host's GPUs in 9 minutes at most, not counting a build. It runs from a
# checkout, or from the bundle that scripts/bundle.sh makes.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/cuda-host.sh
source "$checkout/scripts/cuda-host.sh"
# shellcheck source=scripts/steps.sh
source "$checkout/scripts/steps.sh"

usage() {
  cat <<END
Usage: scripts/gpu-check.sh [OPTION...] [PART...] [-- BENCHMARK_OPTION...]
Parts, by default all, and always in this order: ${all_parts[*]}
  --output DIR     where gpu-check.tar.gz goes, with all logs and results (default: out/gpu-check)
  --python PATH    a Python that has PyTorch (default: the first that is found)
  --seconds N      the time limit of the whole check, which those of its steps follow (default: 540)
  --no-build       use the programs as they are
  --emulated       check the host emulation of a GPU, at tiny sizes
Models take about 12 GB under TMPDIR meanwhile. Exits with 0 if no step failed.
END
}

parse_arguments() {
  local asked=() part
  while (($# > 0)); do
    case $1 in
      --output | --python | --seconds)
        [[ -n ${2:-} ]] || fail "$1 needs a value" "see --help"
        printf -v "${1#--}" %s "$2"
        shift
        ;;
      --no-build) needs_build= ;;
      --emulated) emulated=yes ;;
      --help) usage && exit ;;
      --) benchmark_options=("${@:2}") && break ;;
      *)
        [[ " ${all_parts[*]} " == *" $1 "* ]] || fail "'$1' is no option or part" "see --help"
        asked+=("$1")
        ;;
    esac
    shift
  done
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || fail "--seconds is '$seconds'" "give a positive whole number"
  for part in "${all_parts[@]}"; do
    [[ " ${asked[*]:-$part} " != *" $part "* ]] || parts+=("$part")
  done
}

# refuse CAUSE REMEDY: like `fail`, but the archive gets the cause too.
refuse() {
  record FAILED set-up "$1"
  fail "$@"
}

use_bundle() {
  build=$checkout needs_build='' mpirun=$checkout/bin/mpirun
  local needed found
  needed=$(<"$checkout/needs-glibc")
  found=$(getconf GNU_LIBC_VERSION 2>/dev/null) || found="no glibc"
  if [[ $found != glibc* ]] || ! printf '%s\n' "$needed" "${found#glibc }" | sort -V -C; then
    refuse "this bundle needs glibc $needed, but the host has $found" \
      "run scripts/bundle.sh on a system that is no newer than this host"
  fi
}

# Sets `with_cuda` to the start of a command. PyTorch is spared it, and keeps its own libraries.
find_cuda() {
  [[ -f $module ]] || refuse "$module is missing" "run this from a checkout, without --no-build"
  local path missing
  path=$(library_path_for "$module" "${python:-python3}")
  missing=$(missing_libraries "$module" "$path" | xargs)
  [[ -z $missing ]] || refuse "found neither a CUDA Toolkit nor PyTorch's wheels with $missing" \
    "set CUDA_HOME or LD_LIBRARY_PATH, or give --python one whose PyTorch is built for that CUDA"
  with_cuda=(env "LD_LIBRARY_PATH=$path" "SHARDPRESS_CUDA_MODULE=$module")
}

describe_host() {
  timeout 20 nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv 2>/dev/null || true
  echo "$(nproc) cores, $(getconf GNU_LIBC_VERSION), Python: ${python:-none with PyTorch}"
  "${with_cuda[@]}" ldd "$module" | grep -E 'lib(cu|nccl)' || true
}

# A step that hangs leaves a third of its part's time to the steps after it.
short_step() {
  step "$1" $(((deadline - SECONDS) * 2 / 3)) "${with_cuda[@]}" "${@:2}"
}

check_selftest() {
  local ranks launch=("$mpirun" --oversubscribe --bind-to none)
  # This one needs no MPI, so it tells a fault of the launcher from one of the GPU.
  short_step selftest-1-rank "${selftest[@]}" ${emulated:+--quick}
  for ranks in 2 $( ((gpus <= 2)) || echo "$gpus"); do
    short_step "selftest-$ranks-ranks" "${launch[@]}" -n "$ranks" \
      "${selftest[@]}" ${emulated:+--quick}
  done
  ((gpus == 1)) || return 0
  # NCCL refuses two ranks on one card, unless it takes them to be on different hosts. They take
  # turns on the card while they wait for each other, so the sizes are small.
  must_say="messages go by NCCL" short_step selftest-2-ranks-nccl \
    NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_P2P_DISABLE=1 "${launch[@]}" \
    -n 1 env NCCL_HOSTID=gpu-check-0 "${selftest[@]}" --quick : \
    -n 1 env NCCL_HOSTID=gpu-check-1 "${selftest[@]}" --quick
}

check_tests() {
  local name
  for name in "${gpu_tests[@]}"; do
    short_step "$name" SHARDPRESS_TEST_DEVICE=cuda SHARDPRESS_TEST_REQUIRE_DEVICE=1 \
      "$build/test-bin/$name" --gtest_brief=1
  done
}

check_sanitizer() {
  local sanitizer tool options
  sanitizer=$(find_sanitizer)
  if [[ -n $emulated ]]; then
    record skipped compute-sanitizer "it needs a real GPU"
  elif [[ -z $sanitizer ]]; then
    record skipped compute-sanitizer "it is neither on the PATH nor in a CUDA Toolkit"
  elif ((deadline - SECONDS < seconds / 4)); then
    record skipped compute-sanitizer "too little time is left; run 'gpu-check.sh sanitizer'"
  else
    for tool in memcheck synccheck racecheck; do
      # NVIDIA documents false reports in cuBLAS's kernels. Ours have the namespace in their names.
      options=(--kernel-name kns=shardpress)
      # racecheck breaks down in cuBLAS if it is to leave that out. It is slow, so it comes last.
      [[ $tool != racecheck ]] || options=()
      # The program checks its calls itself, and the libraries make some that are meant to fail.
      [[ $tool != memcheck ]] || options+=(--report-api-errors no)
      skip_on="Device not supported" short_step "$tool" "$sanitizer" --tool "$tool" \
        "${options[@]}" --error-exitcode 1 --print-limit 10 "${selftest[@]}" --quick
    done
  fi
}

check_benchmark() {
  if [[ -z $python ]]; then
    record skipped benchmark "found no Python with PyTorch; name one with --python"
    return
  fi
  local tiny=() limit=$((deadline - SECONDS))
  [[ -z $emulated ]] || tiny=(--tiny --pytorch-device cpu)
  step benchmark "$limit" "$python" -B "$checkout/benchmarks/gpu_bench.py" --seconds "$limit" \
    --output "$logs" --scratch "$scratch" "${tiny[@]}" "${benchmark_options[@]}" \
    -- "${with_cuda[@]}" "$build/bin/shardpress"
}

# Each part gets its share of the time that is left. The sanitizers get only what the others spare.
run_parts() {
  local -A shares=([benchmark]=6 [selftest]=2 [tests]=1 [sanitizer]=0)
  local part total=0
  for part in "${parts[@]}"; do
    total=$((total + ${shares[$part]}))
  done
  for part in "${parts[@]}"; do
    deadline=$seconds
    ((total == 0)) || deadline=$((SECONDS + (seconds - SECONDS) * ${shares[$part]} / total))
    total=$((total - ${shares[$part]}))
    "check_$part"
  done
}

# Runs however the check ends.
finish() {
  local status=$?
  set +e
  trap '' INT TERM HUP PIPE
  stop_running_step
  ((status == 0 || ${#failed[@]} > 0)) || record FAILED check "it ended early, with exit code $status"
  conclude "$subject" "$output" || ((status != 0)) || status=1
  rm -rf "$scratch"
  exit "$status"
}

all_parts=(benchmark selftest tests sanitizer) parts=() benchmark_options=()
output=$checkout/out/gpu-check python='' seconds=540 needs_build=yes emulated='' mpirun=mpirun
parse_arguments "$@"

mkdir -p "$output"
output=$(realpath "$output") subject="before its first step" scratch=$(mktemp -d)
open_logs "$output"
trap finish EXIT
trap 'exit 130' INT TERM HUP
[[ ! -f $checkout/needs-glibc ]] || use_bundle

if [[ -n $emulated ]]; then
  gpus=1 subject="under emulation, with no GPU,"
  export CUDA_VISIBLE_DEVICES=0 # The emulation has several cards, and two ranks are to share one.
  module=${SHARDPRESS_CUDA_MODULE:-$build/test-bin/libshardpress_cuda_emulated.so}
else
  gpus=$(count_gpus)
  ((gpus > 0)) || refuse "nvidia-smi, or CUDA_VISIBLE_DEVICES if it is set, lists no GPU" \
    "run this on a GPU host that has NVIDIA's driver, or give --emulated"
  subject="on $gpus GPU(s)" module=$build/lib/shardpress/libshardpress_cuda.so
fi
if [[ -n $needs_build ]]; then
  build_for_gpu_check
  [[ -z $emulated ]] || compile shardpress_cuda_emulated
fi
SECONDS=0

if [[ -z $python ]]; then
  python=$(find_python python3 python "$judge/bin/python")
elif [[ -z $(find_python "$python") ]]; then
  refuse "$python is no Python that has PyTorch" "give --python another, or install torch in it"
fi
find_cuda

# All ranks are started here and stay on this host, even within a step of a Slurm job.
unset "${!SLURM_@}" PMI_RANK PMIX_RANK
use_local_mpi
export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo} NCCL_DEBUG=${NCCL_DEBUG:-WARN}

selftest=("$build/bin/shardpress" selftest --device cuda --scratch "$scratch")
describe_host | tee "$logs/host.txt"
run_parts
