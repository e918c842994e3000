"""The byte gate's matrix: each family, method, scheme and format, on both back ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from generator.shapes import SHAPES
from loaders.scheme_names import CALIBRATED, CODECS, MODELOPT_SCHEMES, SCHEMES

JOBS = Path(__file__).resolve().parents[2] / "jobs"
Job = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """Commands on one tiny model. MODEL, DATA and JOB in them stand for its files."""

    name: str
    shape: str
    commands: tuple[str, ...]
    job: Job = field(default_factory=dict)
    settings: Job = field(default_factory=dict)
    fused_experts: bool = False
    device: str = "cpu"
    ranks: int = 1


CALIBRATE = "compress MODEL OUT --job JOB --calibration DATA --engine any"
STREAM = "compress MODEL OUT --job JOB --engine any"
EVALUATE = "eval OUT --reference MODEL --data DATA --json"

GPTQ: Job = {"quantize": {"scheme": "W4A16", "method": "gptq"}}
DENSE_INPUTS: Job = {"calibration": {"inputs": "dense"}}
EVERY_STEP: Job = {
    "calibration": {"held_out": 0.25},
    "smooth": {"method": "awq"},
    "correct": {},
    "prune": {"method": "sparsegpt", "sparsity": 0.3, "passes": 1, "owl": {}},
    "quantize": {"method": "gptq", "scales": "hessian", "passes": 1},
    "keep": ["masks", "hessians"],
}
STATIC: Job = {"calibration": {"inputs": "block"}, "quantize": {"scheme": "FP8"}}
# These have no place for the scales of keys and values.
WITHOUT_KV_SCALES = ("deepseek_v3", "gpt2", "glm_moe_dsa", "deepseek_v4")
SOME_LAYERS: Job = GPTQ | {
    "ignore": ["lm_head", r"re:.*\.0\..*o_proj"],
    "overrides": [
        {"match": "re:.*mlp.down_proj", "quantize": {"scheme": "W8A16", "method": "rtn"}},
        {"match": r"re:.*\.1\..*[qkv]_proj", "prune": {"method": "wanda", "pattern": "2:4"}},
    ],
}
METHODS: dict[str, Job] = {
    "wanda-model": {"prune": {"method": "wanda", "scope": "model"}},
    "sparsegpt": DENSE_INPUTS | {"prune": {"method": "sparsegpt"}},
    "smoothquant": {"smooth": {"method": "smoothquant"}, "quantize": {"scheme": "W8A8"}},
    "awq-alone": {"smooth": {}},
    "importance": {"quantize": {"scheme": "W4A16_ASYM", "scales": "importance"}},
    "scales-alone": {"quantize": {"scales": "hessian"}, "calibration": {"precision": "float32"}},
    "corrected": GPTQ | {"correct": {"strength": 0.5}},
    "some-layers": SOME_LAYERS,
}
WITHOUT_DATA: dict[str, Job] = {
    f"magnitude-{scope}": {"prune": {"method": "magnitude", "scope": scope}}
    for scope in ("row", "matrix", "model")
} | {
    "masks": {"prune": {"method": "magnitude"}, "keep": ["masks"]},
    "native-fp8": {"quantize": {"scheme": "FP8_BLOCK"}, "format": "fp8"},
    "decoded": {"quantize": {"scheme": "W4A16"}, "format": "hf", "dtype": "float16"},
    "bitmask": {"prune": {"method": "magnitude"}, "format": "sparse-bitmask"},
    "bitmask-2of4": {
        "prune": {"method": "magnitude", "pattern": "2:4"},
        "quantize": {"scheme": "FP8_DYNAMIC"},
        "format": "sparse-24-bitmask",
    },
}
# Settings that take other ways through a block than their family's defaults do.
VARIANTS: dict[str, tuple[str, Job]] = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "window": ("mistral", {"sliding_window": 24, "tie_word_embeddings": True}),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "plain-queries": ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": None}),
}
CONVERSIONS = {
    "hf": "llama",
    "trtllm": "llama",
    "torch": "qwen2",
    "paddle": "ernie4_5_moe",
    "pdparams": "ernie4_5",
    "mindspore": "chatglm",
}


def of_families() -> Iterator[Case]:
    families: dict[str, tuple[str, Job]] = {
        name[5:]: (name[5:], {}) for name in SHAPES if name.startswith("tiny-")
    }
    for name, (shape, settings) in (families | VARIANTS).items():
        case = Case(name, shape, (CALIBRATE,), settings=settings)
        yield replace(case, name=f"{name}/every-step", job=EVERY_STEP)
        static = STATIC if shape in WITHOUT_KV_SCALES else STATIC | {"kv_cache": {}}
        yield replace(case, name=f"{name}/static", job=static, commands=(CALIBRATE, EVALUATE))
        yield replace(case, name=f"{name}/no-data", job={"quantize": {}}, commands=(STREAM,))


def of_methods() -> Iterator[Case]:
    for shape in ("llama", "ernie4_5_moe"):
        for name, job in METHODS.items():
            yield Case(f"{shape}/{name}", shape, (CALIBRATE,), job)
        for name, job in WITHOUT_DATA.items():
            yield Case(f"{shape}/{name}", shape, (STREAM,), job)
        saved = "--set calibration.statistics=OUT/shardpress/statistics.h5"
        reuse = f"compress MODEL AGAIN --job JOB {saved} --engine any"
        kept = f'{CALIBRATE} --set keep=["hessians"]'
        yield Case(f"{shape}/saved-statistics", shape, (kept, reuse), GPTQ | DENSE_INPUTS)
    yield Case("granitemoe/fused-again", "granitemoe", (CALIBRATE,), METHODS["sparsegpt"])
    yield Case("qwen3_moe/fused", "qwen3_moe", (CALIBRATE,), GPTQ, fused_experts=True)


def of_schemes() -> Iterator[Case]:
    for scheme in SCHEMES:
        gptq = {"quantize": {"scheme": scheme, "method": "gptq"}}
        yield Case(f"scheme/{scheme}/gptq", "llama", (CALIBRATE, EVALUATE), gptq)
        first = CALIBRATE if scheme in CALIBRATED else STREAM
        commands = (first, "convert OUT AGAIN --to hf")
        yield Case(f"scheme/{scheme}/rtn", "llama", commands, {"quantize": {"scheme": scheme}})
    for scheme in MODELOPT_SCHEMES:
        job: Job = {"quantize": {"scheme": scheme, "method": "gptq"}, "kv_cache": {}}
        yield Case(
            f"modelopt/{scheme}", "llama", (CALIBRATE, EVALUATE), job | {"format": "modelopt"}
        )


def of_gguf() -> Iterator[Case]:
    # The K types need rows of 256.
    wide = Case("", "llama", (), settings={"hidden_size": 256})
    for name in CODECS:
        rounded: Job = {
            "quantize": {"scheme": name},
            "format_options": {"pure": True},
            "format": "gguf",
        }
        commands = (STREAM, "convert OUT AGAIN --to hf")
        yield replace(wide, name=f"gguf/{name}", commands=commands, job=rounded)
    for recipe in sorted(path.stem for path in JOBS.glob("gguf-*.json")):
        command = f"compress MODEL OUT --job {recipe} --calibration DATA"
        yield replace(wide, name=f"recipe/{recipe}", commands=(command, EVALUATE))
    yield replace(wide, name="convert/gguf", commands=("convert MODEL OUT.gguf --to gguf",))


def of_formats() -> Iterator[Case]:
    for recipe in sorted(path.stem for path in JOBS.glob("*.json") if path.stem != "job.schema"):
        shape = "ernie4_5_moe" if recipe.startswith(("paddle", "experts")) else "llama"
        # The first repacks a source that is already quantized, and GGUF's have cases of their own.
        if not recipe.startswith(("paddle-w4a8", "gguf-")):
            command = f"compress MODEL OUT --job {recipe} --calibration DATA"
            command += " --engine any" if recipe.startswith("experts") else ""
            yield Case(f"recipe/{recipe}", shape, (command,))
    for layout, shape in CONVERSIONS.items():
        output = "OUT.ckpt" if layout == "mindspore" else "OUT"
        commands = (f"convert MODEL {output} --to {layout}", f"convert {output} AGAIN --to hf")
        yield Case(f"convert/{layout}", shape, commands)


def all_cases() -> list[Case]:
    alone = [*of_families(), *of_methods(), *of_schemes(), *of_formats(), *of_gguf()]
    shared = [
        replace(case, name=f"{case.name} on 3 ranks", ranks=3)
        for case in alone
        if case.name.endswith("/static")
        or case.name in ("deepseek_v3/every-step", "glm4/every-step")
    ]
    # `convert` has no back end.
    emulated = [
        replace(case, name=f"{case.name} on CUDA", device="cuda")
        for case in alone
        if not case.name.startswith("convert/")
    ]
    return [*alone, *shared, *emulated]
