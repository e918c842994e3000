"""Where the job's scheme is the source's, its codes pass through."""

import pytest
import torch

import judge
from interruptions import Job
from makers import ANY_ENGINE
from program import modules_of, succeeded
from test_quantized_sources import DOWN, write_native_fp8
from tiny_models import read_tensors, same_bytes
from tools import assert_same_tensors

W4A16 = {"quantize": {"scheme": "W4A16"}}


@pytest.mark.parametrize("scheme", ["W3A16", "W4A16_ASYM", "W8A8", "FP8", "NVFP4", "MXFP8A16"])
def test_a_second_job_changes_no_weight(program, llama_bf16, calibration, scheme):
    job = {"quantize": {"scheme": scheme, "method": "gptq"}}
    source = program.compress(llama_bf16, job, calibration, ANY_ENGINE)
    output = program.compress(source, {"quantize": {"scheme": scheme}}, calibration, ANY_ENGINE)
    before, after = (
        {name: tensor for name, tensor in read_tensors(each).items() if ".input_" not in name}
        for each in (source, output)
    )
    assert_same_tensors(before, after)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_float32_scales_stay_in_native_fp8_and_are_rounded_otherwise(
    program, calibration, tmp_path, method
):
    source, _ = write_native_fp8(tmp_path)
    before = read_tensors(source)
    job = {"quantize": {"scheme": "FP8_BLOCK", "method": method}}
    native, rounded = (
        read_tensors(program.compress(source, each, calibration, ANY_ENGINE, ranks=2))
        for each in (job | {"format": "fp8"}, job)
    )
    scales = before[f"{DOWN}.weight_scale_inv"]
    assert same_bytes(native[f"{DOWN}.weight_scale_inv"], scales)
    assert same_bytes(rounded[f"{DOWN}.weight_scale"], scales.bfloat16())
    for output in (native, rounded):
        assert same_bytes(output[f"{DOWN}.weight"], before[f"{DOWN}.weight"])


def test_later_layers_are_calibrated_on_the_rounded_scales(program, build, calibration, tmp_path):
    """A replayed block is read from its files, so it shows what the first run must have used."""
    source, _ = write_native_fp8(tmp_path)
    settings = {"quantize": {"scheme": "FP8_BLOCK", "method": "gptq"}}
    job = Job(program, build, source, settings, calibration)
    job.stop_after_blocks(1)
    job.finish(job.unbroken(), ranks=3)


@pytest.mark.parametrize(
    "job",
    [
        {"quantize": {"scheme": "W4A16", "group_size": 64}},
        {"quantize": {"scheme": "W4A16_ASYM"}},
        W4A16 | {"prune": {"method": "magnitude"}},
    ],
    ids=["other groups", "zero points", "pruned"],
)
def test_any_other_job_quantizes_anew(program, llama_bf16, job):
    output = program.compress(program.compress(llama_bf16, W4A16), job)
    assert not any("passed_through" in module for module in modules_of(output).values())


def test_the_log_says_why_groups_do_not_pass(program, llama_bf16):
    source = program.compress(llama_bf16, {"quantize": {"scheme": "W4A16", "group_size": 32}})
    result = succeeded(program.try_compress(source, program.fresh_path("output"), W4A16))
    assert "the source has int4, groups of 32, and the job int4, groups of 128" in result.stderr


def test_a_dense_output_holds_what_the_source_decodes_to(program, tmp_path):
    source, twin = write_native_fp8(tmp_path)
    output = program.compress(source, {"quantize": {"scheme": "FP8_BLOCK"}, "format": "hf"})
    assert torch.equal(judge.weights_of(output)[DOWN], judge.weights_of(twin)[DOWN])


def test_codes_pass_on_a_gpu(emulated, calibration, tmp_path):
    source, _ = write_native_fp8(tmp_path)
    for method in ("rtn", "gptq"):
        job = {"quantize": {"scheme": "FP8_BLOCK", "method": method}}
        output = read_tensors(emulated.compress(source, job, calibration))
        assert same_bytes(output[f"{DOWN}.weight"], read_tensors(source)[f"{DOWN}.weight"])
