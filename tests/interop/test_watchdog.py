"""A rank that is stopped or stuck ends the job and is named. A slow one is waited for."""

import errno
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from interruptions import ON_ONE_RANK, RECORD_PID, Job, fault, staging, tidy_mpi
from mixtures import GPTQ
from program import TIMEOUT_SECONDS, started, the_error
from tiny_models import decoder_config, write_model

TIMEOUT = 2
FLAGS = ["--timeout", TIMEOUT, "--threads", 1]
# For the launcher to end the ranks, on a busy machine.
SLACK = 8


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("model") / "model", decoder_config(num_hidden_layers=4)
    )


@pytest.fixture
def job(program, build, source, calibration):
    return Job(program, build, source, GPTQ, calibration)


@pytest.mark.parametrize(
    ("kind", "rank", "cause"),
    [("stop", 1, "stopped"), ("stop", 0, "stopped"), ("hang", 1, "stuck")],
)
def test_the_rank_is_named_and_the_job_can_go_on(job, kind, rank, cause):
    start = time.monotonic()
    result = job.with_fault("pread", kind, job.source, *FLAGS, first=40, rank=rank, ranks=3)
    assert TIMEOUT < time.monotonic() - start < TIMEOUT + SLACK
    message = the_error(result, exit_code=1)
    assert message.startswith(f"rank {rank} on {socket.gethostname()}:") and cause in message
    assert f"rank {rank} on" in (staging(job.output) / "shardpress/log.txt").read_text()
    assert "resuming" in job.finish(job.unbroken(), ranks=2).stderr


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def slowed(job, slow_reads):
    """Rank 1 takes 0.4 s for each of some reads."""
    folder = job.output.parent
    command = ["sh", "-c", RECORD_PID, folder, "sh", "-c", ON_ONE_RANK, 1, *job.command(*FLAGS)]
    environment = fault(job.build, "pread", "slow", job.source, 10, slow_reads) | tidy_mpi(folder)
    # Without this setting of the other tests, MPI's own waits would spin.
    return started(command, 2, environment | {"OMPI_MCA_mpi_yield_when_idle": "0"})


def pids_once_slow(job, launcher):
    for line in launcher.stderr:
        if line.startswith("fault in"):
            return [int((job.output.parent / f"pid.{rank}").read_text()) for rank in range(2)]
    raise AssertionError("the job has ended")


def test_a_slow_rank_is_waited_for_without_spinning(job):
    with slowed(job, 10) as launcher:
        waiting, _ = pids_once_slow(job, launcher)
        before = cpu_seconds(waiting)
        time.sleep(1.5 * TIMEOUT)
        assert cpu_seconds(waiting) - before < 0.2 * 1.5 * TIMEOUT
        assert launcher.wait(TIMEOUT_SECONDS) == 0, launcher.stderr.read()


def test_a_job_that_is_suspended_as_a_whole_goes_on(job):
    with slowed(job, 3) as launcher:
        pids = pids_once_slow(job, launcher)
        for number, seconds in [(signal.SIGSTOP, TIMEOUT + 1), (signal.SIGCONT, 0)]:
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        assert launcher.wait(TIMEOUT_SECONDS) == 0, launcher.stderr.read()


def test_a_rank_that_outlives_its_job_can_commit_nothing(job):
    """It is held as it commits a shard, and wakes once another job has finished the output."""
    folder = job.output.parent
    environment = fault(job.build, "fsync", "stop", "model-00002-") | tidy_mpi(folder)
    with started(job.command(), environment=environment) as survivor:
        while "fault in" not in survivor.stderr.readline():
            assert survivor.poll() is None
        # As on a file system without locks.
        (job.output / "shardpress" / "lock").unlink()
        job.arguments = ("fp8", None, ())
        expected = job.unbroken()
        job.finish(expected, "--overwrite")
        os.kill(survivor.pid, signal.SIGCONT)
        assert survivor.wait(TIMEOUT_SECONDS) == 1
        assert os.strerror(errno.ENOENT) in survivor.stderr.read()
    assert "already finished" in job.finish(expected).stdout
