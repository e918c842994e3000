"""Paddle's layout and FastDeploy's quantization. In test_frameworks.py, Paddle judges them."""

import pickle
import zlib

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from formats import as_plain, assert_same_tensors, convert, refusal
from interruptions import Job
from mixtures import ERNIE, released_tensors
from paddle_layout import (
    CONFIG,
    as_paddle,
    block_fp8,
    from_numpy,
    interleave,
    read_shards,
    to_numpy,
    weight_only,
)
from program import assert_same_checkpoint, report_of, succeeded
from tiny_models import INDEX, read_json, write_checkpoint, write_json, write_model

EARLY = "format_options.names=early"
TYPES = {
    "weight_only_int8": lambda weight: weight_only(weight, 8),
    "weight_only_int4": lambda weight: weight_only(weight, 4),
    "fp8": block_fp8,
}


@pytest.fixture(scope="module")
def tensors():
    values = released_tensors(CONFIG, torch.bfloat16)
    values["model.layers.0.mlp.down_proj.weight"][3] = 0
    values["model.layers.1.mlp.gate.weight"] = torch.rand(4, 64)
    return values


@pytest.fixture(scope="module")
def source(tensors, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("ernie") / "model", CONFIG, tensors)
    (folder / "tokenizer.model").write_text("Carried over.")
    return folder


def write_paddle(folder, *ranks):
    folder.mkdir()
    write_json(folder / "config.json", CONFIG | {"dtype": "bfloat16"})
    for rank, own in enumerate(ranks):
        inner = folder / f"rank{rank}" if len(ranks) > 1 else folder
        inner.mkdir(exist_ok=True)
        arrays = to_numpy({name: tensor.contiguous() for name, tensor in own.items()})
        save_file(arrays, inner / "model.safetensors", {"format": "np"})
    return folder


def settings(*entries):
    return [word for entry in entries for word in ("--set", entry)]


def test_the_reference_gives_the_known_vectors():
    k, n = torch.arange(128)[:, None], torch.arange(16)
    assert zlib.crc32(interleave((3 * k + 5 * n) % 255 + 1, 8).numpy()) == 0x9793E16A
    assert zlib.crc32(interleave((3 * k + 5 * n + k // 8) % 15 + 1, 4).numpy()) == 0x24A79207


def test_floats_go_there_and_back(program, source, tensors):
    shards = convert(program, source, "paddle", "--max-shard-size", "100KB", ranks=2)
    assert_same_tensors(read_shards(shards), as_paddle(tensors))
    assert read_json(shards / INDEX)["weight_map"].keys() == as_paddle(tensors).keys()
    single = convert(program, shards, "pdparams")
    arrays = pickle.loads((single / "model_state.pdparams").read_bytes())
    del arrays["StructuredToParameterName@@"]
    assert_same_tensors(from_numpy(arrays), as_paddle(tensors))
    assert_same_tensors(as_plain(program, single), tensors)
    assert_same_checkpoint(program.compress(single, "fp8"), program.compress(source, "fp8"))


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_numpys_pickles_are_read(program, tmp_path, protocol):
    large = np.random.default_rng(0).standard_normal((600, 700), np.float32)
    arrays = {"large": large, "by column": np.asfortranarray(large[:3, :5]), "one": np.array(7)}
    cut = {"cut@@.0": large[0, :2], "cut@@.1": large[0, 2:6]}
    joins = {"UnpackBigParamInfor@@": {"cut": {"OriginShape": (2, 3), "slices": list(cut)}}}
    path = tmp_path / "a.pdparams"
    path.write_bytes(pickle.dumps(arrays | cut | joins, protocol))
    assert_same_tensors(
        as_plain(program, path), from_numpy(arrays | {"cut": large[0, :6].reshape(2, 3)})
    )
    path.write_bytes(path.read_bytes()[:5000])
    assert "is truncated" in refusal(program, path, "hf")


@pytest.mark.parametrize(("ranks", "whole_experts"), [(2, True), (4, False)])
def test_rank_folders_are_merged(program, tensors, tmp_path, ranks, whole_experts):
    def share(name, tensor, rank):
        if ".experts." in name and whole_experts:
            return tensor if int(name.split(".")[5]) // 2 == rank else None
        if ".k_proj" in name or ".v_proj" in name:
            return tensor.chunk(2)[rank * 2 // ranks]
        if any(part in name for part in ("_proj", "embed_tokens", "lm_head")):
            return tensor.chunk(ranks, int(".o_proj" in name or ".down_proj" in name))[rank]
        return tensor

    shares = [{n: share(n, t, rank) for n, t in tensors.items()} for rank in range(ranks)]
    parts = [as_paddle({n: t for n, t in own.items() if t is not None}) for own in shares]
    folder = write_paddle(tmp_path / "model", *parts)
    assert_same_tensors(as_plain(program, folder), tensors)
    (folder / f"rank{ranks - 1}").rename(folder / "rank9")
    assert f"rank{ranks - 1}: is missing" in refusal(program, folder, "hf")
    (folder / "rank9").rename(tmp_path / "elsewhere")
    assert "config.json" in refusal(program, folder, "hf")


@pytest.mark.parametrize(
    ("recipe", "dense", "experts", "names"),
    [
        ("paddle-int8", "weight_only_int8", "weight_only_int8", "early"),
        ("paddle-int4", "weight_only_int4", "weight_only_int4", "later"),
        ("paddle-fp8", "fp8", "fp8", "later"),
        ("paddle-int8-fp8", "weight_only_int8", "fp8", "early"),
        ("paddle-int8-int4", "weight_only_int8", "weight_only_int4", "later"),
    ],
)
def test_codes_scales_names_and_config(
    program, source, tensors, tmp_path, recipe, dense, experts, names
):
    expected, decoded = as_paddle(tensors), as_paddle(tensors)
    for name in [name for name in expected if name.endswith("_proj.weight")]:
        kind = experts if ".experts." in name else dense
        codes, scales, decoded[name] = TYPES[kind](expected.pop(name))
        module = name.removesuffix(".weight")
        if names == "early":
            expected |= {f"{name}.quant_weight": codes, f"{name}.quant_scale": scales}
        else:
            codes, scales = (codes.T, scales.T) if kind == "fp8" else (codes, scales)
            expected |= {f"{module}.quant_weight": codes, f"{module}.weight_scale": scales}

    # The names that FastDeploy 2 loads are the default.
    flags = settings("max_shard_size=50KB", *[EARLY] * (names == "early"))
    output = program.compress(source, recipe, flags=flags, ranks=3)
    assert_same_tensors(read_shards(output), expected)
    assert (output / "tokenizer.model").read_text() == "Carried over."
    config = read_json(output / "config.json")
    fields = {"quant_type": dense, "moe_quant_type": experts, "use_ep": True, "is_mtp": False}
    assert (
        fields | {"act_dtype": "bfloat16", "cachekv_dtype": "bfloat16"}
    ).items() <= config.items()
    later = {
        "paddle-int4": "wint4",
        "paddle-fp8": "block_wise_fp8",
        "paddle-int8-int4": "mix_quant",
    }
    assert config.get("quantization_config", {}).get("quantization") == later.get(recipe)
    assert_same_tensors(as_paddle(as_plain(program, output)), decoded)
    succeeded(program.run("verify", output))

    other = write_paddle(tmp_path / "model", as_paddle(tensors))
    (other / "tokenizer.model").write_text("Carried over.")
    assert_same_checkpoint(program.compress(other, recipe, flags=flags), output)


def test_the_scripts_other_choices(program, tensors, tmp_path):
    paddle = as_paddle(tensors)
    draft = "ernie.mtp_block.0.mlp.up_gate_proj.weight"
    paddle[draft] = paddle["ernie.layers.0.mlp.up_gate_proj.weight"].flip(0)
    older = {
        name: torch.stack(tensor.chunk(2, 1), 2).flatten(1) if "up_gate" in name else tensor
        for name, tensor in paddle.items()
    }
    source = write_paddle(tmp_path / "model", older)
    assert draft in read_shards(program.compress(source, "paddle-int8"))
    options = '{"interleaved_gate": true, "draft_type": "mtp", "use_ep": false}'
    flags = settings(f"format_options={options}", EARLY, "dtype=float16", "format=pdparams")
    output = program.compress(source, "paddle-int8", flags=flags)
    found = pickle.loads((output / "model_state.pdparams").read_bytes())
    assert np.array_equal(found[f"{draft}.quant_weight"], weight_only(paddle[draft].half(), 8)[0])
    assert found["ernie.layers.1.mlp.gate.weight"].dtype == np.float32
    fields = {"is_mtp": True, "use_ep": False, "act_dtype": "float16", "dtype": "float16"}
    assert fields.items() <= read_json(output / "config.json").items()


def test_w4a8_is_repacked(program, source, tensors, tmp_path):
    paddle, packed, inputs, weights = as_paddle(tensors), {}, {}, {}
    for name in [name for name in paddle if ".experts." in name]:
        fields = torch.randint(16, paddle[name].shape, dtype=torch.uint8)
        paddle[name] = (fields[0::2] | fields[1::2] << 4).view(torch.int8)
        module = name.removesuffix(".weight")
        packed[module] = interleave(fields, 4, w4a8=True)
        inputs[f"{module}.activation_quanter"] = 4.0
        weights[f"{module}.weight_quanter"] = [127 * 112 * (i + 1) for i in range(fields.shape[1])]
    calibrated = write_paddle(tmp_path / "model", paddle)
    write_json(calibrated / "act_scales.json", inputs)
    assert "weight_scales.json" in program.refusal(calibrated, "paddle-w4a8")
    write_json(calibrated / "weight_scales.json", weights)

    output = program.compress(calibrated, "paddle-w4a8", flags=settings(EARLY), ranks=2)
    early = read_shards(output)
    later = read_shards(program.compress(calibrated, "paddle-w4a8"))
    for module, codes in packed.items():
        for found in (
            early[f"{module}.weight"],
            early[f"{module}.weight.quant_weight"],
            later[f"{module}.quant_weight"],
        ):
            assert torch.equal(found, codes)
        assert later[f"{module}.activation_scale"] == 0.25
        assert later[f"{module}.weight_scale"][:2].tolist() == [4, 8]
    assert read_json(output / "config.json")["moe_quant_type"] == "w4a8"
    assert read_json(output / "act_scales.json") == inputs

    assert "paddle-w4a8" in refusal(program, calibrated, "hf")
    assert "cannot be decoded" in refusal(program, output, "hf")
    for model, recipe in [
        (calibrated, "fp8"),
        (calibrated, "paddle-int8"),
        (source, "paddle-w4a8"),
    ]:
        assert "calibrated for w4a8" in program.refusal(model, recipe)


def test_it_resumes_plans_and_has_the_same_bytes_beside_a_gpu(program, emulated, build, source):
    job = Job(program, build, source, "paddle-int8-fp8", flags=settings("max_shard_size=50KB"))
    job.kill_at_shard(3)
    job.finish(emulated.compress(source, *job.arguments), ranks=2)
    report = report_of(job.output)
    assert report["resumed"]["files"] == 2
    plan = succeeded(program.run("plan", source, "--job", "paddle-int8-fp8", "--json")).stdout
    assert f'"output_bytes": {sum(t.nbytes for t in read_shards(job.output).values())},' in plan


def test_what_it_cannot_hold_or_decode_is_refused(
    program, source, tensors, llama, calibration, tmp_path
):
    narrow = write_model(tmp_path / "narrow", ERNIE)
    broken = tensors | {
        "model.layers.1.self_attn.v_proj.weight": torch.full((32, 64), torch.inf).bfloat16()
    }
    one_layer = 'overrides=[{"match": "re:.*o_proj", "quantize": {"scheme": "W4A16"}}]'
    for model, entries, message in [
        (llama, [], "ERNIE 4.5 only"),
        (narrow, [], "multiples of 64 and 16"),
        (
            write_checkpoint(tmp_path / "broken", CONFIG, broken),
            [],
            "v_proj.weight' holds infinity",
        ),
        (source, ["quantize.method=gptq"], "only rounded"),
        (source, ["quantize.scheme=NVFP4A16"], "no place for NVFP4A16"),
        (source, [one_layer], "one type for the experts"),
    ]:
        assert message in program.refusal(model, "paddle-int8", calibration, settings(*entries))
    output = program.compress(source, "paddle-int8")
    write_json(output / "config.json", read_json(output / "config.json") | {"weight_order": None})
    assert "GPU-specific byte order" in refusal(program, output, "hf")


def test_float_layers_are_regrouped_only_for_the_loader_that_does_not(program, tensors, tmp_path):
    paddle = as_paddle(tensors)
    name = "ernie.layers.0.mlp.up_gate_proj.weight"
    older = torch.stack(paddle[name].chunk(2, 1), 2).flatten(1)
    source = write_paddle(tmp_path / "model", paddle | {name: older})
    flags = settings("format_options.interleaved_gate=true", 'ignore=["re:.*layers.0.mlp.*"]')
    assert "stay floats" in program.refusal(source, "paddle-int8", flags=flags)
    early = program.compress(source, "paddle-int8", flags=[*flags, *settings(EARLY)])
    assert torch.equal(read_shards(early)[name], older)
    assert any("stay floats" in warning for warning in report_of(early)["warnings"])
    option = ["--option", "interleaved_gate=true"]
    later = convert(program, source, "paddle", *option)
    assert torch.equal(read_shards(later)[name], paddle[name])
    assert "names=early" in refusal(program, source, "paddle", *option, "--option", "names=early")
    folders = write_paddle(tmp_path / "ranks", paddle, paddle)
    assert "cannot be regrouped" in program.refusal(folders, "paddle-int8", flags=flags)


def test_floats_that_stay_transposed_are_cast_and_checked(program, tensors, tmp_path):
    paddle = as_paddle(tensors)
    source = write_paddle(tmp_path / "model", paddle)
    spared = ("mlp.gate.weight", "e_score_correction_bias")
    assert_same_tensors(
        read_shards(convert(program, source, "paddle", "--dtype", "float16")),
        {name: t if name.endswith(spared) else t.half() for name, t in paddle.items()},
    )
    router = "ernie.layers.1.mlp.gate.weight"
    broken = write_paddle(tmp_path / "broken", paddle | {router: paddle[router] * torch.nan})
    assert "gate.weight' holds NaN" in program.refusal(broken, "paddle-int8")
