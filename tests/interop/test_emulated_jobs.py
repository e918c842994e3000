"""The CUDA back end, on emulated GPUs, against itself on other ranks and against the CPU."""

import os
import re

import pytest
import torch

import judge
from loaders.scheme_names import SCHEMES
from program import assert_same_checkpoint, report_of, succeeded, the_error
from test_forward import CONFIGS
from tiny_models import (
    decoder_config,
    gpt2_config,
    random_rows,
    random_tensors,
    read_tensors,
    tie_scores,
    write_checkpoint,
    write_model,
    write_rows,
)

# Six tiles, keys of a tile and a half, and heads that need padding.
CONFIG = decoder_config(
    hidden_size=96, intermediate_size=160, num_attention_heads=8, attention_bias=True
)
# Each schedule exposes other races between streams.
LAYOUTS = [(2, "eager"), (3, "random:1")]

WITHOUT_DATA = {
    f"rtn-{name}": {"quantize": {"scheme": name}, "engine": "any"}
    for name in SCHEMES
    if name not in ("FP8", "NVFP4")
}
WITHOUT_DATA |= {
    "magnitude-row": {"prune": {"method": "magnitude", "sparsity": 0.3}},
    "magnitude-matrix": {"prune": {"method": "magnitude", "sparsity": 0.4, "scope": "matrix"}},
    "magnitude-2:4": {"prune": {"method": "magnitude", "pattern": "2:4"}},
}
GPTQ = {
    f"gptq-{name}": {"quantize": {"scheme": name, "method": "gptq"}, "engine": "any"}
    for name in SCHEMES
}
WANDA = {
    "wanda-row": {"prune": {"method": "wanda"}, "calibration": {"inputs": "dense"}},
    "wanda-matrix": {"prune": {"method": "wanda", "sparsity": 0.6, "scope": "matrix"}},
    "wanda-2:4": {"prune": {"method": "wanda", "pattern": "2:4"}},
}
STATIC = {"quantize": {"scheme": "FP8"}, "kv_cache": {"scheme": "FP8"}}
EVERYTHING = STATIC | {
    "prune": {"method": "wanda", "pattern": "2:4"},
    "quantize": {"scheme": "FP8", "method": "gptq", "order": "natural"},
    "calibration": {"inputs": "block"},
}
REFINED = {
    "w4a16-best": "w4a16-best",
    "nvfp4-best": "nvfp4-best",
    "2of4-best": "2of4-best",
    "awq-importance": {"smooth": {}, "quantize": {"scheme": "W4A16_ASYM", "scales": "importance"}},
    "smoothquant-owl": {
        "smooth": {"method": "smoothquant"},
        "prune": {"method": "sparsegpt", "owl": {}},
        "quantize": {"scheme": "W8A8"},
    },
}
HELD_OUT = {"calibration": {"held_out": 0.3}}
FLOAT32 = ["--set", "calibration.precision=float32"]
TIGHT = ["--device-memory", "1MB"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("emulated") / "model", CONFIG)


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    tensors = tie_scores(random_tensors(CONFIG, torch.bfloat16))
    return write_checkpoint(tmp_path_factory.mktemp("emulated") / "model", CONFIG, tensors)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two ragged batches."""
    rows = random_rows([90, 1, 64, 17, 70, 33, 80, 50, 9])
    return write_rows(tmp_path_factory.mktemp("emulated") / "ids.jsonl", rows)


@pytest.fixture(scope="module")
def many_batches(tmp_path_factory):
    """More than a stream has slots."""
    rows = random_rows([65, 60, 70, 61, 62, 33] * 5)
    return write_rows(tmp_path_factory.mktemp("emulated") / "ids.jsonl", rows)


def on_any_ranks(emulated, model, job, data=None, flags=()):
    alone = emulated.compress(model, job, data, flags)
    assert "cuBLAS" in report_of(alone)["program"]["device"]
    for ranks, schedule in LAYOUTS:
        environment = {"EMULATION_SCHEDULE": schedule}
        output = emulated.compress(model, job, data, flags, ranks=ranks, environment=environment)
        assert_same_checkpoint(alone, output)
    return alone


def weights_of(program, output):
    return torch.cat([weight.flatten() for weight in program.weights(output).values()])


def share_of(mask):
    return mask.float().mean().item()


@pytest.mark.parametrize("name", WITHOUT_DATA)
def test_emulated_jobs_without_data_give_the_cpus_bytes(program, emulated, model, tied_model, name):
    job = WITHOUT_DATA[name]
    source = tied_model if "prune" in job else model
    assert_same_checkpoint(on_any_ranks(emulated, source, job), program.compress(source, job))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_emulated_rounding_in_narrow_types_gives_the_cpus_bytes(program, emulated, model, dtype):
    for storage in ("compressed-tensors", "hf"):
        job = WITHOUT_DATA["rtn-W4A16_ASYM"] | {"dtype": dtype, "format": storage}
        assert_same_checkpoint(emulated.compress(model, job), program.compress(model, job))


# One of each kind of grid and scale. The other schemes differ from these in bits or activations.
TYPICAL = {
    f"gptq-{name}"
    for name in ("W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8A16")
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in TYPICAL else pytest.mark.slow) for name in GPTQ]
)
def test_emulated_gptq_loses_as_little_as_the_cpus(program, emulated, model, data, name):
    ours = on_any_ranks(emulated, model, GPTQ[name], data)
    assert report_of(ours)["precision"] == "bfloat16"
    found, expected = (
        program.evaluate(output, data, "--reference", model)["kl"]
        for output in (ours, program.compress(model, GPTQ[name], data))
    )
    assert found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("name", REFINED)
def test_emulated_refinements_lose_as_little_as_the_cpus(program, emulated, model, data, name):
    ours = on_any_ranks(emulated, model, REFINED[name], data)
    found, expected = (
        program.evaluate(output, data, "--reference", model)["kl"]
        for output in (ours, program.compress(model, REFINED[name], data))
    )
    print(f"KL ratio {found / expected:.3f}")
    assert found == pytest.approx(expected, rel=0.1)


def test_emulated_saved_statistics_give_the_bytes_of_the_text(emulated, model, data):
    job = GPTQ["gptq-W4A16"] | WANDA["wanda-row"] | {"kv_cache": {}}
    first = emulated.compress(model, job | {"keep": ["hessians", "masks"]}, data)
    flags = ["--set", f"calibration.statistics={first}/shardpress/statistics.h5"]
    assert_same_checkpoint(first, emulated.compress(model, job, flags=flags, ranks=2))


def test_emulated_gptq_in_float32_gives_the_cpus_codes(program, emulated, model, data):
    job = GPTQ["gptq-W4A16"]
    ours = on_any_ranks(emulated, model, job, data, FLOAT32)
    assert report_of(ours)["precision"] == "float32"
    expected = weights_of(program, program.compress(model, job, data))
    # A weight on a tie may round the other way, which changes the rest of its row.
    assert share_of(weights_of(program, ours) != expected) < 0.001
    judge.load(ours)


@pytest.mark.parametrize("name", WANDA)
def test_emulated_wanda_gives_nearly_the_cpus_masks(program, emulated, model, data, name):
    found = weights_of(program, on_any_ranks(emulated, model, WANDA[name], data)) == 0
    expected = weights_of(program, program.compress(model, WANDA[name], data)) == 0
    assert found.sum() == expected.sum()
    assert share_of(found != expected) < 0.005


def test_emulated_static_scales_are_nearly_the_cpus(program, emulated, model, data):
    found = read_tensors(on_any_ranks(emulated, model, STATIC, data))
    expected = read_tensors(program.compress(model, STATIC, data))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        calibrated = name.endswith(("input_scale", "k_scale", "v_scale"))
        tolerance = 0.02 if calibrated else 0
        torch.testing.assert_close(found[name].float(), tensor.float(), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    "config",
    [gpt2_config(n_embd=32), CONFIGS["llama-odd-sizes"], CONFIGS["qwen3-layer-types"]],
    ids=["gpt2-with-idle-ranks", "odd-sizes", "qwen3"],
)
def test_emulated_other_shapes_on_any_ranks(emulated, data, tmp_path, config):
    source = write_model(tmp_path / "model", config)
    job = WANDA["wanda-matrix"] | {"quantize": {"scheme": "W8A16", "method": "gptq"}}
    job["quantize"]["group_size"] = -1
    on_any_ranks(emulated, source, job, data, FLOAT32)


def least_memory(result):
    """The flag that a refusal for lack of device memory suggests."""
    return re.search(r"--device-memory \d+MB", the_error(result))[0].split()


@pytest.mark.parametrize(
    ("ranks", "schedule", "job"),
    [
        (1, "lazy", EVERYTHING),
        (1, "eager", EVERYTHING),
        (2, "random:2", EVERYTHING),
        (2, "random:3", REFINED["smoothquant-owl"] | {"correct": {}} | HELD_OUT),
    ],
)
def test_emulated_bytes_do_not_depend_on_the_budget(
    emulated, model, many_batches, tmp_path, ranks, schedule, job
):
    options = {"ranks": ranks, "environment": {"EMULATION_SCHEDULE": schedule}}
    refused = emulated.try_compress(model, tmp_path / "output", job, many_batches, TIGHT, **options)
    # The suggested flag is rounded up to a megabyte, which may hold all of these activations.
    needed = int(float(re.search(r"needs ([\d.]+) MB", the_error(refused))[1]) * 1e6) + 50_000
    assert needed - 100_000 <= int(least_memory(refused)[1].removesuffix("MB")) * 10**6
    flag = ["--device-memory", needed]
    assert not (tmp_path / "output").exists()

    spilled = emulated.compress(model, job, many_batches, flag, **options)

    resident = emulated.compress(model, job, many_batches)
    assert_same_checkpoint(spilled, resident)
    assert report_of(resident)["ranks"][0]["spilled_bytes"] == 0
    assert report_of(spilled)["ranks"][0]["spilled_bytes"] > 0
    for rank in report_of(spilled)["ranks"]:
        assert rank["peak_device_bytes"] <= needed


@pytest.mark.skipif("SHARDPRESS_TEST_GPUS" in os.environ, reason="it names emulated cards")
def test_emulated_ranks_that_share_a_gpu_stage_through_mpi(emulated, model, data, tmp_path):
    job = EVERYTHING | WANDA["wanda-matrix"]
    environment = {"CUDA_VISIBLE_DEVICES": "4,5"}
    result = emulated.try_compress(
        model, tmp_path / "output", job, data, ranks=3, environment=environment
    )
    assert succeeded(result).stderr.count("2 ranks share a GPU") == 1
    assert_same_checkpoint(tmp_path / "output", emulated.compress(model, job, data))


@pytest.mark.parametrize(
    "job",
    [STATIC, WITHOUT_DATA["rtn-W8A8"], WITHOUT_DATA["rtn-MXFP8"]],
    ids=["static", "dynamic", "groups"],
)
def test_emulated_eval(program, emulated, model, data, job):
    arguments = [program.compress(model, job, data), data, "--reference", model]
    expected = program.evaluate(*arguments)
    found = emulated.evaluate(*arguments)
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=0.02)
    assert found["kl"] == pytest.approx(expected["kl"], abs=0.003)
    flag = least_memory(emulated.run("eval", arguments[0], "--data", *arguments[1:], *TIGHT))
    assert emulated.evaluate(*arguments, *flag, ranks=3) == found


def test_emulated_eval_in_float32_gives_the_cpus_scores(program, emulated, model, data):
    arguments = [program.compress(model, WITHOUT_DATA["rtn-W4A16"]), data, "--reference", model]
    found = emulated.evaluate(*arguments, "--precision", "float32", ranks=2)
    assert found == pytest.approx(program.evaluate(*arguments), rel=1e-4)


@pytest.mark.parametrize("name", ["llama-odd-sizes", "mistral-window", "qwen3-layer-types", "gpt2"])
def test_emulated_logits_match_transformers(emulated, tmp_path, name):
    # Longer than a block of queries, and more short samples than one group holds.
    data = write_rows(tmp_path / "ids.jsonl", random_rows([530, 37] + [3, 9] * 9))
    judge.assert_logits_match(emulated, write_model(tmp_path / "model", CONFIGS[name]), data)
