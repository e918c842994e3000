"""The tiny models on which the loaders are measured."""

import json

import pytest
import torch
from safetensors.torch import load_file

from loaders import tiny_models, tiny_settings

# A tensor as releases name it. There are 4 experts of width 256, on a hidden size of 128 or 256.
RELEASED = {
    "deepseek_v4": ("layers.0.ffn.experts.3.w2.weight", (256, 256)),
    "gemma3": ("vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight", (256, 128)),
    "granitemoe": ("model.layers.0.block_sparse_moe.input_linear.weight", (4, 512, 256)),
    "kimi_k25": ("language_model.model.layers.1.mlp.experts.3.up_proj.weight", (256, 256)),
    "nemotron_h": ("backbone.layers.1.mixer.experts.3.up_proj.weight", (256, 256)),
    "qwen3_5_moe+fused+mtp": ("mtp.layers.0.mlp.experts.gate_up_proj", (4, 512, 128)),
    "qwen3_vl_moe": ("model.language_model.layers.0.mlp.experts.gate_up_proj", (4, 128, 512)),
    "step3p7": ("model.layers.1.moe.up_proj.weight", (4, 256, 128)),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_model_is_laid_out_as_released_and_loads_whole(name, tmp_path):
    tiny_models.build(name, tmp_path)

    tensors = load_file(tmp_path / "model.safetensors")
    key, shape = RELEASED[name]
    assert tensors[key].shape == shape
    assert tensors[key].dtype == torch.bfloat16
    assert [key for key, t in tensors.items() if t.numel() > 4 and t.min() == t.max()] == []

    model, found = tiny_models.auto_class(name).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values()), found
    assert model(**tiny_models.inputs(name, model.config)).logits.isfinite().all()


def test_a_model_is_the_same_whatever_the_random_state(tmp_path):
    for seed in "12":
        torch.manual_seed(int(seed))
        tiny_models.build("qwen3_next+mtp", tmp_path / seed)
    first, second = ((tmp_path / seed / "model.safetensors").read_bytes() for seed in "12")
    assert first == second


def test_each_kind_of_layer_is_kept(tmp_path):
    tiny_models.build("kimi_linear", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert set(config["layer_types"]) == {"linear_attention", "full_attention"}
    assert set(config["mlp_layer_types"]) == {"dense", "sparse"}


def test_a_model_that_stays_large_is_not_built(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny_settings.SETTINGS, "llama", {"vocab_size": 10**9})
    with pytest.raises(tiny_models.CannotBuildError, match="llama: .* parameters"):
        tiny_models.build("llama", tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_unknown_variant_is_not_built(tmp_path):
    with pytest.raises(tiny_models.CannotBuildError, match="neither"):
        tiny_models.build("llama+fused", tmp_path)


def test_every_setting_belongs_to_a_model():
    named = {*tiny_settings.SETTINGS, *tiny_settings.NEED_MORE_THAN_TEXT}
    assert named <= set(tiny_models.names())
