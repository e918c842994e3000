"""llm-compressor's recipes, each with the settings that its authors give as defaults or examples.

The modifiers are imported late because no one release has them all.
"""

from collections.abc import Callable
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme

from jobs import DAMPING, GROUP_SIZE, SPARSITY

# The pruning modifiers take the head too if `ignore` has only its plain name.
HEAD_PATTERN = ["re:.*lm_head"]
WEIGHTED_SEARCH = {"W4A16": "imatrix_mse", "NVFP4A16": "nvfp4_expanded_imatrix"}


def targets(preset: str, search: bool = False) -> dict[str, Any]:
    """Returns the arguments that every quantizing modifier takes."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if preset == "W4A16":
        scheme.weights.group_size = GROUP_SIZE
    if search:
        scheme.weights.observer = WEIGHTED_SEARCH[preset]
        # Otherwise a layer without statistics would quietly get an unweighted search.
        scheme.weights.observer_kwargs = {"strict": True}
    return {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


def rtn(scheme: str) -> list[Any]:
    from llmcompressor.modifiers.quantization import QuantizationModifier

    return [QuantizationModifier(**targets(scheme))]


def gptq(scheme: str = "W4A16", search: bool = False, ignore: list[str] | None = None) -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier

    chosen = targets(scheme, search) | ({"ignore": ignore} if ignore else {})
    return [GPTQModifier(**chosen, dampening_frac=DAMPING, actorder="static")]


def awq(scheme: str, duo_scaling: bool | str = True) -> list[Any]:
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    if not torch.accelerator.is_available():
        # AWQ pins its inputs to speed up copies to a GPU, and fails at that where there is none.
        IntermediatesCache.pin_memory = lambda *_: None
    return [AWQModifier(duo_scaling=duo_scaling), *rtn(scheme)]


def smoothquant(scheme: str, strength: float) -> list[Any]:
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    return [SmoothQuantModifier(smoothing_strength=strength), *rtn(scheme)]


def autoround(scheme: str, iters: int, lr: float | None = None) -> list[Any]:
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    # Compiling changes no method, and would make the benchmark depend on a compiler's cache.
    return [AutoRoundModifier(**targets(scheme), iters=iters, lr=lr, enable_torch_compile=False)]


def wanda() -> list[Any]:
    from llmcompressor.modifiers.pruning import WandaPruningModifier

    return [WandaPruningModifier(sparsity=SPARSITY, ignore=HEAD_PATTERN)]


def sparsegpt(pattern: str) -> list[Any]:
    from llmcompressor.modifiers.pruning import SparseGPTModifier

    return [SparseGPTModifier(sparsity=SPARSITY, mask_structure=pattern, ignore=HEAD_PATTERN)]


def reap(fraction: float) -> list[Any]:
    from llmcompressor.modifiers.pruning import REAPPruningModifier

    return [REAPPruningModifier(sparsity=fraction)]


RECIPES: dict[str, Callable[..., list[Any]]] = {
    "rtn": rtn,
    "gptq": gptq,
    "awq": awq,
    "smoothquant": smoothquant,
    "autoround": autoround,
    "wanda": wanda,
    "sparsegpt": sparsegpt,
    "reap": reap,
}
