"""Layers that stay dense by default, and checkpoints that differ from their family's usual ones."""

from pathlib import Path
from typing import Any

import pytest
import torch

from program import Program, succeeded
from tiny_models import (
    decoder_config,
    random_tensors,
    read_json,
    read_tensors,
    write_checkpoint,
)
from tools import assert_same_tensors, convert

Tensors = dict[str, torch.Tensor]

ANY = ["--engine", "any"]
FP8 = {"quantize": {"scheme": "FP8_DYNAMIC"}}
W4A16 = {"quantize": {"scheme": "W4A16"}}
GPTQ = {"quantize": {"scheme": "FP8_DYNAMIC", "method": "gptq"}}
BLOCK = "model.layers.0."


def write_layers(folder: Path, shapes: dict[str, tuple[int, int]]) -> Path:
    """Each layer has weights of another size."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{module}.weight": ((i + 1) * torch.randn(shape, generator=generator)).bfloat16()
        for i, (module, shape) in enumerate(shapes.items())
    }
    return write_checkpoint(folder, {"model_type": "novel", "num_hidden_layers": 1}, tensors)


def quantized(output: Path) -> set[str]:
    suffix = ".weight_scale"
    return {key.removesuffix(suffix) for key in read_tensors(output) if key.endswith(suffix)}


def test_mixers_and_towers_stay_dense_unless_included(program: Program, tmp_path: Path) -> None:
    usual = [f"{BLOCK}mlp.down_proj", f"{BLOCK}self_attn.indexer.wq_b", f"{BLOCK}mixer.gravity"]
    dense = [f"{BLOCK}self_attn.indexer.{name}" for name in ("weights_proj", "wk")]
    dense += [f"{BLOCK}linear_attn.in_proj_{name}" for name in ("a", "b", "ba")]
    dense += [f"{BLOCK}altup.prediction_coefs", f"{BLOCK}attn.compressor.wkv"]
    dense += [f"{BLOCK}mixer.fc1_latent_proj", "medusa_head.0.0.linear", "mtp.self_attn.o_proj"]
    dense += [f"{tower}.layers.0.fc1" for tower in ("vit", "vpm", "resampler", "model.sam_model")]
    small = {f"{BLOCK}mixer.few_outputs": (4, 128), f"{BLOCK}mixer.odd_width": (128, 20)}
    small[f"{BLOCK}self_attn.g_proj"] = (64, 4096)
    model = write_layers(tmp_path / "model", dict.fromkeys(usual + dense, (128, 128)) | small)

    assert quantized(program.compress(model, W4A16, flags=ANY)) == {*usual}
    everything = program.compress(model, FP8 | {"include": ["re:.*"]}, flags=ANY)
    assert quantized(everything) == {*usual, *dense, *small}


def test_layers_that_engines_fuse_share_a_global_scale(program: Program, tmp_path: Path) -> None:
    sets = [
        ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
        ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        ["attn.wq_a", "attn.wkv"],
        ["attn.compressor.wkv", "attn.compressor.wgate"],
        ["attn.indexer.wk", "attn.indexer.weights_proj"],
        ["latent.wq_a", "latent.wkv_a_with_mqa"],
        [f"self_attn.{name}_proj" for name in ("q", "k", "v", "b", "f_a")],
    ]
    model = write_layers(tmp_path / "model", {BLOCK + n: (32, 32) for each in sets for n in each})
    job = {"quantize": {"scheme": "NVFP4A16"}, "include": ["re:.*"]}

    stored = read_tensors(program.compress(model, job, flags=ANY))

    scales = [{float(stored[f"{BLOCK}{n}.weight_global_scale"]) for n in each} for each in sets]
    assert [len(each) for each in scales] == [1] * len(sets)
    assert len(set.union(*scales)) == len(sets)


def renamed(tensors: Tensors, old: str, new: str) -> Tensors:
    return {key.replace(old, new, 1): tensor for key, tensor in tensors.items()}


def without(tensors: Tensors, *words: str) -> Tensors:
    return {k: v for k, v in tensors.items() if not any(word in k for word in words)}


def unusual(kind: str) -> tuple[dict[str, Any], Tensors]:
    config = decoder_config(num_hidden_layers=1 if kind.startswith("eagle") else 2)
    tensors, hidden = random_tensors(config), config["hidden_size"]
    if kind == "backbone":
        return config, renamed(without(tensors, "lm_head"), "model.", "")
    if kind == "prefix":
        return config, renamed(tensors, "model.", "decoder.model.")
    if kind == "head":
        return config, renamed(tensors, "lm_head", "v_head.summary")
    tensors["fc.weight"] = torch.ones(hidden, 2 * hidden)
    if kind == "eagle":
        return config, renamed(without(tensors, "lm_head", "input_lay", "model.norm"), "model.", "")
    return config, renamed(renamed(tensors, BLOCK, "midlayer."), "model.", "")


@pytest.mark.parametrize("kind", ["backbone", "prefix", "head", "eagle", "eagle3"])
def test_another_design_is_compressed_without_data(
    program: Program, calibration: Path, tmp_path: Path, kind: str
) -> None:
    config, tensors = unusual(kind)
    model = write_checkpoint(tmp_path / "model", config, tensors)

    output = program.compress(model, FP8, flags=ANY)

    suffix = "_proj.weight"
    assert quantized(output) == {k.removesuffix(".weight") for k in tensors if k.endswith(suffix)}
    succeeded(program.run("verify", output))
    message = program.refusal(model, GPTQ, calibration, flags=ANY)
    assert "another design" in message and "it has no '" in message


def test_a_backbone_calibrates_as_its_whole_model(
    program: Program, calibration: Path, tmp_path: Path
) -> None:
    config = decoder_config("Qwen3", tie_word_embeddings=True, head_dim=16)
    tensors = without(random_tensors(config), "lm_head")
    whole = write_checkpoint(tmp_path / "whole", config, tensors)
    bare = write_checkpoint(tmp_path / "bare", config, renamed(tensors, "model.", ""))

    found, expected = (program.compress(m, GPTQ, calibration, flags=ANY) for m in (bare, whole))

    assert_same_tensors(read_tensors(found), renamed(read_tensors(expected), "model.", ""))
    rest = {key: tensor for key, tensor in read_tensors(bare).items() if key != "norm.weight"}
    damaged = write_checkpoint(tmp_path / "damaged", config, rest)
    assert "has no tensor 'norm.weight'" in program.refusal(damaged, FP8, flags=ANY)


@pytest.mark.parametrize("kind", ["backbone", "prefix", "head"])
@pytest.mark.parametrize("lost", ["layers.1.", "0.mlp.up_proj", "1.input_layernorm"])
def test_another_design_with_a_gap_is_refused(
    program: Program, tmp_path: Path, kind: str, lost: str
) -> None:
    config, tensors = unusual(kind)
    model = write_checkpoint(tmp_path / "model", config, without(tensors, lost))
    assert "config.json" in program.refusal(model, FP8, flags=ANY)


def test_a_nested_config_and_narrow_shapes_are_decoded(program: Program, tmp_path: Path) -> None:
    model = write_layers(tmp_path / "model", {f"{BLOCK}mlp.down_proj": (32, 128)})
    usual = program.compress(model, W4A16, flags=ANY)
    config = read_json(usual / "config.json")
    config["text_config"] = {"quantization_config": config.pop("quantization_config")}
    tensors = read_tensors(usual)
    tensors |= {k: v.int() for k, v in tensors.items() if k.endswith("weight_shape")}
    nested = write_checkpoint(tmp_path / "nested", config, tensors)

    decoded = convert(program, nested, "hf")

    assert_same_tensors(read_tensors(decoded), read_tensors(convert(program, usual, "hf")))
    assert "quantization_config" not in (decoded / "config.json").read_text()
    assert_same_tensors(
        *(read_tensors(program.compress(each, FP8, flags=ANY)) for each in (nested, usual))
    )
    succeeded(program.run("diff", convert(program, nested, "compressed-tensors"), usual))
