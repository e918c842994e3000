"""Has vLLM judge every scheme, in linear layers and in experts, on each card, on 1 and 2 ranks."""

import json
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path

import torch
import transformers

from loaders.overlay import Json
from loaders.scheme_names import CALIBRATED, MODELOPT_SCHEMES, SCHEMES
from loaders.vllm_judge import CARDS, Case, judge

JOBS: dict[str, Json] = {
    **{scheme: {"quantize": {"scheme": scheme}} for scheme in SCHEMES},
    **{
        f"modelopt {scheme}": {"quantize": {"scheme": scheme}, "format": "modelopt"}
        for scheme in MODELOPT_SCHEMES
    },
    "format fp8": {"quantize": {"scheme": "FP8_BLOCK"}, "format": "fp8"},
    "W4A16 in groups of 16": {"quantize": {"scheme": "W4A16", "group_size": 16}},
    "W4A16 in groups of 32": {"quantize": {"scheme": "W4A16", "group_size": 32}},
    "W4A16 by rows": {"quantize": {"scheme": "W4A16", "group_size": -1}},
    "W8A16 by rows": {"quantize": {"scheme": "W8A16", "group_size": -1}},
    "W4A16 with negative scales": {
        "quantize": {"scheme": "W4A16", "scales": "importance", "negative_scales": True}
    },
    "mixed precision": {
        "quantize": {"scheme": "W4A16"},
        "overrides": [{"match": r"re:model\.layers\.1\.", "quantize": {"scheme": "FP8_DYNAMIC"}}],
    },
    "modelopt mixed precision": {
        "quantize": {"scheme": "NVFP4"},
        "overrides": [{"match": r"re:model\.layers\.1\.", "quantize": {"scheme": "FP8"}}],
        "kv_cache": {},
        "format": "modelopt",
    },
}

# Each rank's part of a layer is a multiple of 128, and of an expert 256, which W4AFP8 needs.
SIZES = {
    "vocab_size": 128,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 256,
    "initializer_range": 0.04,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
# The model type, its settings, and what the job leaves dense, so that only those layers are judged.
LAYERS: dict[str, tuple[str, Json, list[str]]] = {
    "linear": ("llama", SIZES, ["lm_head"]),
    "experts": ("qwen3_moe", SIZES | EXPERTS, ["lm_head", r"re:.*\.self_attn\."]),
}


def write_model(folder: Path, model_type: str, settings: Json) -> Path:
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))}\n{result.stderr}")


def compress(program: Path, source: Path, job: Json, folder: Path, engine: str = "any") -> Case:
    """Runs a job in a new folder, and decodes its output."""
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps(job))
    options: list[str | Path] = ["--job", folder / "job.json", "--engine", engine]
    quantize = job.get("quantize", {})
    if quantize.get("scheme") in CALIBRATED or "scales" in quantize:
        rows = torch.randint(100, (8, 128), generator=torch.Generator().manual_seed(0)).tolist()
        (folder / "ids.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in rows))
        options += ["--calibration", folder / "ids.jsonl"]
    _run(program, "compress", source, folder / "output", "--device", "cpu", *options)
    _run(program, "convert", folder / "output", folder / "decoded", "--to", "hf")
    return Case(folder / "output", folder / "decoded")


def run_matrix(
    program: Path,
    folder: Path,
    names: Iterable[str] = JOBS,
    cards: Sequence[int] = CARDS,
    degrees: Sequence[int] = (1, 2),
) -> list[Json]:
    """Returns a row for each case: "scheme", "layers", "sm", "tp" and the fields of its verdict.

    `names` are keys of JOBS, and `degrees` are numbers of tensor-parallel ranks. The checkpoints
    are written in `folder`.
    """
    sources = {kind: write_model(folder / kind, *LAYERS[kind][:2]) for kind in LAYERS}
    rows, cases = [], []
    for name, layers in product(names, LAYERS):
        job = JOBS[name] | {"ignore": LAYERS[layers][2]}
        written = compress(program, sources[layers], job, folder / f"{name}, {layers}")
        for sm, tp in product(cards, degrees):
            rows.append({"scheme": name, "layers": layers, "sm": sm, "tp": tp})
            cases.append(Case(written.checkpoint, written.decoded, sm, tp))
    return [row | asdict(verdict) for row, verdict in zip(rows, judge(cases), strict=True)]
