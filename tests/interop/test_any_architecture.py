"""Models compressed by their tensors' names, without running them, and judged by transformers."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

import judge
from program import report_of, succeeded
from tiny_models import (
    INDEX,
    decoder_config,
    random_tensors,
    read_json,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_json,
)
from tools import convert

TEXT = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
# Each expert has several groups and blocks, or a loader's mistakes with them would not show.
MIXTURE = TEXT | {"num_experts_per_tok": 2, "hidden_size": 256, "moe_intermediate_size": 384}
FAMILIES = {
    "phi3": TEXT,
    "gpt_neox": TEXT,
    "mixtral": MIXTURE | {"num_local_experts": 3},
    "phimoe": MIXTURE | {"num_local_experts": 3},
    "qwen2_moe": MIXTURE | {"num_experts": 3, "shared_expert_intermediate_size": 128},
    "qwen3_moe": MIXTURE | {"num_experts": 3},
    "deepseek_v3": MIXTURE
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 128, "kv_lora_rank": 128},
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER},
}
EXPERTS = "re:.*\\.experts\\."


def model_class(family):
    others = {"llava": AutoModelForImageTextToText, "t5": AutoModelForSeq2SeqLM}
    return others.get(family, AutoModelForCausalLM)


def save_random(folder, family, settings):
    config = AutoConfig.for_model(family, **settings)
    model_class(family).from_config(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family as transformers saves it."""
    folder = tmp_path_factory.mktemp("families")
    torch.manual_seed(0)
    for family, settings in FAMILIES.items():
        save_random(folder / family, family, settings)
    return folder


@torch.no_grad()
def loaded_weights(folder, family, unused=()):
    model, loading = model_class(family).from_pretrained(folder, output_loading_info=True)
    assert set(loading.pop("unexpected_keys")) == set(unused)
    assert not any(loading.values()), loading
    ids = torch.tensor([[1, 2, 3]])
    model(ids, **({"decoder_input_ids": ids} if family == "t5" else {}))
    return dict(model.named_parameters())


def assert_loads_as_decoded(program, output, family, unused=()):
    found = loaded_weights(output, family, unused)
    for name, expected in loaded_weights(convert(program, output, "hf"), family, unused).items():
        assert torch.equal(found[name], expected), name


def quantize(scheme, **settings):
    return {"quantize": {"scheme": scheme}} | settings


def override(match, scheme):
    return {"overrides": [{"match": match, "quantize": {"scheme": scheme}}]}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_only_the_blocks_linear_layers_change(program, saved, family, scheme):
    output = program.compress(saved / family, quantize(scheme, strict=True))

    assert_loads_as_decoded(program, output, family)
    before, after = read_tensors(saved / family), read_tensors(convert(program, output, "hf"))
    fates = report_of(output)["source_tensors"]
    assert sorted(fates["compressed"] + fates["copied"]) == sorted(before)
    for name, tensor in before.items():
        is_layer = tensor.ndim == 2 and ".layers." in name
        is_router = name.endswith(("_gate.weight", ".gate.weight"))
        if is_router:  # vLLM has them as linear layers, under these names.
            assert name.removesuffix(".weight") in judge.quantization_config(output)["ignore"]
        if is_layer and "vision" not in name and not is_router:
            assert name in fates["compressed"]
            assert 0 < (after[name] - tensor).norm() < 0.15 * tensor.norm(), name
        else:
            assert same_bytes(after[name], tensor), name


@pytest.mark.parametrize(
    ("family", "job"),
    [
        ("mixtral", quantize("FP8_DYNAMIC") | override(EXPERTS, "W4A16")),
        ("deepseek_v3", quantize("W8A16") | override(EXPERTS, "FP8_DYNAMIC")),
        ("qwen3_moe", quantize("FP8_DYNAMIC", ignore=[EXPERTS])),
        ("qwen3_moe", quantize("FP8_BLOCK", ignore=[EXPERTS])),
        ("qwen3_moe", quantize("MXFP8A16", ignore=[EXPERTS], engine="transformers")),
        ("qwen3_moe", quantize("FP8_BLOCK", format="fp8", ignore=[EXPERTS])),
        ("qwen3_moe", quantize("FP8_BLOCK", format="fp8")),
        *[("qwen3_moe", quantize(name)) for name in ("W3A16", "W8A16", "W4AFP8")],
        *[("qwen3_moe", quantize(name, engine="transformers")) for name in ("MXFP4A16", "MXFP4")],
        ("llava", quantize("FP8_BLOCK", format="fp8")),
        ("llava", quantize("W4A16", ignore=["re:.*o_proj"]) | override("re:.*mlp", "W8A16")),
        ("llava", quantize("W8A16", include=["re:.*vision.*self_attn"], ignore=["re:lang.*attn"])),
    ],
)
def test_what_is_written_without_a_warning_loads(program, saved, family, job):
    output = program.compress(saved / family, job | {"strict": True})
    assert_loads_as_decoded(program, output, family)
    compressed = report_of(output)["source_tensors"]["compressed"]
    assert any("vision" in name for name in compressed) == ("include" in job)


@pytest.mark.parametrize(
    "job",
    [
        *map(quantize, ["W4A16_ASYM", "W8A8", "W4A8", "FP8_BLOCK", "MXFP8A16", "NVFP4A16"]),
        quantize("W4A16") | override("re:.*layers.1.mlp", "FP8_DYNAMIC"),
    ],
)
def test_experts_that_transformers_gets_wrong_are_announced(program, saved, job):
    source = saved / "qwen3_moe"
    output = program.compress(source, job | {"engine": "any"})
    assert report_of(output)["engines"]["transformers"] in ("fails", "misreads")
    assert "experts" in program.refusal(
        source, job | {"engine": "transformers", "format": "compressed-tensors"}
    )
    program.refusal(source, job | {"strict": True})
    convert(program, output, "hf")
    with pytest.raises((AssertionError, RuntimeError)):
        assert_loads_as_decoded(program, output, "qwen3_moe")


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (quantize("W4A16", ignore=["re:.*experts.1"]), "model.layers.0.block_sparse_moe.experts"),
        (quantize("W4A16") | override("re:.*w2", "W8A16"), "experts.0.w2"),
        (quantize("W4A16", include=["re:.*vision"]), "include"),
        (quantize("W4A16", serve_tp=2), "serve_tp"),
    ],
)
@pytest.mark.parametrize("family", ["mixtral", "phimoe"])
def test_refusals(program, saved, calibration, family, job, named):
    assert named in program.refusal(saved / family, job, calibration)


def test_calibration_of_an_unknown_family_is_refused_with_what_works(program, saved, calibration):
    message = program.refusal(saved / "phimoe", "w4a16-gptq", calibration)
    assert "phimoe" in message and "--job fp8" in message


def test_shared_experts_beside_a_tower_are_not_taken_for_the_mixture(program, saved, tmp_path):
    tower = {"visual.blocks.0.attn.qkv.weight": torch.ones(6, 2)}
    config = read_json(saved / "deepseek_v3" / "config.json")
    source = write_checkpoint(
        tmp_path / "model", config, read_tensors(saved / "deepseek_v3") | tower
    )
    job = quantize("FP8_DYNAMIC", strict=True) | override(EXPERTS, "W4A16")
    assert_loads_as_decoded(program, program.compress(source, job), "deepseek_v3", tower)


def test_siblings_share_a_global_scale_within_one_parent(program, saved):
    source = read_tensors(saved / "deepseek_v3")
    job = quantize("NVFP4A16", engine="vllm")
    written = read_tensors(program.compress(saved / "deepseek_v3", job, ranks=2))
    sets = [[f"model.layers.1.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa")]]
    for expert in range(4):
        sets.append([f"model.layers.1.mlp.experts.{expert}.{n}_proj" for n in ("gate", "up")])
        sets.append([f"model.layers.1.mlp.experts.{expert}.down_proj"])
    for modules in sets:
        largest = max(source[f"{module}.weight"].abs().max() for module in modules)
        for module in modules:
            assert written[f"{module}.weight_global_scale"] == (1 / largest * 2688).float()


@pytest.mark.parametrize("job", ["fp8", "w4a16-gptq"])
def test_tensors_that_the_forward_pass_never_uses(program, calibration, tmp_path, job):
    tensors = random_tensors(decoder_config(num_hidden_layers=3), torch.bfloat16)
    beyond = {name: tensors.pop(name) for name in list(tensors) if ".layers.2." in name}
    tower = {"visual.blocks.0.attn.qkv.weight": torch.ones(6, 2), "odd": torch.tensor([-torch.inf])}
    source = write_checkpoint(tmp_path / "model", decoder_config(), tensors | tower, shards=2)
    save_file(beyond, source / "mtp.safetensors")
    index = read_json(source / INDEX)
    index["weight_map"] |= dict.fromkeys(beyond, "mtp.safetensors")
    write_json(source / INDEX, index)

    output = program.compress(source, job, calibration, ranks=2)

    written, ignore = read_tensors(output), judge.quantization_config(output)["ignore"]
    for name, tensor in (beyond | tower).items():
        assert same_bytes(written[name], tensor)
        assert tensor.ndim != 2 or name.removesuffix(".weight") in ignore
    fates = report_of(output)["source_tensors"]
    assert sorted(fates["compressed"] + fates["copied"]) == sorted(index["weight_map"])
    succeeded(program.run("verify", output))
    included = program.compress(source, quantize("FP8_DYNAMIC", include=["re:.*layers.2"]))
    assert "model.layers.2.mlp.up_proj.weight_scale" in read_tensors(included)


def test_fused_experts_of_an_unknown_family_are_split(program, saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved / "qwen2_moe")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    output = program.compress(tmp_path / "fused", quantize("W4A16"))
    assert "model.layers.0.mlp.experts.2.up_proj.weight_packed" in read_tensors(output)
    assert_loads_as_decoded(program, output, "qwen2_moe")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("falcon", TEXT),
        ("gpt_bigcode", {"vocab_size": 128, "n_embd": 128, "n_layer": 1, "n_head": 2}),
        ("mamba", TEXT | {"time_step_rank": 32}),
        ("t5", {"vocab_size": 128, "d_model": 128, "d_ff": 128, "num_layers": 1, "num_heads": 2}),
    ],
)
def test_families_that_transformers_loads_only_unpacked(program, tmp_path, family, settings):
    source = save_random(tmp_path / "model", family, settings)
    packed = program.compress(source, quantize("W4A16"))
    (warning,) = report_of(packed)["warnings"]
    assert "transformers" in warning and "FP8_DYNAMIC" in warning
    with pytest.raises(AttributeError):
        loaded_weights(packed, family)
    output = program.compress(source, quantize("FP8_DYNAMIC", strict=True))
    assert_loads_as_decoded(program, output, family)
