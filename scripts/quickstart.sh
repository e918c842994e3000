#!/usr/bin/env bash
# Installs what is missing, builds, fetches a small model, quantizes it to 4 bits on 2 ranks, and
# prints its size, perplexity and KL divergence. Models go under out/. HF_ENDPOINT picks a mirror.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

hub=${HF_ENDPOINT:-https://huggingface.co}
out=$checkout/out
# Every Debian and Ubuntu system has these texts.
licenses=/usr/share/common-licenses
gpu_caveat="This host's GPU cannot be used, for the reason that the self-test gave."
gpu_caveat+=" So this script passes --device cpu, as your own commands must."

# fetch NAME FOLDER: the folder appears only when it is whole, and is then reused.
fetch() {
  [[ ! -d $2 ]] || return 0
  say "Fetching $1"
  local file
  mkdir -p "$2.partial"
  for file in config.json generation_config.json tokenizer.json tokenizer_config.json \
    model.safetensors; do
    if ! curl --fail --location --silent --show-error --connect-timeout 15 --retry 1 \
      --speed-limit 1000 --speed-time 300 \
      --output "$2.partial/$file" "${hub%/}/$1/resolve/main/$file"; then
      rm -r "$2.partial"
      return 1
    fi
  done
  mv "$2.partial" "$2"
}

# Sets `model` to the folder of the best model that can be had, and `caveat` to what to know of it.
choose_model() {
  model=$out/SmolLM2-135M-Instruct caveat=
  fetch HuggingFaceTB/SmolLM2-135M-Instruct "$model" && return

  model=$out/gpt2
  caveat="SmolLM2 could not be fetched, so this is GPT-2. Its quantized weights are stored dense,"
  caveat+=" since transformers loads it in no other form, so it does not shrink."
  fetch openai-community/gpt2 "$model" && return

  model=$out/random-llama
  caveat="No model could be fetched from $hub, so this is a small RANDOM model."
  caveat+=" The figures show that the program runs, and nothing about quality."
  say "$caveat"
  has_command python3 || install_packages python3
  rm -rf "$model"
  python3 "$checkout/scripts/generate_model.py" "$model" --shape tiny-llama
}

# Runs the program on 2 ranks that share the cores, even if there is only one.
shardpress() {
  local cores
  cores=$(nproc)
  OMPI_MCA_mpi_yield_when_idle=$((cores < 2)) mpirun -n 2 --oversubscribe --bind-to none \
    "$build/bin/shardpress" "$@" --threads $((cores < 2 ? 1 : cores / 2))
}

# passes_selftest DEVICE: prints only what went wrong.
passes_selftest() {
  local text
  text=$(shardpress selftest --quick --device "$1" 2>&1) && return
  grep -Ev '^ok |\] checking ' <<<"$text" >&2
  return 1
}

# Sets `device`. shardpress itself never leaves a GPU idle unless it is told to.
choose_device() {
  say "Checking the device"
  device=auto
  passes_selftest auto && return
  passes_selftest cpu || fail "shardpress fails its self-test on the CPU" "see the messages above"
  device=cpu
  say "$gpu_caveat"
}

megabytes() {
  stat --dereference --format %s "$1"/*.safetensors |
    awk '{ bytes += $1 } END { printf "%.1f MB", bytes / 1e6 }'
}

(($# == 0)) || fail "it takes no arguments" "run $build/bin/shardpress for a model of your own"
install_packages "${build_packages[@]}" ca-certificates curl
if nvidia-smi --list-gpus &>/dev/null; then
  (prepare_toolkit) || say "Going on without the CUDA Toolkit"
fi
configure -DCMAKE_BUILD_TYPE=Release
compile shardpress
use_local_mpi
choose_device

mkdir -p "$out"
choose_model
compressed=$model-w4a16
cat "$licenses"/{GPL-3,GFDL-1.3,LGPL-2.1} >"$out/calibration.txt"
cat "$licenses"/{Apache-2.0,MPL-2.0} >"$out/test.txt"

say "Quantizing $model with GPTQ"
shardpress compress "$model" "$compressed" --job w4a16-gptq --overwrite --device "$device" \
  --calibration "$out/calibration.txt" --set calibration.samples=16 --set calibration.length=512

say "Comparing the result with its source, on other text"
shardpress eval "$compressed" --reference "$model" --data "$out/test.txt" --samples 4 --length 512 \
  --device "$device"
echo "size: $(megabytes "$model") before, $(megabytes "$compressed") after"

say "The compressed model is in $compressed"
[[ -z $caveat ]] || say "$caveat"
[[ $device == auto ]] || say "$gpu_caveat"
