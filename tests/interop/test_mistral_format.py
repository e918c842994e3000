"""Mistral's own format. transformers must compute of it what mistral-inference does."""

import sys
import types

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Mistral4ForCausalLM

import judge
from makers import ANY_ENGINE, assert_compresses_as, import_peer
from program import assert_same_checkpoint, succeeded
from tiny_models import VOCABULARY, read_rows, read_tensors, write_json
from tools import assert_same_tensors, convert, convert_refusal, inspect

PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "head_dim": 32,
    "hidden_dim": 96,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-3,
    "vocab_size": VOCABULARY,
    "rope_theta": 500.0,
}
VISION = {
    "hidden_size": 32,
    "num_channels": 3,
    "image_size": 32,
    "patch_size": 4,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "rope_theta": 100.0,
    "image_token_id": 10,
    "adapter_bias": False,
    "spatial_merge_size": 2,
    "add_pre_mm_projector_layer_norm": True,
    "mm_projector_id": "patch_merge",
}
YARN = {"factor": 16, "original_max_position_embeddings": 32, "beta": 8, "alpha": 2}
LONG = {"llama_4_scaling": {"beta": 0.25, "original_max_position_embeddings": 32}}
ROW = list(range(20, 60))


def attention(query, key, value, _mask):
    """Stands in for the GPU kernel of xformers. Only the tower has heads of 16, and no order."""
    heads = (each.transpose(1, 2) for each in (query, key, value))
    causal = query.shape[-1] != 16
    output = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal)
    return output.transpose(1, 2).contiguous()


@pytest.fixture(scope="module")
def library():
    kernels = types.ModuleType("xformers")
    kernels.memory_efficient_attention = attention
    mask = type("Mask", (), {"from_seqlens": staticmethod(lambda _: None)})
    kernels.AttentionBias = kernels.BlockDiagonalMask = kernels.BlockDiagonalCausalMask = mask
    kernels.BlockDiagonalCausalWithOffsetPaddedKeysMask = mask
    with pytest.MonkeyPatch.context() as patch:
        for name in ("", ".ops", ".ops.fmha", ".ops.fmha.attn_bias"):
            patch.setitem(sys.modules, f"xformers{name}", kernels)
        return import_peer("mistral_inference.transformer")


def random_model(library, params=PARAMS):
    torch.manual_seed(0)
    model = library.Transformer(library.TransformerArgs.from_dict(params | {"max_batch_size": 1}))
    for parameter in model.requires_grad_(False).parameters():
        noise = torch.randn(parameter.shape)
        is_norm = parameter.dim() == 1
        parameter.copy_((0.4 * noise).exp() if is_norm else noise / noise[0].numel() ** 0.5)
    return model


def write_native(folder, params, tensors, shards=1):
    folder.mkdir()
    write_json(folder / "params.json", params)
    if shards == 1:
        save_file(dict(tensors), folder / "consolidated.safetensors")
        return folder
    places = {}
    for shard in range(shards):
        file = f"consolidated-{shard + 1:05}-of-{shards:05}.safetensors"
        own = dict(list(tensors.items())[shard::shards])
        save_file(own, folder / file)
        places |= dict.fromkeys(own, file)
    write_json(folder / "consolidated.safetensors.index.json", {"weight_map": places})
    return folder


@pytest.mark.parametrize(
    "more", [{}, {"moe": {"num_experts": 3, "num_experts_per_tok": 2}}], ids=["dense", "mixtral"]
)
def test_a_model_computes_what_it_does_in_mistrals_library(
    program, library, calibration, tmp_path, more
):
    model = random_model(library, PARAMS | more)
    source = write_native(tmp_path / "native", PARAMS | more, model.state_dict(), shards=2)
    twin = convert(program, source, "hf", ranks=2)
    assert sorted(file.name for file in twin.glob("*.*")) == ["config.json", "model.safetensors"]
    expected = model(torch.tensor(ROW), [len(ROW)])
    torch.testing.assert_close(judge.logits(judge.load(twin), [ROW])[0], expected)

    def native(tokens, **_):
        return types.SimpleNamespace(logits=model(tokens[0], [tokens.shape[1]])[None])

    scores = judge.scores(native, read_rows(calibration))
    assert program.evaluate(source, calibration)["perplexity"] == pytest.approx(
        scores["perplexity"], rel=1e-4
    )
    job = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}}
    assert_compresses_as(program, source, twin, job, calibration)
    succeeded(program.run("diff", source, twin))
    succeeded(program.run("plan", source, "--job", "fp8"))


def test_a_model_with_a_tower_sees_what_it_does_in_mistrals_library(program, library, tmp_path):
    params = PARAMS | {"vision_encoder": VISION}
    model = random_model(library, params)
    source = write_native(tmp_path / "native", params, model.state_dict())
    twin, loading = AutoModelForImageTextToText.from_pretrained(
        convert(program, source, "hf"), output_loading_info=True
    )
    assert not any(loading.values()), loading
    image, tokens = torch.randn(3, 16, 24), torch.tensor([1, *[10] * 6, *ROW])
    found = twin(tokens[None], pixel_values=image[None], image_sizes=torch.tensor([[16, 24]]))
    expected = model(tokens, [len(tokens)], images=[image])
    # The projector's norm has the language model's epsilon in transformers, and 1e-5 here.
    torch.testing.assert_close(found.logits[0], expected, atol=2e-3, rtol=0)
    program.compress(source, "fp8", flags=ANY_ENGINE)


def config_for(program, folder, params):
    source = write_native(folder, PARAMS | params, {"norm.weight": torch.ones(64).bfloat16()})
    return AutoConfig.from_pretrained(convert(program, source, "hf"))


def test_the_settings_of_long_contexts_are_translated(program, tmp_path):
    config = config_for(program, tmp_path / "yarn", LONG | {"yarn": YARN | {"apply_scale": False}})
    assert config.model_type == "ministral3"
    assert config.rope_parameters == {
        "rope_type": "yarn",
        "rope_theta": 500,
        "factor": 16,
        "original_max_position_embeddings": 32,
        "beta_fast": 8,
        "beta_slow": 2,
        "attention_factor": 1,
        "llama_4_scaling_beta": 0.25,
    }
    config = config_for(program, tmp_path / "windows", {"sliding_window": [None, 8], "n_layers": 4})
    assert (config.model_type, config.sliding_window) == ("ministral", 8)
    assert config.layer_types == ["full_attention", "sliding_attention"] * 2
    assert config_for(program, tmp_path / "plain", {}).sliding_window is None


def test_latent_attention_and_shared_experts_are_mistral_4(program, tmp_path):
    """The names are those of vLLM's loader."""
    params = PARAMS | LONG | {"yarn": YARN, "n_kv_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16}
    params |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16}
    params["moe"] = {"num_experts": 2, "num_experts_per_tok": 1, "num_shared_experts": 1}
    params["moe"] |= {"expert_hidden_dim": 16, "first_k_dense_replace": 1}
    attention_shapes = {"wq_a": (24, 64), "q_a_norm": (24,), "wq_b": (128, 24), "wo": (64, 64)}
    attention_shapes |= {"wkv_a_with_mqa": (24, 64), "kv_a_norm": (16,), "wkv_b": (160, 16)}
    shapes = {"tok_embeddings": (VOCABULARY, 64), "output": (VOCABULARY, 64), "norm": (64,)}
    for block in ("layers.0", "layers.1"):
        shapes |= {f"{block}.attention.{name}": shape for name, shape in attention_shapes.items()}
        shapes |= {f"{block}.attention_norm": (64,), f"{block}.ffn_norm": (64,)}
    shapes["layers.1.gate"] = (2, 64)
    widths = {"0.feed_forward": 96, "1.experts.0": 16, "1.experts.1": 16, "1.shared_experts": 16}
    for mlp, width in widths.items():
        shapes |= {f"layers.{mlp}.w{i}": (64, width) if i == 2 else (width, 64) for i in (1, 2, 3)}
    tensors = {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}

    output = convert(program, write_native(tmp_path / "native", params, tensors), "hf")
    config = AutoConfig.from_pretrained(output)
    assert config.model_type == "mistral4"
    model, loading = Mistral4ForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(loading.values()), loading
    block = model.model.layers[1]
    both = torch.cat([tensors[f"layers.1.experts.1.{name}.weight"] for name in ("w1", "w3")])
    assert torch.equal(block.mlp.experts.gate_up_proj[1], both)
    assert torch.equal(block.self_attn.q_b_proj.weight, tensors["layers.1.attention.wq_b.weight"])


def quantize_fp8(tensors, scale_shape, names=("qscale_weight", "qscale_act")):
    """Returns FP8 tensors with these scales, and what they decode to, both in Mistral's order."""
    stored, decoded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if not name.startswith("layers") or weight.dim() != 2:
            continue
        scales = (1 + torch.rand(scale_shape(*weight.shape))) / 500
        spread = scales.view(1, 1) if scales.dim() == 0 else scales
        for axis in (0, 1):
            spread = spread.repeat_interleave(weight.shape[axis] // spread.shape[axis], axis)
        stored[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        decoded[name] = stored[name].float() * spread
        module = name.removesuffix("weight")
        stored |= dict(zip((module + n for n in names), (scales, torch.tensor(0.1)), strict=False))
    return stored, decoded


FP8 = {"qformat_weight": "fp8_e4m3"}
BLOCKS = {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK", "block_size_in": 32}
BY_ROW = {"num_bits": 8, "type": "float", "strategy": "channel"}
COMPRESSED = {
    "quant_method": "compressed_tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {"fp8": {"targets": [r"re:model\.layers\."], "weights": BY_ROW}},
    "ignore": ["lm_head"],
}


@pytest.mark.parametrize(
    ("settings", "scale_shape", "names"),
    [
        (FP8, lambda *_: (), ("qscale_weight", "qscale_act")),
        (FP8 | {"qscheme_act": "NO_SCALES"}, lambda rows, _: (rows, 1), ("qscale_weight",)),
        (
            FP8 | BLOCKS | {"block_size_out": 32},
            lambda n, k: (n // 32, k // 32),
            ("qscale_weight",),
        ),
        (COMPRESSED, lambda rows, _: (rows, 1), ("weight_scale",)),
    ],
    ids=["by tensor", "by row", "by block", "compressed-tensors"],
)
def test_scales_move_with_their_rows(program, library, tmp_path, settings, scale_shape, names):
    params = PARAMS | {"vision_encoder": VISION}
    stored, decoded = quantize_fp8(random_model(library, params).state_dict(), scale_shape, names)
    stored["layers.0.attention.k_fake_quantizer.qscale_act"] = torch.tensor(1.0)
    source = write_native(tmp_path / "fp8", params | {"quantization": settings}, stored)
    twin = write_native(tmp_path / "decoded", params, decoded)
    assert_same_checkpoint(convert(program, source, "hf"), convert(program, twin, "hf"))
    assert "can only decompress" in convert_refusal(program, source, "compressed-tensors")


def test_blocks_that_cut_a_head_are_refused(program, library, tmp_path):
    tensors = random_model(library).state_dict()
    stored, _ = quantize_fp8(tensors, lambda n, k: (n // 16, k // 32), ("qscale_weight",))
    params = PARAMS | {"quantization": FP8 | BLOCKS | {"block_size_out": 16}}
    source = write_native(tmp_path / "fp8", params, stored)
    assert "cannot be put in Hugging Face's order" in convert_refusal(program, source, "hf")


def test_a_hugging_face_copy_comes_first_unless_the_file_is_named(program, library, tmp_path):
    source = write_native(tmp_path / "both", PARAMS, random_model(library).state_dict())
    twin = convert(program, source, "hf")
    (source / "config.json").write_bytes((twin / "config.json").read_bytes())
    save_file({"only": torch.ones(2)}, source / "model.safetensors")
    assert inspect(program, source)["weights"] == 2
    named = convert(program, source / "consolidated.safetensors", "hf")
    assert_same_tensors(read_tensors(named), read_tensors(twin))


@pytest.mark.parametrize(
    ("params", "name", "cause"),
    [
        ({"model_type": "mamba"}, "norm.weight", "params.json: 'model_type' is 'mamba'"),
        ({"dsa": {"topk": 2}}, "norm.weight", "params.json: 'dsa' is set"),
        ({"rope_theta": None}, "norm.weight", "params.json: 'rope_theta' is missing"),
        ({"quantization": {"qformat_weight": "int4"}}, "norm.weight", "qformat_weight' is 'int4'"),
        ({}, "layers.0.mixer.weight", "'layers.0.mixer.weight' is no part of the model"),
        ({}, "layers.0.attention.wq.weight", "has 40 rows"),
    ],
    ids=["mamba", "sparse attention", "no base", "int4", "unknown tensor", "no whole heads"],
)
def test_what_cannot_be_translated_is_refused(program, tmp_path, params, name, cause):
    source = write_native(tmp_path / "native", PARAMS | params, {name: torch.ones(40)})
    assert cause in convert_refusal(program, source, "hf")


def test_an_unknown_key_is_announced(program, tmp_path):
    source = write_native(tmp_path / "native", PARAMS | {"new": 1}, {"norm.weight": torch.ones(4)})
    assert "are left out: new" in succeeded(program.run("inspect", source)).stderr
