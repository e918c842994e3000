"""Tiny random checkpoints of each family, as transformers saves them."""

import copy
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from family_configs import CONFIGS
from judge import model_class

# From the names that transformers saves DeepSeek-V4 under, to those of its release.
V4_RELEASE = {
    r"^model\.embed_tokens\.": "embed.",
    r"^model\.hc_head\.hc_": "hc_head_",
    r"^model\.": "",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def _randomize(name, tensor):
    """Every layer has a gain of about 1, and no norm, bias or scale is left even."""
    if name.endswith("tid2eid"):
        tensor.random_(8)
    elif not tensor.is_floating_point():
        return
    elif name.endswith("A_log"):
        tensor.uniform_(-4, 1.5)
    elif name.endswith("correction_bias"):
        tensor.normal_(std=0.05)
    elif name.endswith("dt_bias"):
        tensor.normal_(-1, 1)
    elif tensor.ndim == 1 or name.endswith("bias"):
        tensor.add_(torch.randn_like(tensor), alpha=0.15)
    else:
        tensor.normal_(std=0.8 * min(tensor.shape[-1], 256) ** -0.5)


def _as_released(tensors):
    for pattern, replacement in V4_RELEASE.items():
        tensors = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
    return tensors


def _with_prediction_layer(model_type, tensors):
    """transformers saves none, so this one takes the shapes of the model's last blocks."""
    if model_type == "nemotron_h":
        copies = {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."}
        names = ["mtp.layers.0." + each for each in ("eh_proj", "enorm", "hnorm")]
    elif model_type.startswith("qwen"):
        last = next(name for name in tensors if name.endswith("layers.1.input_layernorm.weight"))
        copies = {last.removesuffix("input_layernorm.weight"): "mtp.layers.0."}
        names = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]
    else:
        copies = {"model.layers.1.": "model.layers.2."}
        names = ["model.layers.2." + each for each in ("eh_proj", "enorm", "hnorm")]
    added = {
        name.replace(old, new): each.clone()
        for old, new in copies.items()
        for name, each in tensors.items()
        if name.startswith(old)
    }
    dtype = next(iter(added.values())).dtype
    added[f"{names[0]}.weight"] = torch.empty(128, 256, dtype=dtype)
    added |= {f"{name}.weight": torch.full([128], 0.5, dtype=dtype) for name in names[1:]}
    for name, each in added.items():
        _randomize(name, each)
    return tensors | added


@torch.no_grad()
def write_family(folder, name, dtype=torch.float32, **changes):
    """The label `fused` leaves a block's experts in 3-D tensors, `mtp` adds a layer that predicts a
    further token, and `released` gives DeepSeek-V4 its own names."""
    model_type, *labels = name.split("+")
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[name]) | changes)
    torch.manual_seed(0)
    loader = model_class(config)
    model = getattr(loader, "from_config", None) or loader._from_config
    model = model(config, dtype=dtype)
    for key, tensor in model.state_dict().items():
        _randomize(key, tensor)
    model.save_pretrained(folder, save_original_format="fused" not in labels)
    if {"mtp", "released"} & set(labels):
        tensors = load_file(folder / "model.safetensors")
        is_released = "released" in labels
        tensors = (
            _as_released(tensors) if is_released else _with_prediction_layer(model_type, tensors)
        )
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
