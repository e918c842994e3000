"""Turns what transformers saves into what releases hold, where the two differ.

`save_pretrained` runs the loader's renamings backwards, and some of them then match too much or
too little. The names here are those that vLLM's loaders expect as well.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

# The standard deviation of what is added to every weight.
NOISE = 0.04

DENSE_MLP = (r"\.block_sparse_moe\.(?=(gate|up|down)_proj|fc\d)", ".mlp.")
RENAMINGS = {
    "deepseek_v4": [
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ],
    "kimi_k25": [
        (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
        (r"^model\.mm_projector\.", "mm_projector."),
        (r"\.encoder\.patch_embed\.", ".patch_embed."),
    ],
    "kimi_linear": [DENSE_MLP],
    "minimax_m3_vl": [DENSE_MLP],
    "qianfan_ocr": [(r"^language_model\.model\.encoder\.", "language_model.model.")],
}
# Releases keep these towers one level deeper than transformers 5 does.
NESTED_TOWERS = {"clip_vision_model", "siglip_vision_model", "siglip2_vision_model"}
TOWER_NESTING = (r"^((model\.)?((vision|image|video)_tower|vision_model)\.)", r"\1vision_model.")

ARCHITECTURES = {
    "cosmos3_omni": "Cosmos3ForConditionalGeneration",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "phimoe": "PhiMoEForCausalLM",
}


def lay_out_as_released(folder: Path, config: Any, variants: list[str]) -> None:
    """Rewrites the checkpoint that `save_pretrained` left in `folder`."""
    file = folder / "model.safetensors"
    tensors = {released_name(key, config): tensor for key, tensor in load_file(file).items()}
    if config.model_type == "qwen3_vl_moe" and "fused" not in variants:
        tensors |= {key: t.mT.contiguous() for key, t in tensors.items() if ".experts." in key}
    if "mtp" in variants:
        tensors |= prediction_layer(tensors, config.get_text_config())
    save_file(tensors, file, {"format": "pt"})

    if config.model_type in ARCHITECTURES:
        file = folder / "config.json"
        named = json.loads(file.read_text()) | {"architectures": [ARCHITECTURES[config.model_type]]}
        if "kimi_k2" in variants:
            named["text_config"]["model_type"] = "kimi_k2"
        file.write_text(json.dumps(named, indent=2) + "\n")


def released_name(key: str, config: Any) -> str:
    renamings = RENAMINGS.get(config.model_type, [])
    tower = getattr(config, "vision_config", None)
    if tower is not None and tower.model_type in NESTED_TOWERS:
        renamings = [*renamings, TOWER_NESTING]
    for pattern, replacement in renamings:
        key = re.sub(pattern, replacement, key)
    return key


def prediction_layer(tensors: Tensors, config: Any) -> Tensors:
    """Returns a multi-token prediction layer, shaped like the decoder's own blocks."""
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

    width = config.hidden_size
    added = {f"{norm}.weight": torch.ones(width, dtype=torch.bfloat16) for norm in norms}
    added[f"{projection}.weight"] = torch.zeros(width, 2 * width, dtype=torch.bfloat16)
    for block, prefix in blocks.items():
        for key, tensor in tensors.items():
            if inner := key.partition(f".layers.{block}.")[2]:
                added[f"{prefix}.{inner}"] = tensor

    generator = torch.Generator().manual_seed(1)
    for key, tensor in sorted(added.items()):
        noise = NOISE * torch.randn(tensor.shape, generator=generator)
        added[key] = (noise if tensor.ndim > 1 else tensor + noise).to(tensor.dtype)
    return added
