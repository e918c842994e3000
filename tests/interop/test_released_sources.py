"""gpt-oss, DeepSeek-V4, Kimi and static FP8 as they are released. transformers is the judge."""

import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import judge
import mixtures
from makers import ANY_ENGINE, assert_compresses_as, assert_decodes_to
from program import modules_of, succeeded
from tiny_models import (
    WIDE_LLAMA,
    decoder_config,
    linear_names,
    random_tensors,
    read_json,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_json,
)
from tools import assert_same_tensors, convert, convert_refusal, inspect

FP8 = {"quantize": {"scheme": "FP8_DYNAMIC"}}
MXFP4 = {"quantize": {"scheme": "MXFP4A16"}}


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def random_fp8(shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def dequantized(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


GPT_OSS = decoder_config(
    "GptOss",
    model_type="gpt_oss",
    head_dim=16,
    num_local_experts=3,
    num_experts_per_tok=2,
    sliding_window=8,
)
EXPERTS = "model.layers.1.mlp.experts"


def write_gpt_oss(folder, edit=None):
    stored = random_tensors(GPT_OSS, torch.bfloat16)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = random_bytes((experts, outputs, inputs // 32, 16))
        stored[f"{name}_scales"] = random_bytes((experts, outputs, inputs // 32), 118, 123)
    if edit:
        edit(stored)
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    description = {"quant_method": "mxfp4", "modules_to_not_convert": [*dense, "lm_head"]}
    return write_checkpoint(folder, GPT_OSS | {"quantization_config": description}, stored, 2)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    source = write_gpt_oss(folder / "mxfp4")
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.bfloat16
    )
    decoded = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    return source, write_checkpoint(folder / "decoded", GPT_OSS, decoded)


def test_gpt_oss_runs_as_its_twin(program, gpt_oss, calibration):
    source, twin = gpt_oss
    assert program.evaluate(source, calibration, ranks=2) == program.evaluate(twin, calibration)
    job = {"quantize": {"scheme": "W4A16", "group_size": 32, "method": "gptq"}}
    ours, theirs = (program.compress(each, job, calibration, ANY_ENGINE) for each in gpt_oss)
    assert_same_tensors(read_tensors(ours), read_tensors(theirs))


def test_gpt_oss_decodes_as_in_transformers(program, gpt_oss):
    source, twin = gpt_oss
    judge.load(assert_decodes_to(program, source, twin, ranks=2))
    found = inspect(program, source)
    assert found["bytes"] == sum(tensor.nbytes for tensor in read_tensors(source).values())
    assert found["schemes"]["mxfp4, groups of 32"]["bits_per_weight"] == 4.25
    succeeded(program.run("plan", source, "--job", "fp8", *ANY_ENGINE))


@pytest.mark.parametrize(
    "job",
    [FP8, FP8 | {"ignore": [mixtures.EXPERTS]}, {"prune": {"method": "magnitude"}}],
    ids=["all", "dense experts", "pruned"],
)
def test_gpt_oss_compresses_as_its_twin(program, gpt_oss, job):
    assert_compresses_as(program, *gpt_oss, job)


def test_the_codes_of_gpt_oss_pass_through(program, gpt_oss):
    before = read_tensors(gpt_oss[0])
    output = program.compress(gpt_oss[0], MXFP4, flags=ANY_ENGINE)
    after = read_tensors(output)
    for part, stored in {"weight_packed": "blocks", "weight_scale": "scales"}.items():
        both = before[f"{EXPERTS}.gate_up_proj_{stored}"][2].flatten(1)
        assert same_bytes(after[f"{EXPERTS}.2.gate_proj.{part}"], both[0::2].contiguous())
        assert same_bytes(after[f"{EXPERTS}.2.up_proj.{part}"], both[1::2].contiguous())
    passed = {name for name, module in modules_of(output).items() if "passed_through" in module}
    assert passed == {name for name in modules_of(output) if ".experts." in name}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda stored: stored.pop(f"{EXPERTS}.down_proj_scales"), "has no tensor"),
        (lambda stored: stored[f"{EXPERTS}.down_proj_scales"].fill_(255), "NaN or infinity"),
        (lambda stored: stored.pop(f"{EXPERTS}.down_proj_blocks"), "down_proj_scales"),
        (lambda stored: stored[f"{EXPERTS}.down_proj_blocks"].resize_(3, 64, 48), "MXFP4 is U8"),
    ],
    ids=["no scales", "damaged scales", "no blocks", "flat blocks"],
)
def test_a_damaged_gpt_oss_is_refused(program, tmp_path, edit, cause):
    assert cause in convert_refusal(program, write_gpt_oss(tmp_path / "model", edit), "hf")


V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 1, "num_attention_heads": 2}
V4_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
V4_FP8 |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
V4_EXPERT = "layers.0.ffn.experts.1.w2"


def write_v4(folder, experts="fp4", scale_type=torch.float8_e8m0fnu, edit=None):
    """A block with the names of the release. Some tensors that are not scales end in `scale`."""
    decoded = {
        "embed.weight": torch.randn(16, 256).bfloat16(),
        "head.weight": torch.randn(16, 256).bfloat16(),
        "layers.0.hc_attn_scale": torch.randn(3),
        "layers.0.ffn.gate.weight": torch.randn(2, 256).bfloat16(),
        "layers.0.ffn.gate.scale": torch.randn(2).bfloat16(),
        "layers.0.ffn.gate.tid2eid": torch.randint(2, (16, 2)),
    }
    stored = dict(decoded)
    shapes = {"attn.wq_a": (128, 256), "attn.wkv": (128, 256), "attn.wo_b": (256, 384)}
    for expert in ("experts.0", "experts.1", "shared_experts"):
        shapes |= {f"ffn.{expert}.w{i}": (256, 128) if i == 2 else (128, 256) for i in (1, 2, 3)}
    for module, (rows, columns) in shapes.items():
        if experts == "fp4" and ".experts." in module:
            codes = random_bytes((rows, columns // 2)).view(torch.int8)
            scales = random_bytes((rows, columns // 32), 118, 123)
        else:
            codes = random_fp8((rows, columns))
            scales = random_bytes((rows // 128, columns // 128), 112, 118)
        scales = scales.view(torch.float8_e8m0fnu).to(scale_type)
        stored |= {f"layers.0.{module}.weight": codes, f"layers.0.{module}.scale": scales}
        decoded[f"layers.0.{module}.weight"] = dequantized(codes, scales)
    if edit:
        edit(stored)
    config = V4 | {"expert_dtype": experts, "quantization_config": V4_FP8}
    return (
        write_checkpoint(folder / "released", config, stored, shards=2),
        write_checkpoint(folder / "decoded", V4, decoded),
    )


def test_deepseek_v4_runs_from_its_codes(program, family, calibration, tmp_path):
    decoded = read_tensors(family("deepseek_v4+released"))
    stored = dict(decoded)
    for name in [name for name in decoded if re.search(r"\.(w[123]|wq_.|wkv|wo_.)\.weight", name)]:
        rows, columns = decoded[name].shape
        if ".experts." in name:
            codes = random_bytes((rows, columns // 2)).view(torch.int8)
            scales = random_bytes((rows, columns // 32), 120, 123)
        elif "compressor" in name:
            continue
        else:
            codes = random_fp8((rows, columns))
            scales = random_bytes((-(-rows // 128), -(-columns // 128)), 115, 118)
        scales = scales.view(torch.float8_e8m0fnu)
        stored |= {name: codes, name.replace(".weight", ".scale"): scales}
        decoded[name] = dequantized(codes, scales).float()
    config = read_json(family("deepseek_v4+released") / "config.json")
    released = config | {"expert_dtype": "fp4", "quantization_config": V4_FP8}
    source = write_checkpoint(tmp_path / "released", released, stored, shards=2)
    twin = write_checkpoint(tmp_path / "decoded", config, decoded)
    job = {"quantize": {"scheme": "W4A16", "group_size": 32, "method": "gptq"}}
    ours, theirs = (program.compress(each, job, calibration, ANY_ENGINE) for each in (source, twin))
    assert_same_tensors(read_tensors(ours), read_tensors(theirs))


@pytest.mark.parametrize("experts", ["fp4", "fp8"])
@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.float32], ids=["e8m0", "f32"])
def test_deepseek_v4_decodes_as_in_transformers(program, tmp_path, experts, scale_type):
    source, twin = write_v4(tmp_path, experts, scale_type)
    assert_decodes_to(program, source, twin)
    assert_compresses_as(program, source, twin, {"quantize": {"scheme": "W4A16"}})


def test_both_kinds_of_codes_of_deepseek_v4_pass_through(program, tmp_path):
    source, twin = write_v4(tmp_path)
    job = {"quantize": {"scheme": "FP8_BLOCK"}, "overrides": [{"match": mixtures.EXPERTS} | MXFP4]}
    output = program.compress(source, job, flags=ANY_ENGINE, ranks=2)
    before, after = read_tensors(source), read_tensors(output)
    for stored, part in {"weight": "weight_packed", "scale": "weight_scale"}.items():
        expected = before[f"{V4_EXPERT}.{stored}"].view(torch.uint8)
        assert same_bytes(after[f"{V4_EXPERT}.{part}"], expected)
    assert same_bytes(after["layers.0.attn.wo_b.weight"], before["layers.0.attn.wo_b.weight"])
    succeeded(program.run("diff", output, twin))
    assert "expert_dtype" not in read_json(output / "config.json")


def test_native_fp8_says_that_the_experts_are_no_longer_fp4(program, tmp_path):
    job = {"quantize": {"scheme": "FP8_BLOCK"}, "format": "fp8"}
    output = program.compress(write_v4(tmp_path)[0], job, flags=ANY_ENGINE)
    assert read_json(output / "config.json")["expert_dtype"] == "fp8"


def test_what_deepseek_v4_cannot_mean_is_refused(program, tmp_path):
    source, _ = write_v4(tmp_path / "type", "nvfp4")
    assert "'expert_dtype' is 'nvfp4'" in convert_refusal(program, source, "hf")
    name = f"{V4_EXPERT}.scale"
    source, _ = write_v4(tmp_path / "odd", "fp4", torch.float32, lambda each: each[name].mul_(3))
    assert "powers of two" in convert_refusal(program, source, "hf")
    source, _ = write_v4(tmp_path / "none", edit=lambda each: each.pop(name))
    assert f"'{V4_EXPERT}.weight' is part of a compressed" in convert_refusal(program, source, "hf")


STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def test_one_scale_for_each_tensor_as_in_ministral_3(program, calibration, tmp_path):
    stored = random_tensors(WIDE_LLAMA, torch.bfloat16)
    for name in linear_names(stored):
        stored[f"{name}.weight"] = random_fp8(stored[f"{name}.weight"].shape)
        stored[f"{name}.weight_scale_inv"] = ((1 + torch.rand(())) / 2000).bfloat16()
        stored[f"{name}.activation_scale"] = torch.tensor(0.05).bfloat16()
    config = WIDE_LLAMA | {"quantization_config": STATIC_FP8}
    source = write_checkpoint(tmp_path / "fp8", config, stored)
    decoded = AutoModelForCausalLM.from_pretrained(source).state_dict()
    twin = write_checkpoint(tmp_path / "decoded", WIDE_LLAMA, decoded)
    assert_decodes_to(program, source, twin)
    # Inputs are rounded to FP8, which changes the result a little.
    assert 0 < program.evaluate(source, calibration, "--reference", twin)["kl"] < 0.1

    output = program.compress(source, {"quantize": {"scheme": "FP8"}}, calibration, ranks=2)
    for name, module in modules_of(output).items():
        assert ("passed_through" in module) == name.endswith(("o_proj", "down_proj"))


def test_one_scale_for_each_fused_expert_as_in_mistral_4(program, tmp_path):
    decoded = {"norm.weight": torch.ones(8).bfloat16()}
    stored = dict(decoded)
    for key, shape in {"gate_up_proj": (3, 32, 48), "down_proj": (3, 48, 16)}.items():
        name = f"{EXPERTS}.{key}"
        stored |= {name: random_fp8(shape), f"{name}_scale_inv": torch.rand(3, 1, 1)}
        stored[f"{name}_activation_scale"] = torch.rand(3)
        decoded[name] = dequantized(stored[name], stored[f"{name}_scale_inv"])
    config = {"model_type": "mistral4"}
    assert_decodes_to(
        program,
        write_checkpoint(tmp_path / "fp8", config | {"quantization_config": STATIC_FP8}, stored),
        write_checkpoint(tmp_path / "decoded", config, decoded),
    )


KIMI_TEXT = mixtures.DEEPSEEK | {"moe_intermediate_size": 32}
KIMI_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": KIMI_WEIGHTS}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
}


def kimi_tensors():
    """The stored and the decoded ones. `ignore` leaves out the dense MLP, as some releases do."""
    decoded = mixtures.released_tensors(KIMI_TEXT, torch.bfloat16)
    stored = dict(decoded)
    for name in filter(mixtures.is_expert, mixtures.linear_only(decoded)):
        rows, columns = stored.pop(f"{name}.weight").shape
        codes = torch.randint(-8, 8, (rows, columns), dtype=torch.int8)
        scales = ((1 + torch.rand(rows, columns // 32)) / 64).bfloat16()
        stored[f"{name}.weight_packed"] = pack_to_int32(codes, 4).contiguous()
        stored[f"{name}.weight_scale"] = scales
        stored[f"{name}.weight_shape"] = torch.tensor([rows, columns], dtype=torch.int32)
        decoded[f"{name}.weight"] = codes * scales.repeat_interleave(32, 1)
    return stored, decoded


def test_kimi_is_evaluated_and_its_codes_pass_through(program, calibration, tmp_path):
    stored, decoded = kimi_tensors()
    config = KIMI_TEXT | {"quantization_config": KIMI_INT4}
    source = write_checkpoint(tmp_path / "int4", config, stored, shards=2)
    twin = write_checkpoint(tmp_path / "decoded", KIMI_TEXT, decoded)
    assert program.evaluate(source, calibration) == program.evaluate(twin, calibration)
    job = {"quantize": {"scheme": "W4A16", "group_size": 32, "method": "gptq"}}
    job["ignore"] = ["re:.*self_attn", "re:.*shared_experts"]
    after = read_tensors(program.compress(source, job, calibration, ANY_ENGINE, ranks=2))
    parts = [name for name in stored if name.endswith(("weight_packed", "weight_scale"))]
    assert parts and all(same_bytes(after[name], stored[name]) for name in parts)


def test_a_description_inside_text_config_is_read_and_dropped(program, tmp_path):
    def write(name, tensors, text):
        wrapped = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
        return write_checkpoint(tmp_path / name, {"model_type": "wrapper"} | text, wrapped)

    stored, decoded = kimi_tensors()
    source = write("int4", stored, {"text_config": KIMI_TEXT | {"quantization_config": KIMI_INT4}})
    twin = write("decoded", decoded, {"text_config": KIMI_TEXT})
    assert_decodes_to(program, source, twin)
    assert_compresses_as(program, source, twin, FP8)


def test_a_description_under_its_older_key_is_read_and_dropped(program, llama_bf16):
    source = program.compress(llama_bf16, {"quantize": {"scheme": "W8A8"}})
    twin = convert(program, source, "hf")
    config = read_json(source / "config.json")
    config["compression_config"] = config.pop("quantization_config")
    write_json(source / "config.json", config)
    assert_decodes_to(program, source, twin)
