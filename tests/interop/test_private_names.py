"""A finished output names no path and no host, and its job still runs."""

import errno
import html
import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from interruptions import Job, staging
from paddle_layout import declare_ernie
from program import assert_same_checkpoint, files_in, report_of, succeeded, the_error
from tiny_models import read_json, write_json

GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq"}}
KEEPING = GPTQ | {"calibration": {"inputs": "dense"}, "keep": ["hessians"]}


@pytest.fixture
def home(llama_bf16, calibration, tmp_path):
    """A folder with a model that remembers where it came from, and with data."""
    home = tmp_path / "Janette Doebling" / "secret project"
    source = shutil.copytree(llama_bf16, home / "llama")
    shutil.copy(calibration, home / "ids.jsonl")
    origin = {"_name_or_path": str(home / "base")}
    write_json(
        source / "config.json", read_json(source / "config.json") | origin | {"part": origin}
    )
    tokenizer = {"name_or_path": str(home / "base"), "special_tokens_map_file": str(home / "map")}
    write_json(source / "tokenizer_config.json", tokenizer | {"eos_token": "/end"})
    return home


def assert_publishable(output: Path, home: Path) -> None:
    secrets = ["Janette", "Doebling", "secret", str(home.parents[2]), "other-node"]
    # Weights may hold a short name by chance.
    host = socket.gethostname()
    assert (output / "config.json").exists()
    for name, data in files_in(output).items():
        for secret in secrets + ([host] if len(host) > 5 else []):
            assert secret.encode() not in data, (name, secret)
    assert host not in [rank["host"] for rank in report_of(output).get("ranks", [])]


@pytest.mark.parametrize(
    "command",
    [
        ["compress", "--job", "fp8", "--calibration", "../secret project/ids.jsonl"],
        ["compress", "--job", "trtllm-w8a16"],
        ["compress", "--job", "paddle-int8"],
        ["convert", "--to", "hf"],
        ["convert", "--to", "trtllm"],
    ],
    ids=lambda command: command[2],
)
def test_no_command_or_format_records_a_path(program, home, command):
    if "paddle-int8" in command:
        declare_ernie(home / "llama")
    succeeded(program.run(command[0], home / "llama", home / "out", *command[1:], cwd=home))
    assert_publishable(home / "out", home)
    assert report_of(home / "out")["source"] == "llama"
    assert read_json(home / "out/tokenizer_config.json") == {
        "name_or_path": "base",
        "special_tokens_map_file": None,
        "eos_token": "/end",
    }
    succeeded(program.run("verify", home / "out"))


def test_nor_do_failed_runs_on_other_paths_and_hosts(program, build, home):
    job = Job(program, build, home / "llama", KEEPING, home / "ids.jsonl")
    job.output = home / "out"
    job.output.mkdir()
    scratch = ["--scratch", home / "Janette"]
    (home / "Janette").mkdir()
    result = job.with_fault("fsync", errno.ENOSPC, "model-00003-", *scratch, ranks=2)
    assert str(job.output) in the_error(result, exit_code=1)
    with (staging(job.output) / "shardpress/log.txt").open("a") as log:
        log.write("[00:00:00] error: rank 1 on other-node: /secret/file is gone\n")

    moved = home.parent.rename(home.parents[1] / "elsewhere") / home.name
    job.source, job.output = moved / "llama", moved / "out"
    job.arguments = (KEEPING, moved / "ids.jsonl", ())
    assert "resuming" in succeeded(job.run(ranks=2)).stderr

    assert_publishable(job.output, home)
    log = (job.output / "shardpress/log.txt").read_text()
    assert "No space left on device" in log and "compressing llama with" in log
    assert "already finished" in succeeded(job.run()).stdout

    saved = {"inputs": "dense", "statistics": str(job.output / "shardpress/statistics.h5")}
    assert_publishable(program.compress(job.source, GPTQ | {"calibration": saved}), home)


def test_the_recorded_job_has_base_names_and_runs_when_given_the_paths(program, home):
    source, data = home / "llama", home / "ids.jsonl"
    output = program.compress(source, GPTQ, data)
    path = output / "shardpress/job.json"
    job = read_json(path)
    assert (job["model"], job["output"], job["calibration"]["data"]) == (
        "llama",
        "output",
        data.name,
    )
    assert_same_checkpoint(program.compress(source, path, data), output)
    assert "MODEL OUTPUT" in the_error(program.run("compress", "--job", path, cwd=home))
    assert "--calibration" in program.refusal(source, path)


@pytest.mark.parametrize("from_statistics", [False, True])
def test_the_pages_commands_run_beside_the_output(program, home, from_statistics):
    job, data = KEEPING, home / "ids.jsonl"
    if from_statistics:
        first = program.compress(home / "llama", job, data)
        saved = shutil.copy(first / "shardpress/statistics.h5", home)
        job, data = GPTQ | {"calibration": {"inputs": "dense", "statistics": str(saved)}}, None
    succeeded(program.try_compress(home / "llama", home / "my out", job, data))
    page = (home / "my out/shardpress/report.html").read_text()
    _, *commands = re.findall('<pre class="command">(.*?)</pre>', page)
    path = {"PATH": f"{program.executable.parent}:{os.environ['PATH']}"}
    for command in commands:
        succeeded(program.start(["sh", "-c", html.unescape(command)], path, cwd=home))
    assert_same_checkpoint(home / "my out-again", home / "my out")
    assert_publishable(home / "my out-spared", home)


def test_notes_reach_the_summary_and_the_report(program, home):
    (home / "llama" / "token").write_text("Mine.")
    result = succeeded(
        program.try_compress(home / "llama", home / "out", "fp8", home / "ids.jsonl")
    )
    assert "ids.jsonl was not read" in result.stdout and "not copied: token" in result.stdout
    assert any("ids.jsonl was not read" in note for note in report_of(home / "out")["notes"])
    assert "ids.jsonl was not read" in (home / "out/shardpress/report.html").read_text()
