"""A survey chooses GGUF's types, for a given size or for that of llama.cpp's mix."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from families import slow_but
from gguf_judge import (
    decoded,
    keys_of,
    needs_llama_cpp,
    quantized_by_llama_cpp,
    to_gguf,
    types_of,
)
from program import assert_same_checkpoint, report_of

BITS = {"Q2_K": 2, "Q3_K": 3, "MXFP4": 4, "IQ4_XS": 4, "IQ4_NL": 4, "Q8_0": 8}
BITS |= {f"Q{bits}_{kind}": bits for bits in (4, 5, 6) for kind in "01K"}
NO_SURVEY = ["--set", "target_size=null"]


def size_of(output):
    return (output / "model.gguf").stat().st_size


@pytest.mark.parametrize("name", slow_but(["llama", "qwen3moe", "qwen35", "deepseek2"], ["llama"]))
def test_a_size_is_met_with_gguf_types(program, gguf_source, calibration, name):
    source = gguf_source(name)
    usual = program.compress(source, "gguf-q4_k_m", calibration, NO_SURVEY)
    sized = program.compress(source, {"target_size": size_of(usual), "format": "gguf"}, calibration)

    assert 0.98 * size_of(usual) <= size_of(sized) <= size_of(usual)
    ours, mix = (
        program.evaluate(each, calibration, "--reference", source) for each in (sized, usual)
    )
    assert ours["kl"] < 1.1 * mix["kl"]


@needs_llama_cpp
@pytest.mark.parametrize(
    "mix", slow_but(["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS"], ["Q2_K"])
)
def test_a_recipe_has_the_size_and_name_of_llama_cpps_mix(program, gguf_source, calibration, mix):
    # No K type fits the experts' last layers, so all of an expert in one type would be too large.
    source = gguf_source("qwen3moe", moe_intermediate_size=96)
    ours = program.compress(source, f"gguf-{mix}", calibration)
    theirs = quantized_by_llama_cpp(to_gguf(program, source), mix)

    assert report_of(ours)["target_size"]["sets"]
    assert size_of(ours) == pytest.approx(theirs.stat().st_size, rel=0.01)
    assert keys_of(ours / "model.gguf")["general.file_type"] == keys_of(theirs)["general.file_type"]


def test_bits_go_to_the_tensors_that_need_them(program, gguf_source, calibration, tmp_path):
    source = shutil.copytree(gguf_source("qwen3moe"), tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        # The second block's experts add little, and its queries and keys hardly steer attention.
        if name.startswith("model.layers.1.") and ("down_proj" in name or "q_norm" in name):
            tensor *= 0.01
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    output = program.compress(source, "gguf-q4_k_m", calibration)

    bits = {name: BITS.get(kind) for name, kind in types_of(output / "model.gguf").items()}
    for tensor in ("ffn_up_exps", "ffn_down_exps", "attn_q"):
        assert bits[f"blk.1.{tensor}.weight"] < bits[f"blk.0.{tensor}.weight"], tensor
    assert bits["blk.1.attn_k.weight"] < bits["blk.1.attn_v.weight"]
    assert_same_checkpoint(output, program.compress(source, "gguf-q4_k_m", calibration, ranks=3))


def test_a_pure_file_has_no_survey(program, gguf_source, calibration):
    flags = ["--set", "format_options.pure=true"]
    output = program.compress(gguf_source("llama"), "gguf-q4_k_m", calibration, flags)
    assert set(types_of(output / "model.gguf").values()) == {"F32", "Q4_K"}


def test_pruned_layers_get_types_with_a_zero(program, gguf_source, calibration):
    flags = ["--set", "prune.method=wanda", "--set", "target_size=4.5"]
    output = program.compress(gguf_source("llama"), "gguf-q4_k_m", calibration, flags)
    for name, tensor in decoded(output / "model.gguf").items():
        if name.startswith("blk.") and tensor.ndim == 2:
            assert (tensor == 0).float().mean() >= 0.5, name


def test_only_gguf_has_mixes(program, llama, calibration):
    assert "only the format gguf" in program.refusal(llama, {"target_size": "mix"}, calibration)
