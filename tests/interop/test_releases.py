"""What each release stored still opens whole. tests/releases/record.sh made the files."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash
from safetensors.torch import save_file

import judge
from interruptions import STOPPED, Job, fault, journal_folder, staging
from paddle_layout import declare_ernie
from program import assert_same_checkpoint, files_in, modules_of, report_of, succeeded, the_error
from swept import tiny
from tiny_models import read_json, read_tensors, write_json

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("releases/*/job.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def stored_by(releases):
    return pytest.mark.parametrize("stored", releases, ids=lambda each: each.name, indirect=True)


# Release 0.2.0 had no key `engine` and no `target_size`, and copied nearly all of a model's files.
first_release, later_releases = stored_by(RELEASES[:1]), stored_by(RELEASES[1:])


def rerun(program, stored, output, *flags, job="job.json", **options):
    command = ["compress", "--job", stored / job, "--set", f"output={stored / output}"]
    return succeeded(program.run(*command, *flags, **options))


def assert_like_the_release(output, stored, name="finished"):
    """Calibrated bytes may differ a little between processors and releases."""
    found, expected = judge.weights_of(output), judge.weights_of(stored / name)
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        assert (found[name] == weight).float().mean() > 0.9, name


def test_its_output_is_read_and_recognized(program, stored):
    succeeded(program.run("verify", stored / "finished"))
    judge.assert_logits_match(program, stored / "finished", stored / "ids.jsonl")
    before = report_of(stored / "finished")
    rerun(program, stored, "finished")
    assert report_of(stored / "finished") == before


def test_its_journal_and_snapshot_resume(program, stored):
    rerun(program, stored, "stopped", ranks=2)
    resumed = report_of(stored / "stopped")["resumed"]
    assert resumed["files"] > 0
    assert resumed["replayed_blocks"] == 0
    assert_like_the_release(stored / "stopped", stored)


@later_releases
def test_its_decisions_are_not_made_again(program, stored):
    assert "already finished" in rerun(program, stored, "sized", job="sized.yaml").stdout
    rerun(program, stored, "sized-stopped", job="sized.yaml", ranks=2)
    assert report_of(stored / "sized-stopped")["resumed"]["files"] > 0
    assert choices_of(stored / "sized-stopped") == choices_of(stored / "sized")
    assert_like_the_release(stored / "sized-stopped", stored, "sized")


@later_releases
def test_its_survey_serves(program, stored):
    survey = stored / "sized/shardpress/statistics.h5"
    rerun(program, stored, "again", "--set", f"calibration.statistics={survey}", job="sized.yaml")
    assert choices_of(stored / "again") == choices_of(stored / "sized")


def choices_of(output):
    return {name: entry["scheme"] for name, entry in modules_of(output).items()}


def engine_of(output):
    return read_json(output / "shardpress/job.json")["engine"]


def rewrite_journal(path, change):
    """Calls `change` on each record, and seals it again."""
    lines = []
    for line in path.read_text().splitlines():
        record = json.loads(line.split(" ", 1)[1])
        change(record)
        text = json.dumps(record, separators=(",", ":"))
        lines.append(f"{xxhash.xxh3_128_hexdigest(text.encode())} {text}\n")
    path.write_text("".join(lines))


@first_release
@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--engine", "any"]], ids=str)
def test_its_job_keeps_its_meaning_through_further_runs(program, build, stored, flags):
    command = ["--job", stored / "job.json", "--set", f"output={stored / 'stopped'}", *flags]
    assert "would resume" in succeeded(program.run("plan", *command)).stderr
    killed = program.run("compress", *command, environment=fault(build, "fsync", "kill", "model-"))
    assert "fault in" in killed.stderr
    rerun(program, stored, "stopped", *flags)
    assert report_of(stored / "stopped")["resumed"]["earlier_runs"] == 2
    assert engine_of(stored / "stopped") == "any"
    again = rerun(program, stored, "stopped")
    assert "already finished" in again.stdout and "warning" not in again.stderr


@pytest.mark.parametrize("output", ["stopped", "finished"])
def test_a_job_that_replaces_its_work_has_todays_meaning(program, stored, output):
    before = files_in(stored / output)
    command = ["compress", "--job", stored / "job.json", "--set", f"output={stored / output}"]
    assert "engine" in the_error(program.run(*command, "--engine", "vllm"))
    assert "engine" not in the_error(program.run(*command, "--set", "prune.damping=0.5"))
    assert files_in(stored / output) == before
    rerun(program, stored, output, "--set", "prune.damping=0.5", "--overwrite")
    assert engine_of(stored / output) == "auto"


def test_a_shard_that_is_now_planned_otherwise_is_redone(program, stored):
    shard = staging(stored / "stopped") / "model-00001-of-00003.safetensors"
    tensors = read_tensors(stored / "model")
    save_file({"lm_head.weight": tensors["lm_head.weight"]}, shard)

    def record_it(record):
        if shard.name in record.get("shard", {}).get("file", {}):
            data = shard.read_bytes()
            record["shard"]["file"][shard.name] = [len(data), xxhash.xxh3_128_hexdigest(data)]
        record.get("lengths", {}).clear()

    rewrite_journal(journal_folder(stored / "stopped") / "000001-000000.log", record_it)
    assert "redoing 1 file that" in rerun(program, stored, "stopped").stderr
    assert report_of(stored / "stopped")["resumed"]["files"] == 1
    succeeded(program.run("verify", stored / "stopped"))
    assert_like_the_release(stored / "stopped", stored)


@first_release
def test_what_its_output_should_not_publish_is_named_and_kept(program, stored):
    for folder in ("model", "finished"):
        (stored / folder / ".env").write_bytes(b"KEY=1")
    path = stored / "finished/shardpress/checksums.json"
    checksums = read_json(path)
    checksums["files"][".env"] = {"bytes": 5, "xxh3_128": xxhash.xxh3_128_hexdigest(b"KEY=1")}
    write_json(path, checksums)
    before = files_in(stored / "finished")
    result = rerun(program, stored, "finished")
    assert "already finished" in result.stdout and "remove .env, the paths" in result.stderr
    assert files_in(stored / "finished") == before


def test_its_paddle_job_goes_on_with_the_old_scripts_names(program, build, llama_bf16, tmp_path):
    source = declare_ernie(shutil.copytree(llama_bf16, tmp_path / "model"))
    early = ["--set", "format_options.names=early"]
    job = Job(program, build, source, "paddle-int8", flags=["--set", "max_shard_size=100KB"])
    assert job.with_fault("fsync", "warn", "model-00001-", *early).returncode == STOPPED

    def forget_new_keys(record):
        if "start" in record:
            for key in ("engine", "format_options"):
                del record["start"]["identity"]["job"][key]

    rewrite_journal(journal_folder(job.output) / "000001-000000.log", forget_new_keys)
    assert "resuming" in succeeded(job.run()).stderr
    expected = program.compress(source, "paddle-int8", flags=[*job.arguments[2], *early])
    assert_same_checkpoint(job.output, expected)
    assert "already finished" in succeeded(job.run()).stdout


def test_its_job_on_fused_experts_goes_on_and_leaves_them_fused(program, build):
    source = tiny(program, "granitemoe")
    job = Job(program, build, source, "fp8", flags=["--set", "max_shard_size=100KB"])
    assert job.with_fault("fsync", "warn", "model-00003-", "--engine", "any").returncode == STOPPED

    def forget_new_keys(record):
        if "start" in record:
            del record["start"]["identity"]["job"]["engine"]
        record.get("shard", {}).pop("swept", None)
        record.get("lengths", {}).clear()

    rewrite_journal(journal_folder(job.output) / "000001-000000.log", forget_new_keys)
    assert "resuming, with 0 of" in succeeded(job.run()).stderr
    flags = [*job.arguments[2], "--set", 'ignore=["re:.*experts"]']
    assert_same_checkpoint(job.output, program.compress(source, "fp8", flags=flags))
    assert "already finished" in succeeded(job.run()).stdout


def test_its_statistics_and_resolved_job_serve(program, stored):
    job = read_json(stored / "finished/shardpress/job.json")
    job["calibration"]["data"] = None
    job["calibration"]["statistics"] = "finished/shardpress/statistics.h5"
    write_json(stored / "job.json", job | {"model": "model", "keep": []})
    rerun(program, stored, "again")
    assert_like_the_release(stored / "again", stored)


def test_its_recipes_are_still_jobs(program, llama_bf16, stored):
    for recipe in sorted((stored / "recipes").glob("*.json")):
        result = program.run("plan", stored / "absent", "--job", recipe)
        assert "absent: no such folder" in result.stderr, recipe
