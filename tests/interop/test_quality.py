"""A job says what it cost, as `eval` and transformers measure that."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import mixtures
from budgets import ONE_THREAD, remedy_bytes
from interruptions import Job
from program import assert_same_checkpoint, report_of, succeeded, the_error
from tiny_models import (
    decoder_config,
    random_rows,
    random_tensors,
    read_rows,
    write_checkpoint,
    write_model,
    write_rows,
)

HELD = {"calibration": {"held_out": 0.25}, "correct": {}, "quantize": {"method": "gptq"}}
ROWS = random_rows([60 + i for i in range(16)])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "ids.jsonl", ROWS)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "held.jsonl", ROWS[3::4])


def scores_of(output):
    quality = report_of(output)["quality"]
    return {key: value for key, value in quality.items() if key not in ("held_out", "seconds")}


JOBS = {
    "corrected": HELD,
    "served activations": HELD | {"quantize": {"scheme": "FP8"}, "kv_cache": {}},
    "rotated and cast": HELD | {"rotate": {}, "dtype": "float16"},
    "sized": {"calibration": {"held_out": 0.25}, "target_size": 6},
    "bitmask": {"calibration": {"held_out": 0.25}, "prune": {}, "format": "sparse-bitmask"},
    "modelopt": HELD | {"quantize": {"scheme": "NVFP4"}, "format": "modelopt"},
}


@pytest.mark.parametrize("name", JOBS)
def test_the_summary_has_the_figures_of_eval(name, program, llama, data, held_out, tmp_path):
    result = succeeded(program.try_compress(llama, tmp_path / "out", JOBS[name], data))
    expected = program.evaluate(tmp_path / "out", held_out, "--reference", llama)
    assert scores_of(tmp_path / "out") == expected
    page = (tmp_path / "out/shardpress/report.html").read_text()
    for text in (result.stdout, page, (tmp_path / "out/README.md").read_text()):
        assert f"{expected['kl']:.5f}" in text
        assert f"{expected['top1_agreement']:.2%}" in text
        assert f"{expected['perplexity']:.4f}" in text
        assert f"{expected['reference_perplexity']:.4f}" in text


def test_a_gguf_file_is_measured_as_it_is_written(program, gguf_source, data, held_out):
    source = gguf_source("llama")
    output = program.compress(
        source, HELD | {"quantize": {"scheme": "Q4_0", "method": "gptq"}}, data
    )
    assert scores_of(output) == program.evaluate(output, held_out, "--reference", source)


@pytest.mark.parametrize("back_end", ["program", "emulated"])
def test_ranks_and_groups_change_no_figure(back_end, request, family, data, held_out):
    program, source = request.getfixturevalue(back_end), family("qwen3_moe")
    alone = program.compress(source, HELD, data)
    assert scores_of(alone) == program.evaluate(alone, held_out, "--reference", source)
    for ranks, groups in ((2, 2), (3, 1)):
        output = program.compress(source, HELD, data, ["--groups", groups], ranks=ranks)
        assert scores_of(output) == scores_of(alone)
        assert_same_checkpoint(output, alone)


@pytest.mark.parametrize("kind", ["warn", "kill"])
def test_a_job_that_is_interrupted_in_the_check_keeps_its_weights(
    kind, program, build, llama, data
):
    job = Job(program, build, llama, HELD, data)
    interrupted = job.with_fault("pwrite", kind, "/output/config.json")
    assert interrupted.returncode != 0
    assert "comparing the output" in interrupted.stderr
    job.finish(job.unbroken(), ranks=2)
    assert report_of(job.output)["resumed"]["files"] == 3


@pytest.mark.parametrize(
    "job", [HELD, {"quantize": {}, "include": ["lm_head"]}], ids=["walk", "stream"]
)
def test_the_budget_has_room_for_both_heads(job, program, data, held_out, tmp_path):
    source = write_model(tmp_path / "model", decoder_config(vocab_size=200_000), torch.bfloat16)
    flags = [*ONE_THREAD, *([] if job is HELD else ["--eval", held_out]), "--memory"]
    budget = remedy_bytes(program.refusal(source, job, data, [*flags, "20MB"]))
    output = program.compress(source, job, data, [*flags, budget])
    assert 2 * 200_000 * 64 * 4 < report_of(output)["ranks"][0]["peak_memory_bytes"] <= budget


@pytest.mark.slow
def test_the_budget_has_room_for_the_headers_under_a_long_path(program, held_out, tmp_path):
    sizes = {"num_experts": 256, "moe_intermediate_size": 32, "num_hidden_layers": 16}
    source = mixtures.write_released(tmp_path / "model", mixtures.QWEN3_MOE | sizes)
    output = tmp_path.joinpath(*["a-folder-of-a-shared-project"] * 24, "output")
    output.parent.mkdir(parents=True)
    job, flags = {"quantize": {"scheme": "FP8_DYNAMIC"}}, ["--eval", held_out, *ONE_THREAD]

    def within(budget):
        return program.try_compress(source, output, job, flags=[*flags, "--memory", budget])

    budget = remedy_bytes(the_error(within("20MB")))
    succeeded(within(budget))
    assert report_of(output)["ranks"][0]["peak_memory_bytes"] <= budget


def test_any_job_measures_on_other_data_when_asked(program, llama, held_out):
    output = program.compress(
        llama, "fp8", flags=["--eval", held_out, "--set", "eval.samples=3"], ranks=2
    )
    assert scores_of(output) == program.evaluate(
        output, held_out, "--reference", llama, "--samples", 3
    )
    assert report_of(program.compress(llama, "fp8"))["quality"] is None


def test_samples_that_were_fitted_are_never_scored(program, llama, data, held_out, tmp_path):
    fitted = write_rows(tmp_path / "fitted.jsonl", [row for row in ROWS if row not in ROWS[3::4]])
    output = program.compress(llama, "w4a16-gptq", fitted, ["--eval", data])
    assert scores_of(output) == program.evaluate(output, held_out, "--reference", llama)
    assert "has only samples that" in program.refusal(llama, "w4a16-gptq", data, ["--eval", data])


def test_the_check_can_be_skipped_and_is_refused_where_it_cannot_run(program, llama, data):
    assert (
        report_of(program.compress(llama, HELD | {"eval": {"skip": True}}, data))["quality"] is None
    )
    assert "no samples are held out" in program.refusal(llama, {"quantize": {}, "eval": {}})
    assert "cannot be run" in program.refusal(llama, "trtllm-w8a16", flags=["--eval", data])


def test_errors_and_the_percentile_are_those_of_transformers_logits(program, llama, held_out):
    output = program.compress(llama, {"quantize": {}, "format": "hf"})
    models = [AutoModelForCausalLM.from_pretrained(each) for each in (output, llama)]
    kl, loss = [], []
    with torch.no_grad():
        for row in map(torch.tensor, read_rows(held_out)):
            own, source = (
                each(row[None]).logits[0, :-1].double().log_softmax(-1) for each in models
            )
            kl += (source.exp() * (source - own)).sum(-1).tolist()
            loss += (-own.gather(1, row[1:, None])[:, 0]).tolist()
    found = program.evaluate(output, held_out, "--reference", llama)
    root = len(kl) ** 0.5
    assert found["kl_p99"] == pytest.approx(np.percentile(kl, 99), rel=1e-3)
    assert found["kl_error"] == pytest.approx(np.std(kl, ddof=1) / root, rel=1e-3)
    expected = np.exp(np.mean(loss)) * np.std(loss, ddof=1) / root
    assert found["perplexity_error"] == pytest.approx(expected, rel=1e-3)


def test_a_perplexity_beyond_float64_does_not_cost_the_output(program, held_out, tmp_path):
    config = decoder_config()
    tensors = random_tensors(config, torch.float32)
    tensors["model.norm.weight"] *= 1e5
    model = write_checkpoint(tmp_path / "model", config, tensors)
    output = tmp_path / "out"

    result = succeeded(program.try_compress(model, output, "fp8", flags=["--eval", held_out]))

    scores = scores_of(output)
    assert scores["perplexity"] is None and scores["reference_perplexity"] is None
    assert scores == program.evaluate(output, held_out, "--reference", model)
    page = (output / "shardpress/report.html").read_text()
    printed = succeeded(program.run("eval", output, "--data", held_out)).stdout
    for text in (result.stdout, page, (output / "README.md").read_text(), printed):
        assert "above 1e308" in text


def test_max_kl_is_a_gate(program, llama, held_out):
    output = program.compress(llama, {"quantize": {}})
    command = ["eval", output, "--data", held_out, "--json", "--max-kl"]
    kl = program.evaluate(output, held_out, "--reference", llama)["kl"]
    succeeded(program.run(*command, kl * 1.01, "--reference", llama))
    above = program.run(*command, kl * 0.99, "--reference", llama, ranks=2)
    assert above.returncode == 1
    assert json.loads(above.stdout)["kl"] == kl
    assert "is above --max-kl" in above.stderr
    assert "--reference" in the_error(program.run(*command, 1))
    assert "is no KL" in the_error(program.run(*command, "nan", "--reference", llama))
    assert "takes a number" in the_error(program.run(*command, "0,5", "--reference", llama))
