"""A rotation changes every weight that meets the residual stream, and no logit."""

import pytest
import torch

import judge
from families import slow_but, write_family
from family_configs import CONFIGS, SIGLIP, TEXT
from interruptions import Job
from prediction_layers import LAYERS
from program import assert_same_checkpoint, succeeded
from test_prediction_layers import seen_by_last_layer
from tiny_models import (
    decoder_config,
    gpt2_config,
    random_rows,
    random_tensors,
    read_json,
    read_tensors,
    write_checkpoint,
    write_model,
)

ROTATE = {"rotate": {}, "engine": "any"}
GPTQ = ROTATE | {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}}
ROWS = random_rows([90, 40])
SANDWICH = "scales each feature of a sublayer's output"
REFUSED = {
    "gemma4_unified": SANDWICH,
    "gemma4": "embed_tokens_per_layer",
    "gemma": SANDWICH,
    "muse_glimmer": SANDWICH,
    "olmo": SANDWICH,
    "qwen4_exp": "cannot be rotated",
}
TURNED = [name for name in CONFIGS if not name.startswith(tuple(REFUSED))]
QUICK = ("llama", "qwen3_5_text", "deepseek_v3", "deepseek_v4", "gpt_oss", "nemotron_h+latent")


def assert_same_logits(source, output):
    expected, found = (judge.logits(judge.load(each), ROWS) for each in (source, output))
    assert judge.token_errors(torch.cat(found), expected).max() < judge.LOGIT_TOLERANCE


def table_of(folder):
    return judge.load(folder).get_input_embeddings().weight.data


@pytest.mark.parametrize("name", slow_but(TURNED, (*QUICK, "phi3", "granitemoehybrid")))
def test_the_logits_stay(program, family, name):
    output = program.compress(family(name), ROTATE)
    assert_same_logits(family(name), output)
    before, after = table_of(family(name)), table_of(output)
    torch.testing.assert_close(after @ after.T, before @ before.T, atol=1e-5, rtol=1e-4)
    assert torch.cosine_similarity(before, after).abs().mean() < 0.2


@pytest.mark.parametrize(
    "name", [name for name in CONFIGS if name not in TURNED and "+" not in name]
)
def test_other_families_are_refused_by_name(program, family, name):
    message = program.refusal(family(name), ROTATE)
    assert "model cannot be rotated" in message and name.split("_")[0] in message
    assert next(why for start, why in REFUSED.items() if name.startswith(start)) in message


def test_a_layer_norm_is_refused(program, tmp_path):
    assert "LayerNorm" in program.refusal(write_model(tmp_path / "model", gpt2_config()), ROTATE)


def test_a_tensor_that_may_read_the_stream_is_refused(program, tmp_path):
    config = decoder_config()
    tensors = random_tensors(config) | {"value_head.weight": torch.ones(1, 64)}
    source = write_checkpoint(tmp_path / "model", config, tensors)
    assert "'value_head.weight'" in program.refusal(source, ROTATE)


@pytest.mark.parametrize("name", ["modules.json", "adapter_config.json", "kv_cache_scale.json"])
def test_a_file_that_it_would_make_wrong_is_refused(program, tmp_path, name):
    source = write_model(tmp_path / "model", decoder_config())
    (source / name).write_text("[]" if name == "modules.json" else "{}")
    assert f"{name}: describes a part" in program.refusal(source, ROTATE)


# A prime, an odd multiple, and more than one block of the rotation.
@pytest.mark.parametrize(("hidden", "head"), [(67, 10), (576, 24), (2100, 16)])
def test_any_hidden_size(program, tmp_path, hidden, head):
    config = decoder_config("Qwen3", hidden_size=hidden, head_dim=head, attention_bias=True)
    source = write_model(tmp_path / "model", config)
    output = program.compress(source, ROTATE)
    assert_same_logits(source, output)
    assert_same_checkpoint(output, program.compress(source, ROTATE, ranks=3))


def test_outliers_are_spread_in_the_stream_and_in_the_value_heads(program, tmp_path):
    config = decoder_config()
    tensors = random_tensors(config)
    tensors["model.embed_tokens.weight"][:, 5] *= 100
    tensors["model.layers.0.self_attn.v_proj.weight"][3] *= 100
    output = program.compress(write_checkpoint(tmp_path / "model", config, tensors), ROTATE)
    rotated = read_tensors(output)
    features = rotated["model.embed_tokens.weight"].norm(dim=0)
    values = rotated["model.layers.0.self_attn.v_proj.weight"][:16].norm(dim=1)
    for norms in (features, values):
        assert norms.max() < 1.2 * norms.min()
    assert (rotated["model.layers.1.input_layernorm.weight"] == 1).all()


def test_the_summary_says_what_it_costs(program, tmp_path):
    source = write_model(tmp_path / "model", decoder_config(tie_word_embeddings=True))
    result = succeeded(program.try_compress(source, tmp_path / "output", ROTATE))
    said = " ".join((result.stdout + result.stderr).split())
    assert "adapters" in said and "no longer tied" in said
    assert read_json(tmp_path / "output" / "config.json")["tie_word_embeddings"] is False
    assert_same_logits(source, tmp_path / "output")


def test_the_seed_chooses_the_rotation(program, llama):
    first, second = (program.compress(llama, {"rotate": {"seed": seed}}) for seed in (1, 2))
    assert not torch.allclose(table_of(first), table_of(second), atol=0.1)


def patches(frames=2):
    return {
        "pixel_values": torch.randn(16, 3 * frames * 4),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }


def picture(*batch):
    return {"pixel_values": torch.randn(*batch, 3, 8, 8)}


# For each wrapper, the tokens that its image takes, and the image.
IMAGES = {
    "glm5_next": (4, patches()),
    "kimi_k25": (4, patches(1) | {"pixel_values": torch.randn(16, 3, 2, 2)}),
    "llama4": (4, picture(1)),
    "minimax_m3_vl": (4, patches() | {"pixel_values": torch.randn(16, 3 * 2 * 14 * 14)}),
    "mistral3": (4, picture(1) | {"image_sizes": torch.tensor([[8, 8]])}),
    "qwen2_5_vl": (4, patches()),
    "qwen3_5": (4, patches()),
    "qwen3_5_moe": (4, patches()),
    "qwen3_vl": (4, patches()),
    "qwen3_vl_moe": (4, patches()),
    "smolvlm": (4, picture(1, 1)),
    "step3p7": (1, picture(1)),
}


@torch.no_grad()
def logits_with_image(folder, count, image):
    model = judge.load(folder)
    model.config.image_token_id = 250
    ids = torch.tensor([[5, 6, *[250] * count, 7, 8, 9]])
    if "image_grid_thw" in image:
        image = image | {"mm_token_type_ids": (ids == 250).int()}
    return model(input_ids=ids, use_cache=False, **image).logits[0]


@pytest.mark.parametrize("name", slow_but(IMAGES, ("qwen3_vl", "smolvlm")))
def test_an_image_gives_the_same_logits(program, family, name):
    output = program.compress(family(name), ROTATE)
    expected, found = (logits_with_image(each, *IMAGES[name]) for each in (family(name), output))
    assert judge.token_errors(found, [expected]).max() < judge.LOGIT_TOLERANCE


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_so_does_one_in_other_wrappers_of_a_llama(program, tmp_path, monkeypatch, name):
    tower = SIGLIP | ({"model_type": "clip_vision_model"} if name == "llava" else {})
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": tower}
    monkeypatch.setitem(CONFIGS, name, config | {"pad_token_id": 0})
    source = write_family(tmp_path / "model", name)
    image = (16, picture(1)) if name == "llava" else IMAGES["smolvlm"]
    output = program.compress(source, ROTATE)
    expected, found = (logits_with_image(each, *image) for each in (source, output))
    assert judge.token_errors(found, [expected]).max() < judge.LOGIT_TOLERANCE


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_next", "deepseek_v4+released+window"])
def test_a_prediction_layer_is_rotated_with_the_model(program, tmp_path, name):
    """The layer is a copy of a block, so that block's attention must see the same in both."""
    layer = LAYERS[name]
    made = write_family(tmp_path / "made", f"{name}+mtp")
    tensors = read_tensors(made)
    # The rotation is exact only where the shared final norm has even gains.
    tensors[next(key for key in ("model.norm.weight", "norm.weight") if key in tensors)].fill_(0.7)
    source = write_checkpoint(tmp_path / "model", read_json(made / "config.json"), tensors)
    seen = []
    for folder in (source, program.compress(source, ROTATE)):
        own = read_tensors(folder)
        main = {k: v for k, v in own.items() if not k.startswith(layer.stem or layer.prefix)}
        bare = write_checkpoint(program.fresh_path("bare"), read_json(folder / "config.json"), main)
        inputs = seen_by_last_layer(judge.load(bare), own, layer, ROWS[1])
        seen.append(inputs @ inputs.T)
        for key, tensor in own.items():
            twin = key.replace(layer.prefix, f"model.layers.{layer.block}.")
            assert twin not in own or torch.equal(tensor, own[twin])
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe+fused"])
def test_one_job_gives_what_two_do(program, family, calibration, name):
    together = program.compress(family(name), GPTQ, calibration, ranks=2)
    rotated = program.compress(family(name), ROTATE)
    plain = {key: value for key, value in GPTQ.items() if key != "rotate"}
    expected = program.weights(program.compress(rotated, plain, calibration))
    found = program.weights(together)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in found)


def test_a_quantized_source_is_decoded_first(program, llama_bf16):
    source = program.compress(llama_bf16, {"quantize": {"scheme": "W8A16"}})
    scores = judge.scores(judge.load(program.compress(source, ROTATE)), ROWS, judge.load(source))
    assert scores["kl"] < 2e-3


@pytest.mark.parametrize("keys", [ROTATE, GPTQ], ids=["alone", "with GPTQ"])
def test_it_resumes(program, build, llama, calibration, keys):
    job = Job(program, build, llama, keys | {"max_shard_size": "400KB"}, calibration)
    job.kill_at_shard(3)
    job.finish(job.unbroken(), ranks=2)
