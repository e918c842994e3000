"""`eval` gives transformers' scores, for dense and compressed checkpoints."""

from pydoc_data.topics import topics

import pytest
import torch
from compressed_tensors.quantization import disable_quantization
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import judge
import peer
from program import succeeded, the_error
from textbook import SCHEMES
from tiny_models import (
    WIDE_LLAMA,
    decoder_config,
    gpt2_config,
    random_rows,
    random_tensors,
    read_rows,
    write_checkpoint,
    write_model,
    write_rows,
)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8_CACHE = {"kv_cache": {"scheme": "FP8"}}


def assert_scores(ours, theirs, tolerance=1e-5):
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=tolerance)


@pytest.fixture(scope="module")
def short_rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("eval") / "ids.jsonl", random_rows([4] * 40))


def test_scores_against_a_reference(program, llama, tmp_path):
    noise = random_tensors(WIDE_LLAMA, seed=7)
    tensors = {
        name: 0.97 * t + 0.03 * noise[name] for name, t in random_tensors(WIDE_LLAMA).items()
    }
    model = write_checkpoint(tmp_path / "model", WIDE_LLAMA, tensors)
    rows = random_rows([640, 2, 77, 300, 19])
    data = write_rows(tmp_path / "ids.jsonl", rows)
    expected = judge.scores(judge.load(model), rows, judge.load(llama))
    assert 0.2 < expected["top1_agreement"] < 0.95

    alone = program.evaluate(model, data, "--reference", llama)

    assert_scores(alone, expected)
    assert program.evaluate(model, data, "--reference", llama, ranks=3) == alone


def test_a_model_agrees_with_itself(program, llama, calibration):
    result = program.evaluate(llama, calibration, "--reference", llama)
    assert (result["kl"], result["top1_agreement"]) == (0, 1)
    assert result["perplexity"] == result["reference_perplexity"]


def test_the_reference_may_have_another_architecture(program, llama, calibration, tmp_path):
    model = write_model(tmp_path / "model", gpt2_config(n_layer=3))
    expected = judge.scores(judge.load(model), read_rows(calibration), judge.load(llama))
    assert_scores(program.evaluate(model, calibration, "--reference", llama, ranks=2), expected)


def windows(data, length):
    """Each row is cut up on its own; a last window of one token predicts nothing."""
    return [row[i : i + length] for row in read_rows(data) for i in range(0, len(row) - 1, length)]


def test_samples_and_length_take_the_start_of_the_data(program, llama, calibration):
    rows = windows(calibration, 50)[:4]
    result = program.evaluate(llama, calibration, "--samples", 4, "--length", 50)
    assert_scores(result, judge.scores(judge.load(llama), rows))
    assert "kl" not in result


def test_the_default_length_is_the_context_if_that_is_short(program, calibration, tmp_path):
    model = write_model(tmp_path / "model", gpt2_config(n_positions=40))
    rows = windows(calibration, 40)
    assert_scores(program.evaluate(model, calibration), judge.scores(judge.load(model), rows))
    assert "40" in the_error(program.run("eval", model, "--data", calibration, "--length", 41))


def test_plain_output_is_printed_once(program, llama, calibration):
    result = succeeded(program.run("eval", llama, "--data", calibration, ranks=2))
    assert result.stdout.lower().count("perplexity") == 1


def test_a_reference_with_another_vocabulary_is_refused(program, llama, calibration, tmp_path):
    other = write_model(tmp_path / "model", decoder_config(vocab_size=300))
    message = the_error(program.run("eval", llama, "--data", calibration, "--reference", other))
    assert "vocabulary" in message


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16"])
def test_compressed_weights(program, llama_bf16, calibration, scheme):
    model = program.compress(llama_bf16, {"quantize": {"scheme": scheme}})
    expected = judge.scores(judge.load(model), read_rows(calibration), judge.load(llama_bf16))
    assert_scores(program.evaluate(model, calibration, "--reference", llama_bf16), expected, 1e-4)


def assert_quantizes_as_transformers(program, folder, data, ranks=1):
    """A value that rounding noise carries over a tie spoils the rest of its row, so rows are
    short and some tokens may differ. Leaving out any one kind of quantization spoils them all."""
    model, rows = judge.load(folder), read_rows(data)
    ours = program.logits(folder, data, ranks)

    def matching_tokens():
        errors = judge.token_errors(ours, judge.logits(model, rows))
        return (errors < judge.LOGIT_TOLERANCE).double().mean().item()

    config, matching = judge.quantization_config(folder), matching_tokens()
    print(f"matching tokens {matching:.2f}")
    # In INT8 a token's largest value is always a tie when negative: it scales to -127.5.
    assert matching >= (0.1 if config["format"] == "int-quantized" else 0.75)

    quantizers = ["self_attn"] if config["kv_cache_scheme"] else []
    if any(group.get("input_activations") for group in config["config_groups"].values()):
        quantizers.append("mlp.down_proj")
    for name in quantizers:
        module = model.model.layers[-1].get_submodule(name)
        disable_quantization(module)
        assert matching_tokens() == 0, f"the test would not notice if {name} were left out"
        module.quantization_enabled = True


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"quantize": {"scheme": "W8A8"}}, id="W8A8"),
        pytest.param({"quantize": {"scheme": "FP8_DYNAMIC"}}, id="FP8_DYNAMIC"),
        pytest.param({"quantize": {"scheme": "FP8"}}, id="FP8"),
        pytest.param({"quantize": {"scheme": "FP8"}} | FP8_CACHE, id="FP8-cache"),
        pytest.param({"quantize": {"scheme": "W4A16"}} | FP8_CACHE, id="W4A16-cache"),
        pytest.param(FP8_CACHE, id="cache-only"),
        pytest.param({"quantize": {"scheme": "W8A8"}, "ignore": ["re:.*self_attn"]}, id="ignore"),
    ],
)
def test_activations_and_cache_are_quantized(program, llama_bf16, short_rows, tmp_path, job):
    # So few different tokens leave static scales small enough for evaluation to saturate them.
    data = write_rows(tmp_path / "ids.jsonl", random_rows([12], seed=5) * 11)
    model = program.compress(llama_bf16, job, data)
    assert_quantizes_as_transformers(program, model, short_rows)


def test_quantized_scores_are_equal_on_three_ranks(program, llama, calibration):
    model = program.compress(llama, "fp8-static", calibration)
    alone = program.evaluate(model, calibration, "--reference", llama)
    assert program.evaluate(model, calibration, "--reference", llama, ranks=3) == alone
    expected = judge.scores(judge.load(model), read_rows(calibration), judge.load(llama))
    assert_scores(alone, expected, tolerance=0.03)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_checkpoints_of_llm_compressor(program, llama_bf16, short_rows, tmp_path, scheme):
    static = scheme == "FP8"
    rows = random_rows([40, 40]) if static else None
    model = peer.quantize(llama_bf16, tmp_path / "model", scheme, rows, kv_cache=static)
    torch.testing.assert_close(program.weights(model), judge.weights_of(model), rtol=0, atol=0)
    if "A16" in scheme:
        judge.assert_logits_match(program, model, short_rows)
    else:
        assert_quantizes_as_transformers(program, model, short_rows, ranks=2 if static else 1)


def test_perplexity_of_a_real_model(program, tmp_path):
    try:
        folder = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:  # The client's errors for a missing network share no base class.
        pytest.skip(f"{REAL_MODEL} cannot be fetched: {error}")
    text = topics["exceptions"] + topics["objects"]
    data = tmp_path / "text.txt"
    data.write_text(text)
    ids = AutoTokenizer.from_pretrained(folder)(text).input_ids
    expected = judge.scores(judge.load(folder), [ids[:192], ids[192:384]])

    result = program.evaluate(REAL_MODEL, data, "--samples", 2, "--length", 192, ranks=2)

    print(f"perplexity {result['perplexity']} against {expected['perplexity']}")
    assert_scores(result, expected, tolerance=1e-3)
