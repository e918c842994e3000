"""Mixtures as they are released: fused or not, in block FP8, and with a prediction layer."""

import pytest
import torch

import judge
import mixtures
from mixtures import DEEPSEEK, EXPERTS, GPTQ, MIXTURES, QWEN3_MOE, STATIC
from program import assert_same_checkpoint, report_of, succeeded
from test_quantized_sources import NATIVE_FP8, assert_same_model
from tiny_models import read_tensors, same_bytes, write_checkpoint
from tools import assert_same_tensors

NEAREST = {"quantize": {"scheme": "W4A16", "group_size": 16}}
BEYOND = "model.layers.2."
INCLUDE = {"include": [r"re:model\.layers\.2\.(self_attn|mlp)\..*_proj"]}


@pytest.mark.parametrize("job", [GPTQ, NEAREST], ids=["calibrated", "without-data"])
@pytest.mark.parametrize("name", MIXTURES)
def test_fused_experts_give_the_bytes_of_separate_ones(program, calibration, tmp_path, name, job):
    separate = mixtures.write_released(tmp_path / "separate", MIXTURES[name], torch.bfloat16)
    fused = mixtures.write_fused(tmp_path / "fused", MIXTURES[name], torch.bfloat16, shards=2)

    output = program.compress(fused, job, calibration, ranks=2 if job is GPTQ else 1)

    assert_same_checkpoint(output, program.compress(separate, job, calibration))
    packed = {name for name in read_tensors(output) if name.endswith(".weight_packed")}
    assert packed == {f"{n}.weight_packed" for n in mixtures.linear_only(read_tensors(separate))}


def test_ignored_fused_experts_stay_fused(program, tmp_path):
    """It is the only form in which transformers loads dense experts beside packed layers."""
    source = mixtures.write_fused(tmp_path / "model", QWEN3_MOE)
    output = program.compress(source, NEAREST | {"ignore": [EXPERTS]})
    before, after = (
        {name: tensor for name, tensor in read_tensors(each).items() if mixtures.is_expert(name)}
        for each in (source, output)
    )
    assert len(before) == 4
    assert_same_tensors(before, after)
    judge.load(output)


def test_block_fp8_calibrates_as_its_decoded_twin(program, calibration, tmp_path):
    # Several blocks of scales, the last of them partial.
    config = DEEPSEEK | {"hidden_size": 192, "moe_intermediate_size": 144}
    decoded = mixtures.released_tensors(config, torch.bfloat16)
    stored, generator = dict(decoded), torch.Generator().manual_seed(0)
    for name, weight in mixtures.linear_only(decoded).items():
        rows, columns = weight.shape
        scales = (1 + torch.rand(-(-rows // 128), -(-columns // 128), generator=generator)) / 700
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
        decoded[f"{name}.weight"] = (codes.float() * spread).bfloat16()
    quantized = config | {"quantization_config": NATIVE_FP8}
    source = write_checkpoint(tmp_path / "fp8", quantized, stored, shards=3)
    twin = write_checkpoint(tmp_path / "decoded", config, decoded)
    assert_same_model(
        program.compress(source, GPTQ, calibration, ranks=2),
        program.compress(twin, GPTQ, calibration),
    )


@pytest.fixture(scope="module")
def predicting(tmp_path_factory):
    """A third block that the config does not count. Calibration cannot run it without `hnorm`."""
    tensors = mixtures.released_tensors(DEEPSEEK | {"num_hidden_layers": 3}, torch.bfloat16)
    tensors[f"{BEYOND}eh_proj.weight"] = torch.linspace(-1, 1, 64 * 128).view(64, 128).bfloat16()
    tensors[f"{BEYOND}enorm.weight"] = torch.ones(64, dtype=torch.bfloat16)
    config = DEEPSEEK | {"num_nextn_predict_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("mtp") / "model", config, tensors, shards=2)


def tensors_of(folder, beyond):
    return {n: t for n, t in read_tensors(folder).items() if n.startswith(BEYOND) == beyond}


def test_a_prediction_layer_is_carried_over_or_rounded(program, predicting, calibration):
    carried = program.compress(predicting, GPTQ, calibration)
    assert_same_tensors(tensors_of(carried, True), tensors_of(predicting, True))
    assert tensors_of(predicting, True).keys() <= {*report_of(carried)["source_tensors"]["copied"]}

    included = program.compress(predicting, GPTQ | INCLUDE, calibration, ranks=2)

    rounded = program.compress(predicting, NEAREST | INCLUDE)
    assert f"{BEYOND}mlp.experts.8.down_proj.weight_packed" in read_tensors(included)
    assert_same_tensors(tensors_of(included, True), tensors_of(rounded, True))
    assert_same_tensors(tensors_of(included, False), tensors_of(carried, False))
    solved = "model.layers.1.mlp.experts.8.down_proj.weight_packed"
    assert not same_bytes(read_tensors(included)[solved], read_tensors(rounded)[solved])
    succeeded(program.run("verify", included))


def test_a_prediction_layer_cannot_have_input_scales(program, predicting, calibration):
    assert "include" in program.refusal(predicting, STATIC | INCLUDE, calibration)


def test_a_strict_job_rounds_a_prediction_layer_only_if_told_to(program, predicting, calibration):
    job = {"quantize": {"scheme": "FP8_DYNAMIC", "method": "gptq"}, "strict": True} | INCLUDE
    assert "strict" in program.refusal(predicting, job, calibration)
    told = {"overrides": [{"match": INCLUDE["include"][0], "quantize": {"method": "rtn"}}]}
    output = program.compress(predicting, job | told, calibration)
    assert not any(module["fallback"] for module in report_of(output)["modules"])


@pytest.mark.parametrize("pattern", ["re:.*mlp.experts.*", "re:.*mlp.experts$"])
def test_fused_experts_are_ignored_by_their_stored_names(program, tmp_path, pattern):
    source = mixtures.write_fused(tmp_path / "model", MIXTURES["mixtral"])
    output = program.compress(source, NEAREST | {"ignore": [pattern]})
    fused = {name for name in read_tensors(source) if mixtures.is_expert(name)}
    assert {name for name in read_tensors(output) if mixtures.is_expert(name)} == fused
