"""Tensors that releases hold and transformers neither builds nor saves."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file


def add_prediction_layer(file: Path, config: Any) -> None:
    """Adds a multi-token prediction layer, shaped like the decoder's own blocks."""
    if config.model_type.startswith("qwen"):
        blocks = {config.num_hidden_layers - 1: "mtp.layers.0"}
        projection = "mtp.fc"
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    elif config.model_type == "nemotron_h":
        kinds = enumerate(config.mtp_layers_block_type)
        blocks = {config.layer_types.index(kind): f"mtp.layers.{n}" for n, kind in kinds}
        projection = "mtp.layers.0.eh_proj"
        norms = ["mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"]
    else:  # DeepSeek and GLM number it as one more block.
        layer = f"model.layers.{config.num_hidden_layers}"
        blocks = {config.num_hidden_layers - 1: layer}
        projection = f"{layer}.eh_proj"
        norms = [f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.shared_head.norm"]

    tensors = load_file(file)
    width = config.hidden_size
    added = {f"{norm}.weight": torch.ones(width, dtype=torch.bfloat16) for norm in norms}
    added[f"{projection}.weight"] = torch.zeros(width, 2 * width, dtype=torch.bfloat16)
    for block, prefix in blocks.items():
        for key, tensor in tensors.items():
            if inner := key.partition(f".layers.{block}.")[2]:
                added[f"{prefix}.{inner}"] = tensor

    generator = torch.Generator().manual_seed(1)
    for key, tensor in sorted(added.items()):
        noise = 0.04 * torch.randn(tensor.shape, generator=generator)
        tensors[key] = (noise if tensor.ndim > 1 else tensor + noise).to(tensor.dtype)
    save_file(tensors, file, {"format": "pt"})
