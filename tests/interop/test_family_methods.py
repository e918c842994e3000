"""Every family is smoothed, quantized and resumed as a Llama is."""

import pytest
import torch

import judge
from families import slow_but
from family_configs import FAMILIES
from interruptions import Job
from mixtures import EVERY_REFINEMENT
from program import assert_same_checkpoint, report_of
from tiny_models import random_rows, read_rows

# These have sites after their experts, or pass values from block to block.
UNUSUAL = ["gemma4_text+shared", "glm_moe_dsa+shared", "nemotron_h+latent"]
QUICK = ["qwen3_5_moe", "glm_moe_dsa", "deepseek_v4+released", "gpt_oss", *UNUSUAL[::2]]
each_family = pytest.mark.parametrize("name", slow_but([*FAMILIES, *UNUSUAL], QUICK))
# Codes are stored decoded, so that transformers takes every family's.
DECODED = {"format": "hf"}


def quantizing(method, **more):
    return DECODED | {"quantize": {"scheme": "W4A16", "method": method, "group_size": 32}} | more


@each_family
def test_smoothing_leaves_the_logits_unchanged(program, family, calibration, name):
    source = family(name)
    output = program.compress(source, {"smooth": {"method": "smoothquant"}}, calibration, ranks=2)
    assert any(module.get("smoothing") for module in report_of(output)["modules"])
    rows = random_rows([60, 9], seed=5)
    before, after = (judge.logits(judge.load(each), rows) for each in (source, output))
    assert judge.token_errors(torch.cat(after), before).max() < judge.LOGIT_TOLERANCE


@each_family
def test_gptq_beats_rounding(program, family, calibration, name):
    """On the calibration text, since random tokens have little to teach about other text."""
    source, rows = family(name), read_rows(calibration)
    reference = judge.load(source)
    rounded, solved, corrected = (
        judge.scores(judge.load(program.compress(source, job, calibration)), rows, reference)["kl"]
        for job in (quantizing("rtn"), quantizing("gptq"), quantizing("gptq", correct={}))
    )
    print(f"KL {rounded:.5f} {solved:.5f} {corrected:.5f}")
    assert corrected < solved < rounded


@each_family
def test_any_ranks_and_a_resumed_job_give_the_same_bytes(program, build, family, calibration, name):
    flags = ["--set", "quantize.group_size=32", "--engine", "any"]
    job = Job(program, build, family(name), EVERY_REFINEMENT, calibration, flags)
    expected = job.unbroken()
    assert_same_checkpoint(expected, program.compress(job.source, *job.arguments, ranks=3))
    job.kill_at_shard(3)
    assert "replayed block 1/" in job.finish(expected, ranks=2).stderr
