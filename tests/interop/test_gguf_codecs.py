"""GGUF's types and mixes, judged by llama.cpp's package and programs."""

import h5py
import pytest
import torch

import judge
from families import slow_but
from gguf_judge import (
    MODULES,
    decoded,
    decoded_qwen,
    needs_llama_cpp,
    quantized_by_llama_cpp,
    to_gguf,
    types_of,
)
from interruptions import Job
from loaders.scheme_names import CODECS
from program import assert_same_checkpoint, succeeded
from tiny_models import read_rows, read_tensors
from tools import convert

PURE = {"format": "gguf", "format_options": {"pure": True}}
REFINED = {"method": "gptq", "scales": "hessian", "passes": 1}
# The first two blocks have every codec between them.
LAYERS = [f"model.layers.{block}.{module}" for block in (0, 1) for module in MODULES]
EVERY_CODEC = PURE | {
    "calibration": {"held_out": 0.2},
    "correct": {},
    "quantize": REFINED | {"scheme": "Q4_K"},
    "overrides": [
        {"match": layer, "quantize": {"scheme": codec}}
        for layer, codec in zip(LAYERS, CODECS, strict=False)
    ],
    "keep": ["statistics"],
}
MIXES = ["Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_XS"]
MORE_MIXES = ["Q3_K_S", "Q3_K_L", "Q4_K_S", "Q5_K_S", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4_MOE"]


@pytest.fixture(scope="module")
def qwen(gguf_source):
    return gguf_source("qwen3", head_dim=64, num_hidden_layers=3)


def assert_read_as_gguf_decodes(program, file):
    ours = read_tensors(convert(program, file, "hf"))
    for name, expected in decoded_qwen(file).items():
        assert torch.equal(ours[name], expected), name


def squared_error(file, source):
    dense = read_tensors(source)
    layers = {name: each for name, each in decoded_qwen(file).items() if ".layers." in name}
    return sum(float((each - dense[name]).square().sum()) for name, each in layers.items())


@needs_llama_cpp
@pytest.mark.parametrize("codec", CODECS)
def test_each_codec_both_ways_and_as_close_as_llama_cpps(program, qwen, codec):
    ours = program.compress(qwen, PURE | {"quantize": {"scheme": codec}}) / "model.gguf"
    mix = "MXFP4_MOE" if codec == "MXFP4" else codec
    theirs = quantized_by_llama_cpp(to_gguf(program, qwen), mix, "--pure")

    for file in (ours, theirs):
        assert types_of(file)["blk.0.ffn_up.weight"] == codec
        assert_read_as_gguf_decodes(program, file)
    assert squared_error(ours, qwen) < 1.02 * squared_error(theirs, qwen)


def test_calibration_runs_the_weights_that_gguf_decodes(program, qwen, calibration):
    job = EVERY_CODEC | {"calibration": {}}
    output = program.compress(qwen, job, calibration)
    assert set(types_of(output / "model.gguf").values()) == {"F32", *CODECS}

    model, inputs = judge.load(qwen), []
    model.load_state_dict(decoded_qwen(output / "model.gguf"), strict=False)
    layer = model.model.layers[2].self_attn.q_proj
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    judge.logits(model, read_rows(calibration))
    with h5py.File(output / "shardpress" / "statistics.h5") as file:
        found = torch.from_numpy(file["inputs/model.layers.2.self_attn.q_proj/squares"][:])
    torch.testing.assert_close(found, torch.cat(inputs).double().square().sum(0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("codec", slow_but(CODECS, ["Q4_0", "Q2_K", "Q4_K", "IQ4_XS"]))
def test_each_method_lowers_the_outputs_error(program, qwen, calibration, codec):
    name = "model.layers.0.self_attn.q_proj"
    inputs = judge.activations(qwen, {}, read_rows(calibration), "dense")[name]
    dense = read_tensors(qwen)[f"{name}.weight"]

    def error(**method):
        override = {"match": name, "quantize": {"scheme": codec, "scales": "minmax"} | method}
        output = program.compress(qwen, PURE | {"overrides": [override]}, calibration)
        change = decoded_qwen(output / "model.gguf")[f"{name}.weight"] - dense
        return float((inputs.float() @ change.T).square().sum())

    plain, gptq = error(), error(method="gptq")
    searched = error(method="gptq", scales="hessian")
    assert error(scales="importance") < plain
    assert error(**REFINED) < min(searched, gptq) and max(searched, gptq) < plain
    # The search visits columns group by group, which costs more than powers of two can gain. So
    # MXFP4 is compared with both in their stored order.
    if codec == "MXFP4":
        gptq = error(method="gptq", order="natural")
        searched = error(method="gptq", scales="hessian", order="natural")
    assert searched < gptq


def test_any_ranks_and_a_resumed_job_give_the_same_bytes(program, build, qwen, calibration):
    job = Job(program, build, qwen, EVERY_CODEC, calibration)
    expected = job.unbroken()
    assert_same_checkpoint(expected, program.compress(qwen, *job.arguments, ranks=3))
    job.kill_at_shard(5)
    assert "replayed block" in job.finish(expected, ranks=2).stderr


def test_a_job_killed_between_splits_resumes(program, build, gguf_source):
    splitting = {"quantize": {"scheme": "Q4_K_M"}, "max_shard_size": "600KB"}
    job = Job(program, build, gguf_source("granitemoe"), splitting)
    expected = job.unbroken()
    second = sorted(expected.glob("*.gguf"))[1].name
    assert job.with_fault("fsync", "kill", second).returncode != 0
    assert "resuming" in job.finish(expected, ranks=3).stderr


def test_emulated_cuda_rounds_to_the_cpus_bytes(program, emulated, qwen):
    job = PURE | {"overrides": EVERY_CODEC["overrides"]}
    assert_same_checkpoint(program.compress(qwen, job), emulated.compress(qwen, job))


@pytest.mark.slow
def test_emulated_cuda_calibrates_as_well(program, emulated, gguf_source, calibration):
    source = gguf_source("qwen3", head_dim=64, intermediate_size=256)
    job = EVERY_CODEC | {"calibration": {"held_out": 0.2, "precision": "float32"}}
    outputs = [each.compress(source, job, calibration) for each in (program, emulated)]
    cpu, cuda = (
        program.evaluate(each, calibration, "--reference", source)["kl"] for each in outputs
    )
    assert cuda == pytest.approx(cpu, rel=0.1)
    assert_same_checkpoint(outputs[1], emulated.compress(source, job, calibration, ranks=2))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"num_hidden_layers": 8, "num_key_value_heads": 1, "intermediate_size": 256}),
        pytest.param("llama", {"num_hidden_layers": 16}, marks=pytest.mark.slow),
        pytest.param("llama+mixtral", {}, marks=pytest.mark.slow),
        ("qwen3", {"hidden_size": 96, "intermediate_size": 64}),
    ],
)
def test_mixes_have_llama_cpps_types(program, gguf_source, name, changes):
    source = gguf_source(name, **changes)
    dense = to_gguf(program, source, "--dtype", "float16")
    for mix in MIXES + MORE_MIXES:
        job = {"quantize": {"scheme": mix, "scales": "minmax"}, "dtype": "float16"}
        ours = program.compress(source, job) / "model.gguf"
        assert types_of(ours) == types_of(quantized_by_llama_cpp(dense, mix)), mix


@needs_llama_cpp
def test_llama_quantize_takes_our_imatrix(program, gguf_source, calibration):
    source = gguf_source("qwen3moe", num_hidden_layers=8)
    job = {"quantize": {"scheme": "Q4_0", "scales": "importance"}, "keep": ["imatrix"]}
    output = program.compress(source, job | {"calibration": {"inputs": "dense"}}, calibration)
    imatrix, dense = output / "shardpress" / "imatrix.gguf", to_gguf(program, source)

    sums, model, inputs = decoded(imatrix), judge.load(source), []
    layer = model.model.layers[1].self_attn.v_proj
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    judge.logits(model, read_rows(calibration))
    means = sums["blk.1.attn_v.weight.in_sum2"] / sums["blk.1.attn_v.weight.counts"]
    torch.testing.assert_close(means[0], torch.cat(inputs).square().mean(0), rtol=1e-4, atol=0)
    assert sums["blk.1.ffn_down_exps.weight.in_sum2"].shape == (4, 256)
    # With an importance matrix, the mix raises its first blocks.
    theirs = types_of(quantized_by_llama_cpp(dense, "Q4_0", "--imatrix", imatrix))
    assert theirs["blk.0.ffn_down_exps.weight"] == "Q4_1"
    assert types_of(output / "model.gguf") == theirs


def test_codes_of_a_gguf_source_pass_through(program, qwen, calibration):
    first = program.compress(qwen, "gguf-q4_k_m", calibration, ["--set", "target_size=null"])
    again = program.compress(first / "model.gguf", {"quantize": {"scheme": "Q4_K_M"}})
    succeeded(program.run("diff", first, again))
