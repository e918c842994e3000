"""`overrides` give some layers another quantization."""

import pytest
import torch

import judge
from program import assert_same_checkpoint, report_of

MIXED = {
    "quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 64},
    "overrides": [
        {"match": "re:.*mlp", "quantize": {"scheme": "W8A8", "method": "rtn"}},
        {"match": "re:.*down_proj", "quantize": {"scheme": "MXFP4A16"}},
        {"match": "model.layers.1.self_attn.o_proj", "quantize": {"group_size": 32}},
        {"match": "model.layers.0.self_attn.o_proj", "quantize": {"scheme": "W4A16"}},
    ],
    "ignore": ["lm_head", "model.layers.0.mlp.down_proj"],
    "engine": "transformers",
}


def expected_scheme(name):
    if "down_proj" in name:
        return "MXFP4A16"
    return "W8A8" if "mlp" in name else "W4A16"


def test_each_layer_gets_its_last_match(program, llama_bf16, calibration):
    output = program.compress(llama_bf16, MIXED, calibration)

    loaded = judge.load(output)
    torch.testing.assert_close(
        program.weights(output), judge.linear_weights(loaded), rtol=0, atol=0
    )
    modules = {module["name"]: module for module in report_of(output)["modules"]}
    assert len(modules) == 13 and "model.layers.0.mlp.down_proj" not in modules
    for name, module in modules.items():
        assert module["scheme"] == expected_scheme(name)
        assert ("damping" in module) == (module["scheme"] != "W8A8")
        weights = loaded.get_submodule(name).quantization_scheme.weights
        size = 32 if name.endswith(("1.self_attn.o_proj", "down_proj")) else 64
        expected = (8, None) if module["scheme"] == "W8A8" else (4, size)
        assert (weights.num_bits, weights.group_size) == expected

    # vLLM tries a class before the parts of a fused layer, so no group may name one.
    config = judge.quantization_config(output)
    targets = [target for group in config["config_groups"].values() for target in group["targets"]]
    assert sorted(targets) == sorted(modules) and config["format"] == "mixed-precision"

    again = program.compress(llama_bf16, output / "shardpress" / "job.json", calibration, ranks=3)
    assert_same_checkpoint(output, again)


def test_overrides_alone_leave_the_rest_as_it_is(program, llama_bf16):
    job = {"overrides": [{"match": "re:.*mlp", "quantize": {"scheme": "FP8_DYNAMIC"}}]}
    found, source = judge.weights_of(program.compress(llama_bf16, job)), program.weights(llama_bf16)
    for name, weight in found.items():
        assert torch.equal(weight, source[name]) == ("mlp" not in name)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ({"match": "re:.*k_proj", "quantize": {"scheme": "W8A16"}}, ["fuse", "v_proj"]),
        ({"match": "mlp", "quantize": {}}, ["'mlp' matches no linear layer"]),
        ({"match": "re:.*", "quantize": {}}, ["leaves no layer"]),
        ({"match": "re:.*mlp"}, ["overrides[0].quantize", "ignore"]),
        ({"quantize": {}}, ["overrides[0].match"]),
        ({"match": "re:.*mlp", "quantize": {"scheme": "W9"}}, ["one of W4A16"]),
        ({"match": "re:.*mlp", "quantize": {"group_size": 256}}, ["override's", "=128"]),
        ({"match": "re:.*mlp", "quantize": {"method": "gptq"}}, ["needs calibration data"]),
    ],
    ids=["fused", "unused", "all", "empty", "no-match", "scheme", "groups", "data"],
)
def test_mistakes_are_refused(program, llama, override, words):
    message = program.refusal(llama, {"quantize": {}, "overrides": [override]})
    assert all(word in message for word in words), message


def test_an_override_that_a_later_one_hides_is_refused(program, llama):
    overrides = [{"match": "re:.*mlp", "quantize": {"scheme": s}} for s in ("MXFP4", "W8A16")]
    assert "overridden later" in program.refusal(llama, {"overrides": overrides})
