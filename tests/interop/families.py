"""Tiny random checkpoints of each family, as transformers saves them."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from family_configs import CONFIGS
from judge import model_class
from prediction_layers import LAYERS, with_layer
from tiny_models import read_json, write_json

# From the names that transformers saves DeepSeek-V4 under, to those of its release.
V4_RELEASE = {
    r"^model\.embed_tokens\.": "embed.",
    r"^model\.hc_head\.hc_": "hc_head_",
    r"^model\.": "",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def slow_but(names, quick):
    """Parameters of which all but those in `quick` belong to the slow tier."""
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in names]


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


@torch.no_grad()
def write_family(folder, name, dtype=torch.float32, **changes):
    """The label `fused` leaves a block's experts in 3-D tensors, `released` gives DeepSeek-V4
    its own names, and `mtp`, which any name may end in, adds a prediction layer."""
    layer = LAYERS[name.removesuffix("+mtp")] if name.endswith("+mtp") else None
    name = name.removesuffix("+mtp")
    model_type, *labels = name.split("+")
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[name]) | changes)
    torch.manual_seed(0)
    loader = model_class(config)
    model = getattr(loader, "from_config", None) or loader._from_config
    model = model(config, dtype=dtype)
    for key, tensor in model.state_dict().items():
        _randomize(key, tensor)
    model.save_pretrained(folder, save_original_format="fused" not in labels)
    tensors = load_file(folder / "model.safetensors")
    if "released" in labels:
        tensors = _as_released(tensors)
    if layer:
        tensors = with_layer(tensors, layer)
        saved = read_json(folder / "config.json")
        saved.get("text_config", saved).update(layer.config)
        write_json(folder / "config.json", saved)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
