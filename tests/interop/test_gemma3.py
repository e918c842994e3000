"""Gemma 3's text model gives transformers' logits, and is calibrated on what transformers sees."""

import pytest
import tokenizers
import torch

import judge
from mixtures import EVERY_REFINEMENT
from program import assert_same_checkpoint, report_of, succeeded
from test_gptq import NEAR_TIE, gptq_job, worst_regret
from tiny_models import (
    decoder_config,
    random_rows,
    random_tensors,
    read_json,
    read_rows,
    write_checkpoint,
    write_json,
    write_rows,
)

BASE = decoder_config(
    "Gemma3",
    model_type="gemma3_text",
    num_hidden_layers=3,
    head_dim=32,
    query_pre_attn_scalar=20,
    sliding_window=24,
    tie_word_embeddings=True,
)
LINEAR = {"rope_type": "linear", "factor": 8.0}
RELEASED = BASE | {
    "sliding_window_pattern": 2,
    "rope_theta": 5e4,
    "rope_local_base_freq": 300.0,
    "rope_scaling": LINEAR,
}
CONFIGS = {
    "released": RELEASED,
    "resaved": BASE
    | {
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 5e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "defaults": {key: BASE[key] for key in ("architectures", "model_type", "vocab_size")}
    | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6},
}


def write_gemma(folder, config, dtype=torch.float32):
    """A norm's weight is stored as its gain less 1."""
    tensors = random_tensors(config)
    tensors |= {name: gain - 1 for name, gain in tensors.items() if name.endswith("norm.weight")}
    return write_checkpoint(folder, config, {name: x.to(dtype) for name, x in tensors.items()})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma") / "model", RELEASED)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The long row outruns the window."""
    return write_rows(tmp_path_factory.mktemp("rows") / "ids.jsonl", random_rows([37, 200, 2]))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits(program, data, tmp_path, name):
    judge.assert_logits_match(program, write_gemma(tmp_path / "model", CONFIGS[name]), data, 2)


def test_emulated_logits(emulated, source, data):
    judge.assert_logits_match(emulated, source, data, ranks=2)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_local_base_freq": 5e4},
        {"rope_scaling": None},
        {"sliding_window_pattern": 3},
        {"query_pre_attn_scalar": 32},
    ],
    ids=str,
)
def test_the_model_is_sensitive_to_its_settings(source, data, tmp_path, change):
    """Guards the tests above: overlooking a setting would exceed the tolerance."""
    other = write_gemma(tmp_path / "model", RELEASED | change)
    left, right = (judge.logits(judge.load(each), read_rows(data)) for each in (source, other))
    assert judge.token_errors(torch.cat(left), right).max() > 10 * judge.LOGIT_TOLERANCE


def test_gptq_makes_the_textbooks_choices(program, source, calibration, data):
    job = gptq_job(group_size=32)
    output = program.compress(source, job, calibration, ranks=2)
    assert len(report_of(output)["modules"]) == 3 * 7
    assert worst_regret(source, output, calibration, job) < NEAR_TIE
    judge.assert_logits_match(program, output, data)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_smoothing_folds_into_gains_of_one_plus_w(program, calibration, tmp_path, dtype, bound):
    source = write_gemma(tmp_path / "model", RELEASED, dtype)
    output = program.compress(source, {"smooth": {"method": "smoothquant"}}, calibration)
    assert all(module["smoothing"] for module in report_of(output)["modules"])
    rows = random_rows([60, 9], seed=5)
    before, after = (judge.logits(judge.load(each), rows) for each in (source, output))
    assert judge.token_errors(torch.cat(after), before).max() < bound


def test_every_step_gives_the_same_bytes_on_three_ranks(program, source, calibration):
    flags = ["--set", "quantize.group_size=32"]
    assert_same_checkpoint(
        *(program.compress(source, EVERY_REFINEMENT, calibration, flags, ranks=n) for n in (1, 3))
    )


def test_soft_capping_is_refused_for_calibration_only(program, calibration, tmp_path):
    source = write_gemma(tmp_path / "model", RELEASED | {"attn_logit_softcapping": 30.0})
    assert "attn_logit_softcapping" in program.refusal(source, gptq_job(group_size=32), calibration)
    assert len(report_of(program.compress(source, "fp8"))["modules"]) == 3 * 7


def test_every_window_of_plain_text_has_the_start_token(program, tmp_path):
    source, start = write_gemma(tmp_path / "model", RELEASED), 1
    letters = {chr(ord("a") + i): i + 2 for i in range(26)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"<s>": start} | letters, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", start)]
    )
    tokenizer.save(str(source / "tokenizer.json"))
    text = "".join(chr(ord("a") + each % 26) for each in random_rows([3 * 40 - 1])[0])
    (tmp_path / "text.txt").write_text(text)
    ids = tokenizer.encode(text).ids
    rows = [ids[:40], [start, *ids[40:79]], [start, *ids[80:119]]]
    files = (tmp_path / "text.txt", write_rows(tmp_path / "ids.jsonl", rows))

    found = program.evaluate(source, files[0], "--length", 40)["perplexity"]
    assert found == pytest.approx(judge.scores(judge.load(source), rows)["perplexity"], rel=1e-4)
    flags = ["--set", "calibration.length=40"]
    assert_same_checkpoint(*(program.compress(source, "wanda", each, flags) for each in files))


def test_a_config_that_lacks_a_size_serves_without_data(program, tmp_path):
    source = write_gemma(tmp_path / "model", RELEASED)
    config = read_json(source / "config.json")
    del config["intermediate_size"]
    write_json(source / "config.json", config)
    verdict = succeeded(program.run("verify", program.compress(source, "fp8")))
    assert "not checked against the config" in verdict.stdout
