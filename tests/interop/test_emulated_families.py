"""Calibrated jobs in bfloat16 on emulated GPUs, for the families with ops that a Llama lacks."""

import pytest

from budgets import needed_on_device
from program import assert_same_checkpoint, report_of
from test_emulated_jobs import LAYOUTS
from test_family_logits import ON_GPU
from tiny_models import random_rows, write_rows

JOB = {
    "smooth": {"method": "smoothquant"},
    "correct": {},
    "quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32},
    "format": "hf",
    "engine": "any",
}


def on_ranks(ranks, schedule):
    """The runs on one rank guard against the host's accesses, which is slow with many messages."""
    environment = {"EMULATION_SCHEDULE": schedule, "EMULATION_CLOSES_MEMORY": "0"}
    return {"ranks": ranks, "environment": environment}


def rows_file(tmp_path_factory, lengths, seed=1):
    return write_rows(tmp_path_factory.mktemp("rows") / "ids.jsonl", random_rows(lengths, seed))


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """One ragged batch."""
    return rows_file(tmp_path_factory, [100, 1, 70, 40])


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """More batches than a store has slots. The last fits every indexer's budget."""
    return rows_file(tmp_path_factory, [100, 70, 1, 90, 110, 80, 60] * 4 + [9])


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    """On the few tokens that a job has fitted, the KL tells only how closely it has fitted them."""
    return rows_file(tmp_path_factory, [100] * 20, seed=77)


def each_family(*in_ci):
    slow = pytest.mark.slow
    names = [pytest.param(name, marks=() if name in in_ci else slow) for name in ON_GPU]
    return pytest.mark.parametrize("name", names)


@each_family("deepseek_v4")
def test_emulated_jobs_on_any_ranks(program, emulated, family, few, unseen, name):
    source = family(name)
    ours = emulated.compress(source, JOB, few)
    assert report_of(ours)["precision"] == "bfloat16"
    for layout in LAYOUTS:
        assert_same_checkpoint(ours, emulated.compress(source, JOB, few, **on_ranks(*layout)))
    outputs = (ours, program.compress(source, JOB, few))
    errors = [
        sum(module.get("output_error") or 0 for module in report_of(output)["modules"])
        for output in outputs
    ]
    print(f"error ratio {errors[0] / errors[1]:.3f}")
    assert errors[0] == pytest.approx(errors[1], rel=0.05)
    found, expected = (
        program.evaluate(output, unseen, "--reference", source)["kl"] for output in outputs
    )
    print(f"KL ratio {found / expected:.3f}")
    assert found == pytest.approx(expected, rel=0.1)


@each_family("qwen4_exp")
def test_emulated_jobs_within_the_least_budget(emulated, family, many, name):
    source = family(name)
    budget = needed_on_device(emulated, source, JOB, many, ranks=2)
    tight = emulated.compress(
        source, JOB, many, ["--device-memory", budget], **on_ranks(2, "eager")
    )
    loose = emulated.compress(source, JOB, many)
    assert_same_checkpoint(tight, loose)
    for rank in report_of(tight)["ranks"]:
        assert rank["spilled_bytes"] > report_of(loose)["ranks"][0]["spilled_bytes"]
        assert rank["peak_device_bytes"] <= budget
