#!/usr/bin/env bash
# Records what the built program stores, in a folder named for its version. Run scripts/test.sh first.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

shardpress() {
  "$build/bin/shardpress" "$@"
}

use_local_mpi
folder=$checkout/tests/releases/$(shardpress --version | sed -n '1s/.* //p')
[[ ! -e $folder ]] || fail "$folder is already recorded" "raise the version first"
# Paths end up in the stored files, so they are made in a neutral place.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

SHARDPRESS_BUILD=$build "$judge/bin/python" "$checkout/scripts/generate_model.py" model --shape tiny-llama \
  --set hidden_size=32 --set intermediate_size=32 --set num_hidden_layers=2 --set vocab_size=64 \
  --set bos_token_id=1
for row in 1 2 3 4; do echo "{\"input_ids\": [$(seq -s , "$row" 63)]}"; done >ids.jsonl
cp -r "$checkout/jobs" recipes
rm recipes/job.schema.json
cat >job.json <<'END'
{
  # Paths are relative to this file.
  "model": "model",
  "calibration": {"data": "ids.jsonl", "inputs": "dense"},
  "prune": {"pattern": "2:4"},
  "quantize": {"scheme": "W4A16", "method": "gptq"},
  "overrides": [{"match": "re:.*down_proj", "quantize": {"scheme": "W8A16"}}],
  "keep": ["hessians", "masks"]
}
END
# Its journal holds decisions, and its statistics a survey.
cat >sized.yaml <<'END'
model: model
calibration: {data: ids.jsonl, generate: {length: 16}}
target_size: 5 bits
keep: [statistics]
END

# record JOB FINISHED STOPPED
record() {
  local job=(compress --job "$1" --device cpu) status=0
  shardpress "${job[@]}" --set "output=$2"
  # A warning signal, as the first block is being written, stops it with a snapshot.
  LD_PRELOAD=$build/test-bin/libio_faults.so IO_FAULT="pwrite warn 1 1 model-00002-of-" \
    shardpress "${job[@]}" --set "output=$3" || status=$?
  ((status == 75)) || fail "$1 did not stop" "check the fault that stops it"
  rm -f "$2"/shardpress/{log.txt,report.html} "$3"/shardpress/unfinished/{shardpress/log.txt,shardpress-private-names}
}

record job.json finished stopped
record sized.yaml sized sized-stopped
cp -r . "$folder"
