"""The config's entries mean the same under every name that a loader gives a layer."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from judge import quantization_config
from loaders import tiny_models, transformers_judge
from program import succeeded
from swept import assert_loads_right, scheme, tiny
from tiny_models import read_tensors

FP8 = scheme("FP8_DYNAMIC")


def quantized_in(output):
    names = read_tensors(output)
    return {name.removesuffix(".weight_scale") for name in names if name.endswith(".weight_scale")}


@pytest.mark.parametrize("name", ["qwen3_5+mtp", "qwen3_next+mtp", "qwen3_5_moe+fused+mtp"])
def test_a_prediction_layers_entry_spares_the_block_of_the_same_number(program, name):
    output = assert_loads_right(program, name, "fp8")
    assert any(".layers.0." in module for module in quantized_in(output))
    assert not any(module.startswith("mtp.") for module in quantized_in(output))
    succeeded(program.run("verify", output))


@pytest.mark.parametrize("name", ["kimi_k25", "llava", "qwen2_5_vl"])
def test_a_renamed_tower_stays_as_it_was(program, name):
    output = assert_loads_right(program, name, "fp8")
    auto_class = tiny_models.auto_class(name)
    source, loaded = (auto_class.from_pretrained(each) for each in (tiny(program, name), output))
    tower = {key: value for key, value in source.state_dict().items() if ".vis" in key}
    assert tower
    assert all(torch.equal(loaded.state_dict()[key], value) for key, value in tower.items())


@pytest.mark.parametrize(
    ("name", "layers"),
    [("nemotron_h", r"re:backbone\.layers\.0\."), ("deepseek_v4", r"re:.*attn\.wo_b$")],
)
@pytest.mark.parametrize("key", ["ignore", "overrides"])
def test_entries_hold_after_renaming(program, name, layers, key):
    entry = layers if key == "ignore" else {"match": layers} | scheme("W8A16")
    assert_loads_right(program, name, FP8 | {key: [entry]})


def test_a_backbones_entries_hold_with_and_without_the_prefix(program):
    source = shutil.copytree(tiny(program, "qwen3"), program.fresh_path("backbone"))
    tensors = load_file(source / "model.safetensors")
    renamed = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(renamed, source / "model.safetensors", {"format": "pt"})
    output = assert_loads_right(program, "qwen3", FP8 | {"ignore": [r"re:layers\.0\."]}, source)
    _, report = transformers_judge.load(AutoModel, output)
    assert not report["missing_keys"]


def test_layers_that_vllm_fuses_share_a_global_scale(program):
    tensors = read_tensors(program.compress(tiny(program, "qwen3_5"), scheme("NVFP4A16")))
    stem = "model.language_model.layers.0.linear_attn.in_proj"
    assert tensors[f"{stem}_qkv.weight_global_scale"] == tensors[f"{stem}_z.weight_global_scale"]


@pytest.mark.parametrize("name", ["W4A16", "W8A8", "NVFP4A16"])
def test_dense_experts_load_beside_any_scheme(program, name):
    output = assert_loads_right(program, "qwen3_moe", scheme(name, ignore=[r"re:.*\.experts\."]))
    assert all("self_attn" in module for module in quantized_in(output))


@pytest.mark.parametrize(
    "entry", ["model.layers.0.mlp", r"re:.*\.0\.mlp$", r"re:.*\.0\.mlp.*weight"]
)
def test_an_ignore_entry_may_name_a_parent_or_a_weight(program, llama_bf16, entry):
    output = program.compress(llama_bf16, FP8 | {"ignore": [entry]})
    dense = {f"model.layers.0.mlp.{each}_proj" for each in ("gate", "up", "down")}
    assert set(quantization_config(output)["ignore"]) == dense | {"lm_head"}


def test_an_ignore_entry_may_name_what_stays_dense_anyway(program):
    entries = ["lm_head", "re:.*mlp.gate$", "model.embed_tokens", "re:.*norm"]
    source = tiny(program, "qwen3_moe")
    expected = quantized_in(program.compress(source, FP8))
    assert quantized_in(program.compress(source, FP8 | {"ignore": entries})) == expected


@pytest.mark.parametrize("entry", ["down_proj", "model.layers.9", "re:down_proj"])
def test_an_ignore_entry_that_matches_nothing_is_refused(program, llama_bf16, entry):
    message = program.refusal(llama_bf16, FP8 | {"ignore": [entry]})
    assert f"ignore entry '{entry}' matches no layer" in message
