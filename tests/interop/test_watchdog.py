"""A rank that is stopped or stuck ends the job and is named. A slow one is waited for."""

import errno
import os
import re
import signal
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from holds import Holds
from interruptions import RECORD_PID, Job, fault, staging, tidy_mpi, wait_until
from mixtures import GPTQ
from program import TIMEOUT_SECONDS, started, succeeded, the_error
from tiny_models import decoder_config, write_model

TIMEOUT = 2
FLAGS = ["--timeout", TIMEOUT, "--threads", 1]
BLOCKS = 4


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("model") / "model", decoder_config(num_hidden_layers=BLOCKS)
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
    assert time.monotonic() - start > TIMEOUT
    message = the_error(result, exit_code=1)
    assert message.startswith(f"rank {rank} on {socket.gethostname()}:") and cause in message
    assert f" for {TIMEOUT} s" in message
    assert f"rank {rank} on" in (staging(job.output) / "shardpress/log.txt").read_text()
    assert "resuming" in job.finish(job.unbroken(), ranks=2).stderr


def test_a_slow_rank_is_waited_for(job):
    """Rank 1 takes 0.4 s for each of ten reads, which is twice the time-out in all."""
    result = job.with_fault(
        "pread", "slow", job.source, *FLAGS, first=10, count=10, rank=1, ranks=2
    )
    assert succeeded(result).stderr.count("fault in") == 10


@contextmanager
def held(job, hold_at, *flags):
    """Yields the ids of two ranks while the job is held, and then has the job succeed."""
    folder = job.output.parent
    holds = Holds(job.build, folder / "holds")
    hold = hold_at(holds)
    # Without this setting of the other tests, MPI's own waits would spin.
    environment = holds.environment | tidy_mpi(folder) | {"OMPI_MCA_mpi_yield_when_idle": "0"}
    command = ["sh", "-c", RECORD_PID, folder, *job.command(*flags)]
    with started(command, 2, environment) as launcher:
        wait_until(hold.is_reached, launcher)
        yield launcher, [int((folder / f"pid.{rank}").read_text()) for rank in range(2)]
        hold.release()
        assert launcher.wait(TIMEOUT_SECONDS) == 0, launcher.stderr.read()


def sleeps_of(pid):
    """How often the main thread has given up its core of its own accord."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])


def test_a_waiting_rank_sleeps_instead_of_spinning(job):
    # Rank 1 commits the second shard, which is the first block's.
    with held(job, lambda holds: holds.at_block(job.output, 1, BLOCKS)) as (launcher, (waiting, _)):
        before = sleeps_of(waiting)
        wait_until(lambda: sleeps_of(waiting) > before + 500, launcher)


def test_a_job_that_is_suspended_as_a_whole_goes_on(job, calibration):
    # The main thread reads the data, so the watchdog takes its polling of the hold for work.
    with held(job, lambda holds: holds.at(calibration), *FLAGS) as (_, pids):
        for number, seconds in [(signal.SIGSTOP, TIMEOUT + 1), (signal.SIGCONT, 1)]:
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)


def test_a_rank_that_outlives_its_job_can_commit_nothing(job):
    """It is held as it commits a shard, and wakes once another job has finished the output."""
    folder = job.output.parent
    environment = fault(job.build, "fsync", "stop", "model-00002-") | tidy_mpi(folder)
    with started(job.command(), environment=environment) as survivor:
        state = os.waitid(os.P_PID, survivor.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, survivor.stderr.read()
        # As on a file system without locks.
        (job.output / "shardpress" / "lock").unlink()
        job.arguments = ("fp8", None, ())
        expected = job.unbroken()
        job.finish(expected, "--overwrite")
        os.kill(survivor.pid, signal.SIGCONT)
        assert survivor.wait(TIMEOUT_SECONDS) == 1
        assert os.strerror(errno.ENOENT) in survivor.stderr.read()
    assert "already finished" in job.finish(expected).stdout
