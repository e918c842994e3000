"""Job files, recipes and flags."""

import os
import shutil
from pathlib import Path

import pytest
from jsonschema.validators import validator_for

import judge
from gguf_judge import gguf, keys_of
from program import (
    assert_same_checkpoint,
    report_of,
    succeeded,
)
from tiny_models import read_json, write_json

JOBS = Path(__file__).resolve().parents[2] / "jobs"
FOREIGN = {path.stem for path in JOBS.glob("*.json") if path.stem.startswith(("trtllm", "paddle"))}
W4A16 = {"scheme": "W4A16"}
WANDA = {"method": "wanda"}


@pytest.fixture(scope="module")
def schema():
    document = read_json(JOBS / "job.schema.json")
    validator = validator_for(document)
    validator.check_schema(document)
    return validator(document)


@pytest.mark.parametrize(
    "recipe",
    # The recipes for other frameworks and for mixtures have tests of their own.
    sorted(
        {p.stem for p in JOBS.glob("*.json")}
        - {p.stem for p in JOBS.glob("*.schema.json")}
        - {p.stem for p in JOBS.glob("experts-*.json")}
        - FOREIGN
    ),
)
def test_recipes_and_their_resolved_jobs(
    program, schema, llama, gguf_source, calibration, tmp_path, recipe
):
    is_gguf = recipe.startswith("gguf-")
    source = gguf_source("llama") if is_gguf else llama
    schema.validate(read_json(JOBS / f"{recipe}.json"))
    data = None if recipe == "fp8" else calibration
    output = program.compress(source, recipe, data, cwd=tmp_path)
    if is_gguf:
        kind = gguf.LlamaFileType(keys_of(output / "model.gguf")["general.file_type"])
        assert kind.name == recipe.upper().replace("GGUF-", "MOSTLY_")
    else:
        judge.load(output)

    resolved = output / "shardpress" / "job.json"
    schema.validate(read_json(resolved))
    again = tmp_path / "again"
    succeeded(program.try_compress(source, again, resolved, data))
    assert_same_checkpoint(output, again)


def test_paths_follow_the_job_file_and_flags_beat_it(program, llama, calibration, tmp_path):
    folder = tmp_path / "jobs"
    shutil.copytree(llama, folder / "model")
    shutil.copy(calibration, folder / "ids.jsonl")
    job = {
        "model": "model",
        "output": "out/small",
        "calibration": {"data": "ids.jsonl"},
        "quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32},
    }
    write_json(folder / "job.json", job)
    flags = ["--set", "quantize.scheme=W8A16", "--set", "quantize.group_size=64", "--device", "cpu"]

    succeeded(program.run("compress", "--job", "jobs/job.json", *flags, cwd=tmp_path))

    expected = {"quantize": {"scheme": "W8A16", "method": "gptq", "group_size": 64}}
    assert_same_checkpoint(folder / "out" / "small", program.compress(llama, expected, calibration))


MALFORMED_JOBS = [
    ({"quantise": W4A16}, "quantize"),
    ({"quantize": W4A16 | {"groupsize": 64}}, "group_size"),
    ({"quantize": {"scheme": "W4A17"}}, "W4A16"),
    ({"quantize": W4A16 | {"method": "best"}}, "gptq"),
    ({"quantize": W4A16 | {"group_size": "64"}}, "group_size"),
    ({"quantize": W4A16 | {"group_size": 0}}, "group_size"),
    ({"quantize": W4A16 | {"method": "gptq", "damping": -1}}, "damping"),
    ({"quantize": W4A16, "version": 99}, "version"),
    ({"quantize": W4A16, "ignore": "lm_head"}, "ignore"),
    ({"quantize": W4A16, "serve_tp": 0}, "serve_tp"),
    ({"quantize": W4A16, "max_shard_size": "big"}, "max_shard_size"),
    ({"quantize": W4A16, "dtype": "int8"}, "bfloat16"),
    ({"prune": WANDA | {"sparsity": 1.5}}, "sparsity"),
    ({"prune": WANDA | {"pattern": "2of4"}}, "pattern"),
    ({"prune": WANDA | {"sparsity": 0.5}, "calibration": {"samples": 0}}, "samples"),
]
# These are well formed, so only the program can refuse them.
SENSELESS_JOBS = [
    ({}, "quantize"),
    ({"prune": WANDA | {"pattern": "2:4", "sparsity": 0.3}}, "sparsity"),
    ({"prune": WANDA | {"pattern": "5:4"}}, "pattern"),
    ({"prune": WANDA | {"pattern": "2:5"}}, "2:5"),
    ({"quantize": {"scheme": "W8A8", "group_size": 64}}, "group_size"),
    ({"quantize": W4A16, "ignore": ["re:("]}, "("),
]


@pytest.mark.parametrize(("job", "named"), MALFORMED_JOBS + SENSELESS_JOBS)
def test_a_bad_job_is_refused(program, schema, llama, calibration, job, named):
    assert named in program.refusal(llama, job, calibration)
    if (job, named) in MALFORMED_JOBS:
        assert not schema.is_valid(job)


def test_a_job_that_is_not_json_is_reported_once(program, llama, tmp_path):
    job = tmp_path / "broken.json"
    job.write_text('{"quantize": {"scheme": "W4A16"}')
    assert "broken.json" in program.refusal(llama, job, ranks=2)


def test_an_unknown_recipe_lists_the_known_ones(program, llama):
    assert "w4a16-gptq" in program.refusal(llama, "w4a16-gtpq")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--set", "quantize.schema=FP8"], "scheme"),
        (["--set", "strict"], "--set"),
        (["--threads", "0"], "--threads"),
        (["--fast"], "--fast"),
    ],
)
def test_bad_flags(program, llama, flags, named):
    assert named in program.refusal(llama, "fp8", flags=flags)


@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_thread_binding_costs_no_threads(program, llama, binding):
    report = report_of(program.compress(llama, "fp8", environment=binding))
    assert report["ranks"][0]["threads"] == len(os.sched_getaffinity(0))
