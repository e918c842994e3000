"""What each release stored still opens whole. tests/releases/record.sh made the files."""

import shutil
from pathlib import Path

import pytest

import judge
from program import report_of, succeeded
from tiny_models import read_json, write_json

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("releases/*/job.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def rerun(program, stored, output, *flags, **options):
    command = ["compress", "--job", stored / "job.json", "--set", f"output={stored / output}"]
    return succeeded(program.run(*command, *flags, **options))


def assert_like_the_release(output, stored):
    """Calibrated bytes may differ a little between processors and releases."""
    found, expected = judge.weights_of(output), judge.weights_of(stored / "finished")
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
