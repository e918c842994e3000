"""Each way of storing, as a job on a tiny Llama or Qwen3-MoE.

src/plan/output_traits.cpp finds the probes that an output is like, by these names.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from loaders.program import Job
from loaders.scheme_names import CALIBRATED, MODELOPT_SCHEMES, SCHEMES

Sizes = dict[str, Any]

OTHER_INTEGERS = ("W2A16", "W3A16", "W5A16", "W6A16", "W7A16", "W4A16_ASYM")
HEAD_SCHEMES = ("W4A16", "W8A16", *OTHER_INTEGERS, "NVFP4A16", "FP8_DYNAMIC")

# Every side is two blocks of 128, so that two ranks can split it.
DENSE: Sizes = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "dtype": "bfloat16",
}
MIXTURE = DENSE | {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 256,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
UNGATED = DENSE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "*E",
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 256,
}
EXPERTS = r"re:.*\.experts\."
FIRST_EXPERTS = r"re:.*\.0\.mlp\.experts\."
# A loader may divide a side by the number of its scales. For these that is right, wrong and no
# whole number. Their last blocks are over half full, so a fused layer has room for all its parts'
# scales, and no error hides that they are misplaced.
PARTIAL_SIDES = {"less than a block": 96, "an even partial block": 224, "an odd partial block": 352}


@dataclass(frozen=True)
class Probe:
    name: str
    job: Job
    model: Sizes = field(default_factory=lambda: DENSE)
    needs_data: bool = False
    is_fused: bool = False


def quantize(scheme: str, **keys: Any) -> Job:
    if scheme == "format fp8":
        return quantize("FP8_BLOCK") | {"format": "fp8"}
    if scheme.startswith("modelopt "):
        return quantize(scheme.removeprefix("modelopt "), **keys) | {"format": "modelopt"}
    return {"quantize": {"scheme": scheme} | keys}


def schemes() -> Iterator[Probe]:
    only_experts = {"ignore": [r"re:.*\.self_attn\."]}
    for part, model, keys in (("", DENSE, {}), (" experts", MIXTURE, only_experts)):
        for scheme in (*SCHEMES, "format fp8"):
            yield Probe(scheme + part, quantize(scheme) | keys, model, scheme in CALIBRATED)
        yield Probe(f"W4A8 packed{part}", quantize("W4A8") | keys | {"engine": "auto"}, model)
        for scheme in ("W4A16", "W8A16"):
            for size in (16, 32, 64, -1):
                groups = f"in groups of {size}" if size > 0 else "with a scale per row"
                job = quantize(scheme, group_size=size) | keys
                yield Probe(f"{scheme}{part} {groups}", job, model)
        # `target_size` takes only what was measured.
        for scheme, size in product(OTHER_INTEGERS, (32, 64)):
            job = quantize(scheme, group_size=size) | keys
            yield Probe(f"{scheme}{part} in groups of {size}", job, model)
    for size in (32, 64):
        yield Probe(f"W4AFP8 in groups of {size}", quantize("W4AFP8", group_size=size))


def partial_blocks() -> Iterator[Probe]:
    for scheme in ("FP8_BLOCK", "format fp8", "modelopt FP8_BLOCK"):
        for kind, side in PARTIAL_SIDES.items():
            for axis, size, layers in (
                ("fused rows", "intermediate_size", "gate|up"),
                ("rows", "hidden_size", "down"),
                ("columns", "intermediate_size", "down"),
            ):
                job = quantize(scheme) | {"ignore": [rf"re:(?!.*\.({layers})_proj$)"]}
                yield Probe(f"{scheme} with {kind} of {axis}", job, DENSE | {size: side})
        name = f"{scheme} with blocks that serving splits"
        yield Probe(name, quantize(scheme), DENSE | {"intermediate_size": 384})


def combinations() -> Iterator[Probe]:
    def with_four_bits(match: str) -> Job:
        return quantize("FP8_DYNAMIC") | {"overrides": [{"match": match} | quantize("W4A16")]}

    for form, keys in (("", {}), (" for SGLang", {"engine": "sglang"})):
        yield Probe(f"mixed precision{form}", with_four_bits(r"re:.*\.0\.") | keys)
        yield Probe(f"mixed precision in a mixture{form}", with_four_bits(EXPERTS) | keys, MIXTURE)
    yield Probe("ungated experts in unpacked integers", quantize("W8A8"), UNGATED)
    # With FP8 for one of the two, transformers would at least raise an error.
    several = quantize("W4A16") | {"overrides": [{"match": FIRST_EXPERTS} | quantize("W8A16")]}
    yield Probe("experts in several schemes", several, MIXTURE)
    for dense in ("dense", "3-D"):
        for kind, scheme in (("packed", "W4A16"), ("8-bit", "FP8_DYNAMIC")):
            job = quantize(scheme) | {"ignore": [FIRST_EXPERTS]}
            yield Probe(f"{dense} experts beside {kind} ones", job, MIXTURE, False, dense == "3-D")


def ends() -> Iterator[Probe]:
    for scheme in HEAD_SCHEMES:
        yield Probe(f"{scheme} head", quantize(scheme) | {"include": ["lm_head"]})
    for scheme in ("W2A16", "W4A16", "W8A16"):
        yield Probe(f"{scheme} embedding", quantize(scheme) | {"include": ["embed_tokens"]})


def others() -> Iterator[Probe]:
    search = quantize("W4A16", scales="importance", negative_scales=True)
    yield Probe("negative scales", search, needs_data=True)
    yield Probe("an FP8 KV cache", quantize("FP8_DYNAMIC") | {"kv_cache": {}}, needs_data=True)
    halves = quantize("NVFP4A16") | {"dtype": "float16"}
    yield Probe("microscaled weights outside bfloat16", halves)
    for name in ("sparse-bitmask", "sparse-24-bitmask"):
        yield Probe(name, {"prune": {"method": "magnitude", "pattern": "2:4"}, "format": name})


def modelopt() -> Iterator[Probe]:
    attention = r"re:.*\.self_attn\."
    for scheme, (part, model) in product(MODELOPT_SCHEMES, (("", DENSE), (" experts", MIXTURE))):
        job, needs_data = quantize(f"modelopt {scheme}"), scheme in CALIBRATED
        name = f"modelopt {scheme}{part}"
        yield Probe(name, job | {"ignore": [attention] if part else []}, model, needs_data)
        other = quantize("MXFP8" if scheme == "NVFP4A16" else "NVFP4A16")
        mixed = job | {"overrides": [{"match": attention} | other]}
        yield Probe(f"{name} in a mix", mixed, model, needs_data)
    for size in (16, 32, 64):
        job = quantize("modelopt W4A16", group_size=size)
        yield Probe(f"modelopt W4A16 in groups of {size}", job)
    for scheme in ("NVFP4A16", "FP8_DYNAMIC"):
        job = quantize(f"modelopt {scheme}") | {"include": ["lm_head"]}
        yield Probe(f"modelopt {scheme} head", job)
    job = quantize("modelopt NVFP4A16")
    yield Probe("modelopt dense experts beside others", job | {"ignore": [FIRST_EXPERTS]}, MIXTURE)
    yield Probe("modelopt FP8 KV cache", job | {"kv_cache": {}}, needs_data=True)


def all_probes() -> list[Probe]:
    return [*schemes(), *partial_blocks(), *combinations(), *ends(), *others(), *modelopt()]


def build(probe: Probe, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**probe.model)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            # Scales that differ from block to block show when one is taken for another.
            rows, columns = (torch.linspace(0.5, 1.5, side) for side in weight.shape[-2:])
            weight.data.copy_(torch.randn(weight.shape) * 0.03 * rows[:, None] * columns)
    model.save_pretrained(folder, save_original_format=not probe.is_fused)


def write_data(file: Path) -> None:
    rows = torch.randint(3, 250, (16, 128), generator=torch.Generator().manual_seed(0))
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
