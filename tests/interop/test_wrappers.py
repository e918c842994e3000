"""The language model inside a multimodal one is found, and its towers are carried over."""

import pytest
import torch

import judge
from families import write_family
from family_configs import HEAD, SIGLIP
from program import modules_of
from tiny_models import read_json, read_tensors, write_checkpoint, write_json
from tools import assert_same_tensors

GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}, "engine": "any"}
TOWERS = ("vision", "visual", "projector", "connector")


def only(tensors, words):
    return {name: each for name, each in tensors.items() if any(word in name for word in words)}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "llama4", "mistral3", "smolvlm"])
def test_towers_are_carried_over(program, family, calibration, name):
    job = GPTQ | {"smooth": {"method": "smoothquant"}}
    output = program.compress(family(name), job, calibration, ranks=2)
    before, after = (only(read_tensors(each), TOWERS) for each in (family(name), output))
    assert before
    assert_same_tensors(before, after)


@pytest.mark.parametrize(
    ("name", "key", "prefix", "outer_class"),
    [
        ("qwen3", "text_config", "model.brain.", "UnheardOfForConditionalGeneration"),
        ("gpt_oss", "llm_config", "llm.model.", "UnheardOf_VL_V2"),
        ("qwen3", "language_config", "text.", "UnheardOfForCausalLM"),
    ],
)
def test_an_unknown_wrapper_gives_the_codes_of_its_decoder(
    program, family, calibration, tmp_path, name, key, prefix, outer_class
):
    bare = family(name)
    tensors = {name.replace("model.", prefix): each for name, each in read_tensors(bare).items()}
    tower = {
        "audio_tower.embed_tokens.weight": torch.randn(256, 128),
        "audio_tower.layers.0.self_attn.q_proj.weight": torch.randn(128, 128),
    }
    config = {"model_type": "unheard_of", "architectures": [outer_class]}
    config[key] = read_json(bare / "config.json")
    wrapped = write_checkpoint(tmp_path / "model", config, tensors | tower)

    assert program.evaluate(wrapped, calibration) == program.evaluate(bare, calibration)
    expected = read_tensors(program.compress(bare, GPTQ, calibration))
    assert_same_tensors(
        read_tensors(program.compress(wrapped, GPTQ, calibration)),
        {name.replace("model.", prefix): each for name, each in expected.items()} | tower,
    )


def test_a_decoder_may_leave_out_the_sizes_that_transformers_assumes(
    program, calibration, tmp_path
):
    sizes = {"num_attention_heads": 32, "num_hidden_layers": 32, "head_dim": 4}
    text = HEAD | sizes | {"model_type": "llama"}
    source = write_family(tmp_path / "model", "smolvlm", text_config=text, vision_config=SIGLIP)
    config = read_json(source / "config.json")
    for key in sizes:
        del config["text_config"][key]
    write_json(source / "config.json", config)
    judge.assert_logits_match(program, source, calibration)


def test_an_unknown_decoder_is_refused_by_its_own_type(program, family, calibration, tmp_path):
    config = read_json(family("smolvlm") / "config.json")
    config["text_config"]["model_type"] = "unheard_of"
    source = write_checkpoint(tmp_path / "model", config, read_tensors(family("smolvlm")))
    message = program.refusal(source, GPTQ, calibration)
    assert "text_config.model_type" in message and "'unheard_of'" in message
    assert modules_of(program.compress(source, "fp8", flags=["--engine", "any"]))
