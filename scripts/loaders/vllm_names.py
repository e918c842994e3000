"""Measures where vLLM puts each matrix of a checkpoint, and the names that it looks up for it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from loaders import vllm_model
from loaders.overlay import Json
from loaders.transformers_names import starred

# The bits of the first tag, as bfloat16. Tags count up from 2, clear of any default value.
FIRST_TAG = 0x4000
WEIGHTS = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}


def _matrices(folder: str) -> list[str]:
    """The names of the checkpoint's matrices and stacks of experts."""
    names = []
    for file in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                dimensions = len(tensors.get_slice(name).get_shape())
                if (dimensions == 2 and name.endswith(".weight")) or dimensions == 3:
                    names.append(name)
    return names


def _declared(folder: str, ignore: list[str]) -> Any:
    """The config of the dense checkpoint, as though its linear layers were quantized."""
    declaration = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
        "ignore": ignore,
    }
    overrides = {"quantization_config": declaration}
    return vllm_model.parse_config(folder, dtype="bfloat16", hf_overrides=overrides)


def _note_lookup(config: Any, layer: Any, layer_name: str) -> None:
    """Replaces the search for a layer's scheme. It finds none, so the layer stays dense."""
    if layer is not None:
        vars(layer).setdefault("lookups", []).append((config, layer_name))


def _destinations(config: Any, matrices: list[str]) -> dict[str, list[tuple[str, Any]]]:
    """Loads each matrix filled with a value of its own, and finds the parameters that hold it."""
    tags = {name: FIRST_TAG + index for index, name in enumerate(matrices)}

    def tagged(weights: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in tags:
                yield (
                    name,
                    torch.full(tensor.shape, tags[name], dtype=torch.int16).view(torch.bfloat16),
                )
            else:
                yield name, torch.zeros_like(tensor)

    places = defaultdict(list)
    for prefix, layer in vllm_model.load(config, tagged).module.named_modules():
        for name, parameter in layer.named_parameters(recurse=False):
            for tag in parameter.data.to(torch.bfloat16).view(torch.int16).unique().tolist():
                if FIRST_TAG <= tag < FIRST_TAG + len(matrices):
                    places[matrices[tag - FIRST_TAG]].append((f"{prefix}.{name}", layer))
    return places


def _is_ignored(config: Any, name: str) -> bool:
    try:
        return bool(should_ignore_layer(name, config.ignore, config.packed_modules_mapping))
    except ValueError:  # Only some parts of a fused layer are.
        return False


def _lookup(mapped: str, layer: Any) -> Json:
    config, name = layer.lookups[0]
    if isinstance(layer, RoutedExperts):
        prefix = layer.layer_name
        parts = [name for _, name in layer.lookups if name.startswith(f"{prefix}.0.")]
        plain = all(_is_ignored(config, part) for part in parts)
    else:
        prefix, leaf = name, name.rpartition(".")[2]
        parts = [name.replace(leaf, part) for part in config.packed_modules_mapping.get(leaf, [])]
        plain = _is_ignored(config, name)
    return {
        "layer": starred(prefix),
        "parts": [starred(part) for part in parts],
        "mapped": starred(mapped),
        "plain_name_works": plain,
        "experts": isinstance(layer, RoutedExperts),
    }


def describe(request: Json, index: int, folder: Path) -> Json:
    matrices = _matrices(request["checkpoint"])
    modules = [name.removesuffix(".weight") for name in matrices]
    CompressedTensorsConfig.get_scheme_dict = _note_lookup
    config = _declared(request["checkpoint"], list(modules))
    vllm_model.join(config, vllm_model.Rank(index, 1, folder / "rendezvous"))
    places = _destinations(config, matrices)
    mapped = dict(zip(modules, config.quant_config.ignore, strict=False))

    sharers, lookups, dense, dropped = defaultdict(set), {}, set(), set()
    for matrix, module in zip(matrices, modules, strict=True):
        if not places[matrix]:
            dropped.add(starred(module))
        for parameter, layer in places[matrix]:
            if isinstance(layer, VocabParallelEmbedding | torch.nn.Embedding):
                continue
            sharers[parameter].add(starred(module))
            if "lookups" in vars(layer):
                lookups[starred(module)] = _lookup(mapped[module], layer)
            else:
                dense.add(starred(module))
    return {
        "model_class": vllm_model.class_name(config),
        "fused": sorted({tuple(sorted(parts)) for parts in sharers.values() if len(parts) > 1}),
        "lookups": dict(sorted(lookups.items())),
        "dense_only": sorted(dense),
        "not_loaded": sorted(dropped),
    }
