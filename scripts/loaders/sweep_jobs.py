"""The jobs that the sweep runs on each model. src/plan/output_traits.cpp knows them by name."""

import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

from loaders.program import Job, Output

# The headline figures count these; the others cover dense outputs, native FP8, dense experts, a
# quantized head or embedding, and Model Optimizer's layout.
MAIN_JOBS = ("fp8", "w4a16", "nvfp4a16", "mixed", "ignore")
EXPERTS = r"re:.*\.experts\.\d+\."
BLOCK = 128


def scheme(name: str) -> Job:
    return {"quantize": {"scheme": name}}


FIRST_JOB = scheme("FP8_DYNAMIC")


def is_expert(module: str) -> bool:
    return re.match(EXPERTS.removeprefix("re:"), module) is not None


def inside(prefixes: set[str]) -> str:
    return "re:(" + "|".join(re.escape(prefix) for prefix in sorted(prefixes)) + r")\."


def first_block(modules: list[str]) -> str:
    """An expression for its layers other than experts."""
    if not modules:  # Conv1D layers are stored dense.
        return r"re:.*\.0\."
    blocks = [found[0] for each in modules if (found := re.match(r".*?\.\d+(?=\.)", each))]
    return inside({min(blocks or modules)}) + r"(?!.*\bexperts\.\d)"


def with_partial_blocks(output: Output) -> set[str]:
    """The parents of such layers. The probes cover those, and a tiny model has too many."""
    quantized = set(output.quantized_modules())
    parents = set()
    for file in Path(output.folder).glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for module in quantized & {key.removesuffix(".weight") for key in tensors.keys()}:  # noqa: SIM118
                if any(side % BLOCK for side in tensors.get_slice(f"{module}.weight").get_shape()):
                    parents.add(module.rpartition(".")[0])
    return parents


def jobs_for(first: Output) -> Iterator[tuple[str, Job]]:
    """All the jobs, by name, for the model whose `FIRST_JOB` gave this output."""
    modules = first.quantized_modules()
    has_experts = any(map(is_expert, modules))
    partial = with_partial_blocks(first)
    native = scheme("FP8_BLOCK") | {"format": "fp8", "ignore": [inside(partial)] if partial else []}
    plain = {
        "fp8": FIRST_JOB,
        "w4a16": scheme("W4A16"),
        "nvfp4a16": scheme("NVFP4A16"),
        "native": native,
    }
    yield from plain.items()
    four_bits = {"match": EXPERTS if has_experts else first_block(modules)} | scheme("W4A16")
    yield "mixed", FIRST_JOB | {"overrides": [four_bits]}
    yield "ignore", FIRST_JOB | {"ignore": [first_block(modules)]}
    yield "dense", FIRST_JOB | {"format": "hf"}
    yield "head", scheme("W4A16") | {"include": ["lm_head"]}
    yield "embedding", scheme("W4A16") | {"include": ["embed_tokens"]}
    modelopt = scheme("NVFP4A16") | {"format": "modelopt"}
    yield "modelopt", modelopt | {"ignore": [first_block(modules)]}
    eight_bits = {"match": first_block(modules)} | scheme("FP8_DYNAMIC")
    yield "modelopt mixed", modelopt | {"overrides": [eight_bits]}
    if has_experts:
        yield "modelopt beside dense experts", modelopt | {"ignore": [EXPERTS]}
        for name, job in plain.items():
            yield (
                f"{name} beside dense experts",
                job | {"ignore": [*job.get("ignore", []), EXPERTS]},
            )
