"""Whichever call on the output fails, or is the last, the same command then finishes the job."""

import errno
import itertools
import re
import shutil
import signal

import pytest

from budgets import ONE_THREAD, plan, with_own_disk
from interruptions import STOPPED, Job, assert_same_output, fault
from mixtures import GPTQ, MIXTRAL, write_released
from program import assert_same_checkpoint, checkpoint_files, report_of, succeeded, the_error
from tiny_models import decoder_config, random_rows, write_model, write_rows

CALLS = "pwrite,fsync,rename,close"
# One layer a block keeps the calls few.
SMALL = GPTQ | {
    "ignore": ["lm_head", "re:.*self_attn", "re:.*(gate|up)_proj"],
    "keep": ["statistics"],
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = write_model(folder / "model", decoder_config())
    (model / "README.md").write_text("Carried over.")
    return model, write_rows(folder / "ids.jsonl", random_rows([60, 70]))


def each_fault(job, calls, kind, *flags, prepare=lambda: None):
    """Starts the job anew with each call spoiled in turn. Yields the result and the path."""
    for number in itertools.count(1):
        shutil.rmtree(job.output, ignore_errors=True)
        prepare()
        result = job.with_fault(calls, kind, job.output, *ONE_THREAD, *flags, first=number)
        found = re.search(r"fault in \w+ of (.*)", result.stderr)
        if not found:
            assert number > 20 and result.returncode == 0, result.stderr
            return
        yield result, found[1]


@pytest.mark.parametrize("keys", [SMALL, "fp8"], ids=["calibrated", "streamed"])
def test_each_failed_call_gives_a_clear_error_and_a_resumable_state(program, build, small, keys):
    job = Job(program, build, small[0], keys, small[1])
    expected = job.unbroken()
    for result, path in each_fault(job, CALLS, errno.EIO):
        if result.returncode == 0:
            assert path.removesuffix(" (deleted)").endswith(("/lock", "/log.txt")), result.stderr
        else:
            message = the_error(result, exit_code=1)
            assert str(job.output) in message and "Input/output error" in message
        if (job.output / "config.json").exists():
            assert_same_checkpoint(job.output, expected)
        job.finish(expected, *ONE_THREAD)


def test_a_kill_at_any_commit_leaves_the_old_output_or_none_or_the_new(program, build, small):
    job = Job(program, build, small[0], GPTQ, small[1])
    old, new = program.compress(small[0], "fp8"), job.unbroken()
    states = []
    for result, _ in each_fault(
        job, "fsync,rename", "kill", "--overwrite", prepare=lambda: shutil.copytree(old, job.output)
    ):
        assert result.returncode == -signal.SIGKILL
        files = checkpoint_files(job.output)
        whole = [checkpoint_files(old), checkpoint_files(new)]
        states.append(2 * whole.index(files) if "config.json" in files else 1)
        job.finish(new, "--overwrite", *ONE_THREAD)
        if states[-1] == 1:
            assert report_of(job.output)["resumed"]["files"] == 3
    assert states == sorted(states) and set(states) == {0, 1, 2}


def test_a_snapshot_that_cannot_be_written_is_done_without(program, build, tmp_path):
    source = write_model(tmp_path / "model", decoder_config())
    data = write_rows(tmp_path / "ids.jsonl", random_rows([512] * 4))
    job = Job(program, build, source, GPTQ, data)
    # The activations take 512 KB, and no other file more than 120 KB.
    command = ["prlimit", "--fsize=200000", *job.command()]
    result = program.start(command, fault(build, "pwrite", "warn", "model-00002-"))
    assert result.returncode == STOPPED, result.stderr
    assert "could not save the activations" in result.stderr and "File too large" in result.stderr
    assert not list(job.output.rglob("snapshot*"))
    job.finish(job.unbroken())
    assert report_of(job.output)["resumed"]["replayed_blocks"] == 1


FILL_WHILE_PAUSED = r"""
disk=$1 sign=$2 copy=$3 && shift 3
"$@" 2>"$copy.first" & job=$!
until grep -q "State:.*T" "/proc/$job/status"; do kill -0 "$job"; sleep 0.01; done
cat /dev/zero >"$disk/filler" 2>/dev/null || true
kill -CONT "$job"
status=0 && wait "$job" || status=$?
echo "$status" >"$copy.status"
test ! -e "$sign"
rm "$disk/filler"
unset IO_FAULT
"$@"
cp -r "$(dirname "$sign")" "$copy"
ls -A "$disk" >"$copy.left"
"""


def run_on_filling_disk(job, disk, tmp_path, shard, *flags):
    """Fills the disk while the job is paused at a shard, frees it, and runs the job again."""
    disk.mkdir()
    copy = tmp_path / "copy"
    script = ["sh", "-ec", FILL_WHILE_PAUSED, "sh", disk, job.output / "config.json", copy]
    environment = fault(job.build, "fsync", "stop", f"model-{shard:05}-")
    command = with_own_disk(disk, "64m", [*script, *job.command(*ONE_THREAD, *flags)])
    succeeded(job.program.start(command, environment))
    first = copy.with_suffix(".first").read_text()
    assert copy.with_suffix(".status").read_text() == "1\n", first
    assert "No space left on device" in first and str(disk) in first
    assert report_of(copy)["resumed"]["files"] >= shard - 1
    return copy, first, copy.with_suffix(".left").read_text().split()


def test_a_full_output_disk_is_named_and_the_job_goes_on(program, build, calibration, tmp_path):
    source = write_model(tmp_path / "model", decoder_config(num_hidden_layers=6))
    job = Job(program, build, source, GPTQ, calibration)
    job.output = tmp_path / "disk" / "output"
    copy, message, _ = run_on_filling_disk(job, tmp_path / "disk", tmp_path, 3)
    assert "free some space" in message
    assert_same_output(copy, job.unbroken())


def test_a_full_scratch_disk_is_named_and_the_job_goes_on(program, build, tmp_path):
    source = write_released(tmp_path / "model", MIXTRAL | {"num_hidden_layers": 4})
    data = write_rows(tmp_path / "ids.jsonl", random_rows([256] * 48))
    job = Job(program, build, source, GPTQ, data)
    least = plan(program, source, GPTQ, data, ONE_THREAD)["least_memory_bytes"]
    flags = ["--memory", least, "--scratch", tmp_path / "disk"]
    copy, message, left = run_on_filling_disk(job, tmp_path / "disk", tmp_path, 2, *flags)
    assert "--scratch" in message and not left
    assert_same_output(copy, job.unbroken())
