"""GPTQ makes the choices of the textbook algorithm, and survives bad statistics."""

import pytest
import torch

import judge
from program import assert_same_checkpoint, report_of
from textbook import SCHEMES, gptq_regret, minmax_grid
from tiny_models import (
    WIDE_LLAMA,
    gpt2_config,
    random_rows,
    random_tensors,
    read_rows,
    write_checkpoint,
    write_model,
    write_rows,
)

# How close to a rounding tie, in grid steps, float32 may round the other way.
NEAR_TIE = 1e-3
FIRST_QUERY = "model.layers.0.self_attn.q_proj"


def gptq_job(scheme="W4A16", inputs="compressed", **settings):
    groups = {"group_size": 64} if "A16" in scheme else {}
    return {
        "calibration": {"inputs": inputs},
        "quantize": {"scheme": scheme, "method": "gptq"} | groups | settings,
    }


def worst_regret(source, output, data, job, dtype=torch.float32):
    """Judges `output` as the result of `job`."""
    dense, chosen = judge.weights_of(source), judge.weights_of(output)
    seen = judge.activations(source, chosen, read_rows(data), job["calibration"]["inputs"])
    settings = job["quantize"]
    options = {key: settings[key] for key in ("damping", "order") if key in settings}
    regrets = []
    for name, weight in dense.items():
        grid = minmax_grid(dense, name, settings["scheme"], settings.get("group_size"), dtype)
        regrets.append(gptq_regret(weight, seen[name], grid, chosen[name], **options).flatten())
    regret = torch.cat(regrets)
    print(f"{regret.count_nonzero()} of {len(regret)} codes differ, regret {regret.max():.1e}")
    return regret.max().item()


@pytest.mark.parametrize("order", ["activation", "natural"])
@pytest.mark.parametrize("inputs", ["compressed", "block", "dense"])
def test_inputs_and_orders(program, llama, calibration, inputs, order):
    job = gptq_job(inputs=inputs, order=order)
    output = program.compress(llama, job, calibration, ranks=2 if order == "natural" else 1)
    assert worst_regret(llama, output, calibration, job) < NEAR_TIE


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes(program, llama, calibration, scheme):
    job = gptq_job(scheme, damping=0.05)
    output = program.compress(llama, job, calibration)
    assert worst_regret(llama, output, calibration, job) < NEAR_TIE
    for module in report_of(output)["modules"]:
        assert module["damping"] == pytest.approx(0.05)
        assert module["fallback"] is None
        assert not module["underdetermined"]


def test_bfloat16_runs_on_the_weights_that_will_be_decoded(program, llama_bf16, calibration):
    job = gptq_job()
    output = program.compress(llama_bf16, job, calibration)
    # Quotients and decoded values near 8 are each rounded by up to 1/32 of a step.
    assert worst_regret(llama_bf16, output, calibration, job, torch.bfloat16) < 0.1


def test_gpt2(program, calibration, tmp_path):
    source, job = write_model(tmp_path / "model", gpt2_config()), gptq_job()
    output = program.compress(source, job, calibration, ranks=2)
    assert worst_regret(source, output, calibration, job) < NEAR_TIE


def test_the_judge_tells_settings_apart(program, llama, calibration):
    output = program.compress(llama, gptq_job(), calibration)
    for other in (gptq_job(inputs="block"), gptq_job(order="natural"), gptq_job(damping=0.02)):
        assert worst_regret(llama, output, calibration, other) > 10 * NEAR_TIE


def modules_of(output):
    return {module["name"]: module for module in report_of(output)["modules"]}


def test_fewer_tokens_than_columns(program, llama, tmp_path):
    data, job = write_rows(tmp_path / "ids.jsonl", random_rows([100, 100])), gptq_job()

    output = program.compress(llama, job, data, ranks=2)

    assert worst_regret(llama, output, data, gptq_job(damping=384 / 200)) < NEAR_TIE
    assert any("200" in warning for warning in report_of(output)["warnings"])
    for module in modules_of(output).values():
        assert module["underdetermined"] == (module["columns"] > 200)
    message = program.refusal(llama, job | {"strict": True}, data, ranks=2)
    assert "200" in message
    assert "384" in message


def test_one_token_repeated_raises_the_damping_alike_on_all_ranks(program, llama, tmp_path):
    data, job = write_rows(tmp_path / "ids.jsonl", [[5] * 400]), gptq_job(damping=1e-9)

    output = program.compress(llama, job, data, ranks=2)

    first = modules_of(output)[FIRST_QUERY]
    assert first["fallback"] == "damping raised"
    assert 1e-9 < first["damping"] <= 1
    assert report_of(output)["warnings"]
    assert all(weight.isfinite().all() for weight in judge.weights_of(output).values())
    assert_same_checkpoint(output, program.compress(llama, job, data))
    message = program.refusal(llama, job | {"strict": True}, data, exit_code=1, ranks=2)
    assert FIRST_QUERY in message


def test_a_module_that_sees_only_zeros_is_rounded_to_nearest(program, calibration, tmp_path):
    tensors = random_tensors(WIDE_LLAMA)
    tensors["model.layers.0.input_layernorm.weight"].zero_()
    source = write_checkpoint(tmp_path / "model", WIDE_LLAMA, tensors)

    output = program.compress(source, gptq_job(), calibration, ranks=2)

    dense = judge.weights_of(source)
    expected = minmax_grid(dense, FIRST_QUERY, "W4A16", 64).nearest(dense[FIRST_QUERY])
    assert torch.equal(judge.weights_of(output)[FIRST_QUERY].double(), expected)
    modules = modules_of(output)
    assert modules[FIRST_QUERY]["fallback"] == "rounded to nearest"
    assert modules["model.layers.1.self_attn.q_proj"]["fallback"] is None
    assert report_of(output)["warnings"]
    assert_same_checkpoint(output, program.compress(source, gptq_job(), calibration))
    strict = gptq_job() | {"strict": True}
    assert FIRST_QUERY in program.refusal(source, strict, calibration, exit_code=1, ranks=2)


@pytest.mark.parametrize("gain", [10_000, 0], ids=["huge", "dead"])
def test_one_extreme_input_channel(program, calibration, tmp_path, gain):
    tensors = random_tensors(WIDE_LLAMA)
    tensors["model.layers.1.post_attention_layernorm.weight"][17] *= gain
    source, job = write_checkpoint(tmp_path / "model", WIDE_LLAMA, tensors), gptq_job()
    output = program.compress(source, job, calibration, ranks=2)
    assert worst_regret(source, output, calibration, job) < NEAR_TIE
