"""Ways to interrupt a job at a chosen point, and checks of what it leaves."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from program import TIMEOUT_SECONDS, assert_same_checkpoint, report_of, started, succeeded

STOPPED = 75
RECORD_PID = 'echo $$ > "$0/pid.$OMPI_COMM_WORLD_RANK"; exec "$@"'


def fault(build, calls, kind, part, first=1, count=1):
    """The environment for a fault; io_faults.cpp lists them."""
    return {
        "LD_PRELOAD": str(build / "test-bin" / "libio_faults.so"),
        "IO_FAULT": f"{calls} {kind} {first} {count} {part}",
    }


def paused(command, environment, action):
    """Runs a command on one rank, and `action` while a fault of the kind "stop" holds it."""
    with started(command, environment=environment) as process:
        state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, process.stderr.read()
        action()
        process.send_signal(signal.SIGCONT)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_until(condition, process):
    """Fails if the process ends first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.args
        time.sleep(0.01)


def has_open(process, file):
    with suppress(FileNotFoundError):  # The process may close a descriptor meanwhile.
        return any(each.samefile(file) for each in Path(f"/proc/{process.pid}/fd").iterdir())
    return False


def tidy_mpi(folder):
    """Killed processes leave their shared memory and sockets behind, so keep those in a folder."""
    return {
        "OMPI_MCA_btl_vader_backing_directory": str(folder),
        "OMPI_MCA_orte_tmpdir_base": str(folder),
    }


def staging(output):
    return output / "shardpress" / "unfinished"


def journal_folder(output):
    return staging(output) / "shardpress-journal"


def records(output, kind):
    lines = [
        line
        for path in sorted(journal_folder(output).glob("*.log"))
        for line in path.read_text().splitlines()
    ]
    parsed = [json.loads(line.split(" ", 1)[1]) for line in lines]
    return [record[kind] for record in parsed if kind in record]


class Job:
    """One command, to be run again and again."""

    def __init__(self, program, build, source, job, data=None, flags=()):
        self.program, self.build = program, build
        self.arguments = (job, data, flags)
        self.source = source
        self.output = program.fresh_path("output")

    def command(self, *flags):
        command = self.program.compress_command(self.source, self.output, *self.arguments)
        return [*command, *flags]

    def run(self, *flags, environment=None, **options):
        environment = tidy_mpi(self.output.parent) | (environment or {})
        return self.program.start(self.command(*flags), environment, **options)

    def with_fault(self, calls, kind, part, *flags, first=1, count=1, rank=None, **options):
        environment = fault(self.build, calls, kind, part, first, count)
        if rank is not None:
            environment["IO_FAULT_RANK"] = str(rank)
        return self.run(*flags, environment=environment, **options)

    def kill_at_shard(self, number, *flags, **options):
        """Kills its writer as it commits the shard. The first is of what is outside the blocks."""
        result = self.with_fault("fsync", "kill", f"model-{number:05}-of-", *flags, **options)
        assert "fault in" in result.stderr and result.returncode != 0, result.stderr
        assert not (self.output / "config.json").exists() or "--overwrite" in flags

    def stop_after_blocks(self, count, *flags, **options):
        """The signal comes as a rank begins to write the last of them, which have a shard each."""
        result = self.with_fault("pwrite", "warn", f"model-{count + 1:05}-of-", *flags, **options)
        assert result.returncode == STOPPED, result.stderr
        return result

    def unbroken(self):
        return self.program.compress(self.source, *self.arguments)

    def finish(self, expected, *flags, **options):
        result = succeeded(self.run(*flags, **options))
        assert_same_output(self.output, expected)
        return result


def assert_same_output(output, expected):
    """The checkpoint, what the job keeps and reports, and no leftovers."""
    assert_same_checkpoint(output, expected)
    names = sorted(path.name for path in (output / "shardpress").iterdir())
    assert names == sorted(path.name for path in (expected / "shardpress").iterdir())
    assert "unfinished" not in names
    for name in {"statistics.h5", "masks.h5", "checksums.json"} & set(names):
        same = (output / "shardpress" / name).read_bytes() == (
            expected / "shardpress" / name
        ).read_bytes()
        assert same, name
    for key in ("modules", "experts"):
        assert report_of(output)[key] == report_of(expected)[key]
