"""The format modelopt, against the exports of Model Optimizer itself."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from interruptions import Job
from loaders import probes
from loaders.scheme_names import MODELOPT_SCHEMES
from program import assert_same_checkpoint, modules_of, report_of, run, succeeded, the_error
from swept import tiny
from tiny_models import (
    decoder_config,
    random_tensors,
    read_json,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_json,
)
from tools import assert_same_tensors, convert, convert_refusal

PEER = Path(sys.prefix) / "modelopt-peer"
FILE = "hf_quant_config.json"
DOWN = "model.layers.1.mlp.down_proj"
PRESETS = {
    "FP8": "FP8_DEFAULT_CFG",
    "FP8_DYNAMIC": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "FP8_BLOCK": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "MXFP8": "MXFP8_DEFAULT_CFG",
    "NVFP4": "NVFP4_DEFAULT_CFG",
    "NVFP4A16": "W4A16_NVFP4_CFG",
    "W4A16": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def job(scheme, method=None, **keys):
    return {"quantize": {"scheme": scheme} | (method or {}), "format": "modelopt"} | keys


def override(match, scheme):
    return [{"match": match, "quantize": {"scheme": scheme}}]


# Each case's model, what the library is told, and our job.
WRITTEN = {
    **{name: ("bfloat16", {"preset": PRESETS[name]}, job(name)) for name in MODELOPT_SCHEMES},
    **{
        f"{name} in {dtype}": (dtype, {"preset": PRESETS[name]}, job(name))
        for name, dtype in [("NVFP4A16", "float16"), ("MXFP8", "float16"), ("W4A16", "float32")]
    },
    "a KV cache": (
        "float32",
        {"preset": PRESETS["FP8"], "cache": "FP8_KV_CFG", "simulate": True},
        job("FP8", kv_cache={}),
    ),
    "a mix": (
        "bfloat16",
        {
            "preset": PRESETS["FP8_DYNAMIC"],
            "overrides": {"*mlp.": PRESETS["W4A16"], "*layers.1.self_attn.": None},
        },
        job(
            "FP8_DYNAMIC",
            overrides=override(r"re:.*\.mlp\.", "W4A16"),
            ignore=["lm_head", r"re:.*\.1\.self_attn"],
        ),
    ),
    "experts": ("mixture", {"preset": PRESETS["NVFP4A16"]}, job("NVFP4A16")),
    "experts in a mix": (
        "mixture",
        {"preset": PRESETS["FP8"], "overrides": {"*experts": PRESETS["NVFP4A16"]}},
        job("FP8", overrides=override(probes.EXPERTS, "NVFP4A16")),
    ),
}
# What the library is told, and the most relative error that the decoded layers may have together.
ONLY_READ = {
    "INT4_AWQ_CFG": 0.2,
    "W4A8_AWQ_BETA_CFG": 0.2,
    "INT8_WEIGHT_ONLY_CFG": 0.02,
    "INT8_SMOOTHQUANT_CFG": 0.04,
    "MXFP4_DEFAULT_CFG": 0.2,
    "W4A8_MXFP4_FP8_CFG": 0.2,
    "W4A8_NVFP4_FP8_CFG": 0.2,
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    config = decoder_config(hidden_size=256, intermediate_size=384, num_key_value_heads=4)
    for name in ("bfloat16", "float16", "float32"):
        tensors = random_tensors(config, getattr(torch, name))
        # A row and a group of zeros, and a group whose scale is below E4M3's range.
        weight = tensors[f"{DOWN}.weight"]
        weight[3], weight[4, :32] = 0, 0
        weight[5, :32] *= 2**-20 if name == "bfloat16" else 1
        write_checkpoint(folder / name, config, tensors)
    probes.build(probes.Probe("", {}, probes.MIXTURE), folder / "mixture")
    return folder


@pytest.fixture(scope="module")
def llama(sources):
    return sources / "bfloat16"


@pytest.fixture(scope="module")
def theirs(sources, calibration, tmp_path_factory):
    if not PEER.is_dir():
        pytest.skip(f"Model Optimizer is not installed in {PEER}")
    folder = tmp_path_factory.mktemp("exports")
    cases = {name: (model, told) for name, (model, told, _) in WRITTEN.items()}
    cases |= {
        name: ("float32", {"preset": name, "simulate": "INT8_W" in name}) for name in ONLY_READ
    }
    listed = [
        told | {"source": str(sources / model), "output": str(folder / name)}
        for name, (model, told) in cases.items()
    ]
    command = [sys.executable, Path(__file__).with_name("peer_modelopt.py"), calibration]
    command.append(write_json(folder / "cases.json", listed))
    succeeded(run(command, environment={"PYTHONPATH": os.fspath(PEER)}))
    return folder


def description_of(folder):
    """The numbers of the groups mean nothing, so the groups are listed by their targets."""
    description = read_json(folder / "config.json")["quantization_config"]
    if groups := description.get("config_groups"):
        description["config_groups"] = sorted(groups.values(), key=lambda group: group["targets"])
    return description


def changed_copy(program, folder, change):
    """`change` may edit the config, the file's description and the tensors."""
    config, file = read_json(folder / "config.json"), read_json(folder / FILE)
    tensors = read_tensors(folder)
    change(config, file, tensors)
    (copy := program.fresh_path("changed")).mkdir()
    write_json(copy / "config.json", config)
    write_json(copy / FILE, file)
    save_file(tensors, copy / "model.safetensors")
    return copy


def decoded(tensors, module):
    """A layer's weight in float32, from the layout's definition."""
    codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
    if scales.dtype == torch.uint8:
        scales = torch.exp2(scales.float() - 127)
    elif scales.dtype == torch.float8_e4m3fn:
        scales = scales.float() * tensors[f"{module}.weight_scale_2"]
    if codes.dtype == torch.uint8 and len(codes) < len(scales):
        codes = (torch.stack([codes & 15, codes >> 4], 1).flatten(0, 1).char() ^ 8) - 8
    elif codes.dtype == torch.uint8:
        codes = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    scales = scales[:, 0, :, 0] if scales.ndim == 4 else torch.atleast_1d(scales)
    scales = scales.view(len(scales), -1)
    for side in (0, 1):
        scales = scales.repeat_interleave(codes.shape[side] // scales.shape[side], side)
    return codes.float() * scales * tensors.get(f"{module}.pre_quant_scale", 1)


def quantized_modules(tensors):
    return [
        name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")
    ]


@pytest.mark.parametrize("case", WRITTEN)
def test_rounding_gives_the_librarys_own_export(program, sources, theirs, calibration, case):
    model, _, own = WRITTEN[case]
    # The library measures every input in the dense model.
    dense = (
        {"calibration": {"inputs": "dense"}}
        if own["quantize"]["scheme"] in ("FP8", "NVFP4")
        else {}
    )
    output = program.compress(sources / model, own | dense, calibration, ["--engine", "any"])
    found, expected = read_tensors(output), read_tensors(theirs / case)

    assert description_of(output) == description_of(theirs / case)
    assert read_json(output / FILE) == read_json(theirs / case / FILE)
    for name in [name for name in expected if name.endswith(("input_scale", "k_scale", "v_scale"))]:
        # Its forward pass rounds every result to the model's type.
        tolerance = 1e-5 if model == "float32" else 0.04
        torch.testing.assert_close(found.pop(name), expected.pop(name), rtol=tolerance, atol=0)
    assert_same_tensors(found, expected)


@pytest.mark.parametrize("case", [*WRITTEN, "INT4_AWQ_CFG", "INT8_SMOOTHQUANT_CFG"])
def test_its_exports_are_read(program, theirs, case):
    stored = read_tensors(theirs / case)
    found = read_tensors(convert(program, theirs / case, "hf"))
    modules = quantized_modules(stored)
    assert modules and not any("scale" in name for name in found)
    for module in modules:
        weight = found[f"{module}.weight"]
        assert torch.equal(weight, decoded(stored, module).to(weight.dtype)), module


@pytest.mark.parametrize("preset", ONLY_READ)
def test_other_algorithms_are_read(program, sources, theirs, preset):
    found, dense = (
        read_tensors(convert(program, theirs / preset, "hf")),
        read_tensors(sources / "float32"),
    )
    assert sorted(found) == sorted(dense)
    # AWQ changes the other layers by folding factors into them. This one keeps its factors.
    name = "model.layers.0.self_attn.o_proj.weight"
    assert 0 < (found[name] - dense[name]).norm() / dense[name].norm() < ONLY_READ[preset]


@pytest.mark.parametrize("case", ["a KV cache", "INT8_WEIGHT_ONLY_CFG"])
def test_the_logits_are_those_of_its_simulation(program, theirs, calibration, case):
    expected = torch.cat(torch.load(theirs / case / "simulated.pt"))
    found = program.logits(theirs / case, calibration).view_as(expected)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    # An activation near a tie may round the other way, which later tokens then see.
    assert errors.quantile(0.25) < 1e-5 and errors.max() < 0.2


def test_eval_says_what_it_cannot_simulate(program, theirs, calibration):
    result = succeeded(program.run("eval", theirs / "W4A8_AWQ_BETA_CFG", "--data", calibration))
    assert "leave out the inputs of W4A8_AWQ" in result.stderr


def test_a_cache_without_scales_has_scales_of_one(program, theirs, calibration):
    def with_scales(value):
        def change(config, file, tensors):
            for name in [name for name in tensors if name.endswith(("k_scale", "v_scale"))]:
                del tensors[name]
                tensors.update({name: torch.tensor(value)} if value else {})

        return program.evaluate(changed_copy(program, theirs / "a KV cache", change), calibration)

    assert with_scales(None) == with_scales(1.0) != with_scales(0.001)


@pytest.mark.parametrize("ending", ["{}_proj.output_scale", "{}_scale"])
def test_a_caches_scales_are_found_under_other_names(program, theirs, calibration, ending):
    def rename(config, file, tensors):
        for name in [name for name in tensors if name.endswith(("k_scale", "v_scale"))]:
            tensors[f"{name.rsplit('.', 2)[0]}.{ending.format(name[-7])}"] = tensors.pop(name)

    usual = theirs / "a KV cache"
    renamed = changed_copy(program, usual, rename)
    assert program.evaluate(renamed, calibration) == program.evaluate(usual, calibration)
    assert not any("scale" in name for name in read_tensors(convert(program, renamed, "hf")))


@pytest.mark.parametrize("case", ["NVFP4", "FP8_BLOCK", "experts in a mix"])
def test_an_older_export_has_the_file_alone(program, theirs, case):
    def make_older(config, file, tensors):
        del config["quantization_config"]
        file["quantization"]["quant_algo"] = file["quantization"]["quant_algo"].replace(
            "FP8_PB_WO", "fp8_pb_wo"
        )

    output = convert(program, changed_copy(program, theirs / case, make_older), "hf")
    assert_same_tensors(read_tensors(output), read_tensors(convert(program, theirs / case, "hf")))
    assert not (output / FILE).exists()


def test_a_stale_file_beside_dense_weights_is_neither_read_nor_copied(program, llama, theirs):
    source = shutil.copytree(llama, program.fresh_path("source"))
    shutil.copy(theirs / "NVFP4" / FILE, source)
    plain = {"quantize": {"scheme": "W4A16"}}
    assert_same_checkpoint(program.compress(source, plain), program.compress(llama, plain))


def test_another_format_replaces_the_file_too(program, llama):
    output = program.compress(llama, job("NVFP4A16"))
    succeeded(program.try_compress(llama, output, "fp8", flags=["--overwrite"]))
    assert not (output / FILE).exists()


def set_key(key, value):
    return lambda config, file, tensors: config["quantization_config"].update({key: value})


def in_the_file_alone(config, file, tensors):
    del config["quantization_config"]
    file["quantization"]["quant_algo"] = "NVFP4_SVD"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (set_key("quant_algo", "NVFP4_SVD"), ["config.json", "NVFP4_SVD", "cannot be read"]),
        (in_the_file_alone, [FILE, "NVFP4_SVD"]),
        (set_key("quant_algo", "FP8"), ["model.safetensors", "F8_E4M3"]),
        (set_key("group_size", 32), ["model.safetensors", "weight_scale"]),
        (set_key("group_size", 3), ["config.json", "group_size"]),
        (set_key("has_zero_point", True), ["config.json", "has_zero_point"]),
        (lambda config, file, tensors: tensors.pop(f"{DOWN}.weight_scale_2"), ["weight_scale_2"]),
        (lambda config, file, tensors: tensors.pop(f"{DOWN}.weight_scale"), [DOWN]),
    ],
)
def test_what_cannot_be_decoded_is_refused(program, theirs, change, words):
    message = convert_refusal(program, changed_copy(program, theirs / "NVFP4A16", change), "hf")
    assert all(word in message for word in words), message


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "MXFP8", "NVFP4A16", "W4A16"])
def test_codes_pass_through_to_compressed_tensors_and_back(program, llama, scheme):
    plain = {"quantize": {"scheme": scheme}}
    first = program.compress(llama, plain)
    second = program.compress(first, job(scheme, engine="any"), ranks=2)
    assert all(module["passed_through"] for module in modules_of(second).values())
    before, stored = read_tensors(convert(program, first, "hf")), read_tensors(second)
    for module in quantized_modules(stored):
        torch.testing.assert_close(
            decoded(stored, module), before[f"{module}.weight"].float(), rtol=2**-8, atol=0
        )

    again, expected = read_tensors(program.compress(second, plain)), read_tensors(first)
    for name in [name for name in expected if name.endswith("global_scale")]:
        torch.testing.assert_close(again.pop(name), expected.pop(name), rtol=2**-22, atol=0)
    assert_same_tensors(again, expected)


def test_a_layer_with_factors_for_its_inputs_is_quantized_anew(program, theirs):
    source = theirs / "INT4_AWQ_CFG"
    stored, output = read_tensors(source), program.compress(source, job("W4A16", engine="trtllm"))
    for name, module in modules_of(output).items():
        is_scaled = f"{name}.pre_quant_scale" in stored
        assert bool(module.get("passed_through")) != is_scaled, name
    assert same_bytes(
        *(each["model.layers.0.self_attn.q_proj.weight"] for each in (stored, read_tensors(output)))
    )


BEST = {"method": "gptq", "scales": "hessian", "passes": 1}
EVERY_KIND = job(
    "NVFP4",
    BEST,
    overrides=[
        *override("re:.*o_proj", "W4A16"),
        *override(r"re:.*0\.mlp\.down", "MXFP8"),
        {"match": DOWN, "quantize": {"scheme": "FP8_BLOCK", "scales": "minmax"}},
        {"match": r"re:.*1\.self_attn\.[qkv]", "quantize": {"scheme": "FP8", "scales": "minmax"}},
    ],
    calibration={"held_out": 0.2, "quantize_activations": True},
    correct={},
    kv_cache={},
    engine="any",
)


def test_gptq_gives_fused_layers_one_fp8_scale(program, llama, calibration):
    tensors = read_tensors(program.compress(llama, job("FP8", {"method": "gptq"}), calibration))
    scales = {float(tensors[f"model.layers.0.self_attn.{x}_proj.weight_scale"]) for x in "qkv"}
    dense = read_tensors(llama)
    largest = max(dense[f"model.layers.0.self_attn.{x}_proj.weight"].abs().max() for x in "qkv")
    assert scales == {float(largest.float() / 448)}


def test_any_ranks_and_a_resumed_job_give_the_same_bytes(program, build, llama, calibration):
    stopped = Job(program, build, llama, EVERY_KIND, calibration)
    expected = stopped.unbroken()
    assert_same_checkpoint(expected, program.compress(llama, *stopped.arguments, ranks=3))
    stopped.kill_at_shard(3)
    assert "replayed block" in stopped.finish(expected, ranks=2).stderr
    succeeded(program.run("verify", expected))


@pytest.mark.parametrize("scheme", ["W4A16", "NVFP4A16", "MXFP8", "FP8_BLOCK"])
def test_rounding_is_the_same_on_both_back_ends(program, emulated, llama, scheme):
    own = job(scheme, engine="any")
    assert_same_checkpoint(program.compress(llama, own), emulated.compress(llama, own, ranks=2))


def test_cuda_calibrates_alike_on_any_ranks(emulated, llama, calibration):
    assert_same_checkpoint(
        *(emulated.compress(llama, EVERY_KIND, calibration, ranks=n) for n in (1, 3))
    )


def test_tensorrt_llm_gets_the_format_unless_the_job_names_one(program, llama):
    output = program.compress(llama, "fp8", flags=["--engine", "trtllm"])
    assert description_of(output)["quant_method"] == "modelopt"
    assert report_of(output)["engines"]["trtllm"] == "untested"
    assert "trtllm-serve" in (output / "shardpress" / "report.html").read_text()

    blocks = program.compress(llama, job("FP8_BLOCK", engine="trtllm"))
    assert read_json(blocks / FILE)["quantization"]["quant_algo"] == "fp8_pb_wo"

    flags = ["--engine", "trtllm", "--set", "format=compressed-tensors"]
    assert (
        description_of(program.compress(llama, "fp8", flags=flags))["quant_method"]
        == "compressed-tensors"
    )


def test_by_default_it_answers_to_vllm_and_not_to_transformers(program, llama):
    report = report_of(program.compress(llama, job("FP8_DYNAMIC")))
    assert report["engines"]["vllm"] == "loads" and report["engines"]["transformers"] == "misreads"
    assert "silently misreads" in program.refusal(llama, job("FP8_DYNAMIC", engine="transformers"))
    assert "vLLM fails on" in program.refusal(llama, job("W4A16", strict=True))


@pytest.mark.parametrize(
    ("model", "refused", "words"),
    [
        ("llama", {"quantize": {"scheme": "W8A8"}, "engine": "trtllm"}, "not written in"),
        ("llama", job("FP8_DYNAMIC", overrides=override("re:.*o_proj", "W3A16")), "not written in"),
        ("llama", job("W4A16", {"group_size": -1}), "only in groups"),
        ("llama", job("W4A16", {"group_size": 32}, engine="trtllm"), "groups of 32"),
        ("llama", job("W4A16", include=["embed_tokens"]), "no quantized model.embed_tokens"),
        ("llama", {"kv_cache": {}, "format": "modelopt"}, "beside dense weights"),
        ("gpt_oss", job("NVFP4A16"), "3-D"),
        ("qwen3_moe", job("FP8_DYNAMIC", engine="trtllm"), "fails on modelopt FP8_DYNAMIC experts"),
        ("gemma3", job("FP8_DYNAMIC", include=["re:.*vision_tower.*mlp"]), "all of a tower"),
        (
            "deepseek_v3",
            job("NVFP4A16", engine="sglang", ignore=[r"re:.*\.0\.self_attn\.kv_b_proj"]),
            "if that of any block is",
        ),
    ],
)
def test_what_the_format_cannot_hold_is_refused(program, calibration, model, refused, words):
    assert words in program.refusal(tiny(program, model), refused, calibration)


def test_an_odd_number_of_rows_is_refused_in_int4(program, llama):
    message = program.refusal(llama, job("W4A16", include=["lm_head"], engine="any"))
    assert "pairs of rows, and lm_head has 211" in message


def test_convert_points_to_compress(program, llama):
    source = program.compress(llama, job("NVFP4A16"))
    result = program.run("convert", source, program.fresh_path("out"), "--to", "compressed-tensors")
    assert "shardpress compress" in the_error(result)
