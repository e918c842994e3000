"""A model is run as transformers would run it, whatever its head, or not at all."""

import json

import pytest
import torch
import transformers

import chatglm
import judge
import mixtures
from program import the_error
from tiny_models import (
    decoder_config,
    gpt2_config,
    random_rows,
    random_tensors,
    read_rows,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_json,
    write_model,
    write_rows,
)
from tools import convert_refusal

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}


def eval_refusal(program, model, data, *flags):
    return the_error(program.run("eval", model, "--data", data, *flags))


def assert_only_jobs_without_data_run(program, source, calibration, key):
    assert key in program.refusal(source, "w4a16-gptq", calibration)
    assert key in eval_refusal(program, source, calibration)
    program.compress(source, "fp8")


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (decoder_config("Qwen2"), {"is_causal": False}),
        (gpt2_config(), {"is_causal": False}),
        (decoder_config("Qwen3"), {"use_bidirectional_attention": True}),
        (decoder_config(), {"architectures": ["LlamaBidirectionalModel"]}),
        (decoder_config(), {"per_layer_config": {"1": {"hidden_act": "relu"}}}),
        (mixtures.MIXTURES["ernie4_5_moe"], {"moe_gate_act": "sigmoid"}),
    ],
    ids=lambda each: each.get("model_type", next(iter(each))),
)
def test_other_arithmetic_is_refused(program, calibration, tmp_path, config, settings):
    source = mixtures.write_released(tmp_path / "model", config)
    write_json(source / "config.json", config | settings)
    assert_only_jobs_without_data_run(program, source, calibration, *settings)


def test_an_encoder_is_not_written_as_a_decoder(program, tmp_path):
    source = write_model(tmp_path / "model", decoder_config("Qwen2", is_causal=False))
    assert "is_causal" in convert_refusal(program, source, "trtllm")


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"rope_ratio": 16}, None),
        ({"rope_ratio": 64, "_name_or_path": "THUDM/chatglm2-6b-32k"}, None),
        ({"rope_ratio": 64}, "positions = torch.arange(length) / self.rope_ratio"),
    ],
)
def test_a_ratio_that_divides_positions_is_refused(program, calibration, tmp_path, settings, code):
    source = chatglm.write_chatglm(tmp_path / "model", **settings)
    if code:
        (source / "modeling_chatglm.py").write_text(code)
    assert_only_jobs_without_data_run(program, source, calibration, "rope_ratio")


@pytest.mark.parametrize(
    "config",
    [
        decoder_config(is_causal=True),
        decoder_config(rope_scaling=YARN | {"truncate": None}),
        gpt2_config(num_attention_heads=2),
        mixtures.MIXTURES["ernie4_5_moe"] | {"num_experts_per_tok": 1},
    ],
    ids=["causal", "untruncated-yarn", "heads-by-alias", "experts-by-alias"],
)
def test_rare_spellings_are_honoured(program, tmp_path, config):
    source = mixtures.write_released(tmp_path / "model", config)
    data = write_rows(tmp_path / "ids.jsonl", random_rows([90]))
    judge.assert_logits_match(program, source, data)


@pytest.mark.parametrize(
    ("name", "root", "head"),
    [
        ("LlamaForSequenceClassification", "model.", {"score.weight": (2, 64)}),
        ("Qwen3ForTokenClassification", "model.", {"score.weight": (2, 64), "score.bias": (2,)}),
        (
            "Qwen2ForQuestionAnswering",
            "transformer.",
            {"qa_outputs.weight": (2, 64), "qa_outputs.bias": (2,)},
        ),
        ("MistralModel", "", {}),
    ],
)
def test_any_head_is_calibrated(program, calibration, tmp_path, name, root, head):
    config = decoder_config(name.removesuffix("Model").split("For")[0])
    tensors = random_tensors(config)
    causal = write_checkpoint(tmp_path / "causal", config, tensors)

    def backbone(of):
        return {root + n.removeprefix("model."): t for n, t in of.items() if "lm_head" not in n}

    head = {key: torch.randn(shape) for key, shape in head.items()}
    config |= {"architectures": [name]}
    source = write_checkpoint(tmp_path / "model", config, backbone(tensors) | head)

    output = program.compress(source, "w4a16-gptq", calibration, ranks=2)

    twin = program.compress(causal, "w4a16-gptq", calibration)
    found, expected = read_tensors(output), backbone(read_tensors(twin)) | head
    assert found.keys() == expected.keys()
    assert all(same_bytes(found[key], expected[key]) for key in expected)
    model, loading = getattr(transformers, name).from_pretrained(output, output_loading_info=True)
    assert not any(loading.values()), json.dumps(loading, default=list)
    ids = torch.tensor(read_rows(calibration)[:1])
    with torch.no_grad():
        model(ids)  # This decodes the weights.
        states = model.base_model(ids).last_hidden_state
        assert torch.allclose(states, judge.load(twin).model(ids).last_hidden_state, atol=1e-3)
    assert program.run("verify", output).returncode == 0
    assert "predicts no tokens" in eval_refusal(program, output, calibration)
    assert "predicts no tokens" in eval_refusal(program, twin, calibration, "--reference", source)


def test_a_reward_model_is_not_written_as_a_language_model(program, tmp_path):
    config = decoder_config(architectures=["LlamaForSequenceClassification"])
    source = write_model(tmp_path / "model", config)
    assert "predicts no tokens" in convert_refusal(program, source, "trtllm")
