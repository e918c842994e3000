"""Samples come from several files, and from the model itself."""

import json

import pytest
import torch

import judge
from budgets import ONE_THREAD, plan, remedy_bytes
from families import slow_but, write_family
from interruptions import Job, records
from program import assert_same_checkpoint, report_of, succeeded
from tiny_models import (
    random_rows,
    read_json,
    read_tensors,
    write_checkpoint,
    write_json,
    write_rows,
)

GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}, "engine": "any"}
LENGTH = 40
WRITING = GPTQ | {"calibration": {"generate": {"length": LENGTH}}}
STEPPED = [
    *(
        "llama",
        "gemma2",
        "deepseek_v3",
        "gpt_oss",
        "qwen3_moe",
        "gemma4_text+shared",
        "llama4_text",
    ),
    *("glm4_moe+other", "minimax_m2", "ministral3", "mistral4", "muse_glimmer", "step3p7"),
    *("granitemoe", "phi3", "smollm3+other", "qwen3_vl"),
]


@pytest.fixture
def two_files(tmp_path):
    rows = random_rows([50] * 12), random_rows([30] * 4, seed=2)
    return rows, [write_rows(tmp_path / f"{i}.jsonl", each) for i, each in enumerate(rows)]


def mixing(files, shares, samples):
    data = [{"path": str(file), "share": share} for file, share in zip(files, shares, strict=True)]
    return GPTQ | {"calibration": {"data": data, "samples": samples}}


def test_several_files_give_what_their_samples_give_in_one(program, llama, two_files, tmp_path):
    rows, files = two_files
    output = program.compress(llama, mixing(files, (3, 1), 16))
    joined = write_rows(tmp_path / "joined.jsonl", rows[0] + rows[1])
    assert_same_checkpoint(output, program.compress(llama, GPTQ, joined))
    saved = read_json(output / "shardpress" / "job.json")["calibration"]["data"]
    assert saved == [{"path": "0.jsonl", "share": 3}, {"path": "1.jsonl", "share": 1}]


@pytest.mark.parametrize(("shares", "tokens"), [((1, 1), 4 * 50 + 4 * 30), ((0.75, 0.25), 360)])
def test_shares_count_samples(program, llama, two_files, shares, tokens):
    output = program.compress(llama, mixing(two_files[1], shares, 8))
    assert report_of(output)["calibration"]["tokens"] == tokens


def test_paths_in_a_list_start_at_the_job_file(program, llama, two_files, tmp_path):
    job = GPTQ | {"calibration": {"data": ["0.jsonl", "1.jsonl"], "samples": 8}}
    output = program.compress(llama, write_json(tmp_path / "job.json", job))
    assert_same_checkpoint(output, program.compress(llama, mixing(two_files[1], (1, 1), 8)))


def test_a_file_that_falls_short_is_named(program, llama, two_files, tmp_path):
    job = mixing(two_files[1], (1, 1), 16)
    result = succeeded(program.try_compress(llama, tmp_path / "output", job))
    assert "1.jsonl has only 4 samples, where its share is 8" in result.stderr
    assert "1.jsonl: has so small a share" in program.refusal(
        llama, mixing(two_files[1], (99, 1), 8)
    )


def written_by(program, build, source, data, job=WRITING):
    """The samples, from the journal of a job that is killed."""
    killed = Job(program, build, source, job, data)
    killed.kill_at_shard(2)
    (record,) = records(killed.output, "decision")
    return killed, json.loads(record["content"])


def with_sharp_head(folder, name):
    """A wrong key or position would then give tokens that are most unlikely."""
    made = write_family(folder / "made", name)
    tensors = read_tensors(made)
    last = min(
        (key for key in tensors if key.endswith("norm.weight") and "vis" not in key), key=len
    )
    tensors[last] *= 40 if name == "granitemoe" else 5
    return write_checkpoint(folder / "model", read_json(made / "config.json"), tensors)


def surprise(source, rows):
    """How much less likely the tokens are than the model's own, in standard deviations."""
    logits = torch.cat([each[:-1] for each in judge.logits(judge.load(source), rows)])
    logs = logits.double().log_softmax(-1)
    mean = (logs.exp() * logs).sum(-1)
    variance = (logs.exp() * logs.square()).sum(-1) - mean.square()
    drawn = logs.gather(1, torch.tensor([[token] for row in rows for token in row[1:]]))
    return ((mean.sum() - drawn.sum()) / variance.sum().sqrt()).item()


@pytest.mark.parametrize("name", slow_but(STEPPED, STEPPED[:4]))
def test_the_model_draws_from_its_own_distribution(program, build, calibration, tmp_path, name):
    source = with_sharp_head(tmp_path, name)
    _, rows = written_by(program, build, source, calibration)
    # The file has 1025 tokens, and the model writes as many.
    assert [len(row) for row in rows] == [LENGTH] * 26
    assert {row[0] for row in rows} == {1} and len({tuple(row) for row in rows}) > 20
    assert abs(surprise(source, rows)) < 4
    assert surprise(source, [row[:1] + row[:0:-1] for row in rows]) > 8


def test_a_gpu_draws_from_it_too(emulated, build, calibration, tmp_path):
    source = with_sharp_head(tmp_path, "llama")
    killed, rows = written_by(emulated, build, source, calibration)
    assert abs(surprise(source, rows)) < 4
    killed.finish(emulated.compress(source, WRITING, calibration, ranks=2))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_the_same_bytes_on_any_ranks_and_after_a_kill(program, build, family, calibration, name):
    expected = program.compress(family(name), WRITING, calibration, ranks=3)
    grouped = program.compress(family(name), WRITING, calibration, ["--groups", 2], ranks=2)
    assert_same_checkpoint(expected, grouped)
    killed, _ = written_by(program, build, family(name), calibration)
    assert "wrote token" not in killed.finish(expected).stderr


def test_the_seed_chooses_the_samples(program, build, family, calibration):
    seeded = GPTQ | {"calibration": WRITING["calibration"] | {"seed": 1}}
    first, second = (
        written_by(program, build, family("llama"), calibration, job)[1]
        for job in (WRITING, seeded)
    )
    assert not {tuple(row) for row in first} & {tuple(row) for row in second}


def test_the_least_budget_holds(program, family, calibration):
    source, flags = family("qwen3_moe"), [*ONE_THREAD, "--memory"]
    budget = remedy_bytes(program.refusal(source, WRITING, calibration, [*flags, "20MB"]))
    tight = program.compress(source, WRITING, calibration, [*flags, budget])
    assert report_of(tight)["ranks"][0]["peak_memory_bytes"] <= budget
    assert_same_checkpoint(tight, program.compress(source, WRITING, calibration))


def test_plan_shows_that_every_token_reads_all_weights(program, family, calibration):
    def seconds(length):
        job = GPTQ | {"calibration": {"generate": {"length": length}}}
        return plan(program, family("llama"), job, calibration)["phases"]["generate"]

    assert seconds(200) > 2 * seconds(10) > 0


def test_refusals(program, family, calibration):
    assert "needs calibration data" in program.refusal(family("llama"), WRITING)
    message = program.refusal(family("nemotron_h"), WRITING, calibration)
    assert "'nemotron_h' model cannot write" in message and "recurrent state" in message
