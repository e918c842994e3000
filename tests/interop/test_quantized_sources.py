"""A quantized checkpoint is compressed as its decoded weights would be."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from program import assert_same_checkpoint, report_of
from tiny_models import (
    WIDE_LLAMA,
    linear_names,
    random_tensors,
    read_json,
    read_tensors,
    write_checkpoint,
)

NATIVE_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
DOWN = "model.layers.0.mlp.down_proj"


def write_native_fp8(folder, more_tensors=None, **settings):
    """Returns the checkpoint and its decoded twin. One layer is left dense."""
    decoded = random_tensors(WIDE_LLAMA, torch.bfloat16)
    stored = decoded | (more_tensors or {})
    for name in linear_names(decoded)[:-1]:
        rows, columns = decoded[f"{name}.weight"].shape
        generator = torch.Generator().manual_seed(rows)
        scales = (1 + torch.rand(-(-rows // 128), columns // 128, generator=generator)) / 700
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows]
        codes = (decoded[f"{name}.weight"] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
        decoded[f"{name}.weight"] = (codes.float() * spread).bfloat16()
    config = WIDE_LLAMA | {"quantization_config": NATIVE_FP8 | settings}
    return (
        write_checkpoint(folder / "fp8", config, stored, shards=3),
        write_checkpoint(folder / "decoded", WIDE_LLAMA, decoded),
    )


def assert_same_model(left, right):
    """The configs' keys are in another order."""
    assert read_json(left / "config.json") == read_json(right / "config.json")
    (left / "config.json").write_bytes((right / "config.json").read_bytes())
    assert_same_checkpoint(left, right)


@pytest.mark.parametrize(
    "job",
    [
        {"quantize": {"scheme": "W4A16", "method": "gptq"}, "ignore": ["re:.*self_attn"]},
        {"quantize": {"scheme": "NVFP4A16"}},
        {"prune": {"method": "wanda"}, "dtype": "float16"},
    ],
    ids=["gptq", "nvfp4", "pruned"],
)
def test_native_fp8_gives_what_its_decoded_twin_gives(program, calibration, tmp_path, job):
    source, decoded = write_native_fp8(tmp_path)
    assert_same_model(
        program.compress(source, job, calibration, ranks=2),
        program.compress(decoded, job, calibration),
    )


def test_old_activation_and_cache_scales_are_dropped(program, llama_bf16, calibration, tmp_path):
    source = program.compress(llama_bf16, "fp8-static", calibration)
    weights = {f"{name}.weight": w.bfloat16() for name, w in program.weights(source).items()}
    tensors = random_tensors(WIDE_LLAMA, torch.bfloat16) | weights
    decoded = write_checkpoint(tmp_path / "decoded", WIDE_LLAMA, tensors)
    assert_same_model(*(program.compress(m, "w4a16-gptq", calibration) for m in (source, decoded)))


def test_fp4_is_stored_decoded_in_the_models_type(program, llama):
    job = {"quantize": {"scheme": "MXFP4A16"}, "dtype": "float32", "engine": "any"}
    source = program.compress(llama, job)
    pruned = program.compress(source, {"prune": {"method": "magnitude"}})
    assert {tensor.dtype for tensor in read_tensors(pruned).values()} == {torch.float32}


@pytest.mark.parametrize("job", ["fp8", "w4a16-gptq"])
def test_a_quantized_layer_that_is_left_alone_is_decoded(program, calibration, tmp_path, job):
    codes = torch.arange(-64, 64).repeat(2, 1).to(torch.float8_e4m3fn)
    extra = {"mtp.0.proj.weight": codes, "mtp.0.proj.weight_scale_inv": torch.full((1, 1), 0.5)}
    output = program.compress(write_native_fp8(tmp_path, extra)[0], job, calibration)
    assert torch.equal(read_tensors(output)["mtp.0.proj.weight"], codes.bfloat16() / 2)
    assert report_of(output)["source_tensors"]["decoded"] == list(extra)


def test_what_cannot_be_decoded_is_refused(program, tmp_path):
    source, _ = write_native_fp8(tmp_path / "hqq", quant_method="hqq")
    assert "'hqq'" in program.refusal(source, "fp8")
    extra = {"mtp.proj.weight_scale_inv": torch.ones(1, 1)}
    source, _ = write_native_fp8(tmp_path / "extra", extra)
    assert "mtp.proj" in program.refusal(source, "fp8")


def test_reordered_groups_and_straddling_zero_points(program, llama_bf16, tmp_path):
    """No writer makes `g_idx` any more, so the expected weights are worked out here."""
    job = {"quantize": {"scheme": "W4A16_ASYM"}}
    job["ignore"] = ["re:.*self_attn", "re:.*(gate|up)_proj", "re:.*layers.1"]
    template = program.compress(llama_bf16, job)
    config, tensors = read_json(template / "config.json"), read_tensors(template)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"] = 3
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (
        torch.randint(-4, 4, (128, n), generator=generator, dtype=torch.int8) for n in (384, 3)
    )
    groups = torch.randperm(384, generator=generator).int() // 128
    tensors[f"{DOWN}.weight_packed"] = pack_to_int32(codes, 3).contiguous()
    tensors[f"{DOWN}.weight_zero_point"] = pack_to_int32(zeros, 3, packed_dim=0).contiguous()

    def write(name, indices):
        stored = tensors | {f"{DOWN}.weight_g_idx": indices}
        return write_checkpoint(tmp_path / name, config, stored)

    expected = (codes - zeros[:, groups]) * tensors[f"{DOWN}.weight_scale"][:, groups]
    source = write("reordered", groups)
    assert torch.equal(program.weights(source)[DOWN], expected.float())
    # Ranks begin in the middle of a word of zero points.
    kept = program.compress(source, {"prune": {"method": "magnitude", "sparsity": 0}}, ranks=5)
    assert torch.equal(read_tensors(kept)[f"{DOWN}.weight"], expected)
    assert "names group 3" in program.refusal(write("damaged", groups + 1), "fp8")
