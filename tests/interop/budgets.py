"""Helpers for tests of memory budgets and disks."""

import json
import re
import shutil
import struct
from pathlib import Path

import pytest

from program import run, succeeded

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
# The default depends on the machine, and the memory needed on the threads.
ONE_THREAD = ["--threads", 1]


def remedy_bytes(message, flag="--memory"):
    """The budget that a refusal suggests."""
    found = re.search(rf"{flag} (\d+)MB", message.split("remedy:")[1])
    assert found, message
    return int(found[1]) * 10**6


def needed_on_device(program, source, job, data, **options):
    """The least --device-memory, nearer than the whole megabytes that a refusal suggests."""
    message = program.refusal(source, job, data, ["--device-memory", "1MB"], **options)
    return int(float(re.search(r"needs ([\d.]+) MB", message)[1]) * 1e6) + 50_000


def plan_command(program, source, job, data=None, flags=(), output=None):
    """The arguments of `compress`, given to `plan`."""
    executable, _, *arguments = program.compress_command(source, output, job, data, flags)
    return [executable, "plan", *(word for word in arguments if word is not None)]


def plan(program, source, job, data=None, flags=(), output=None, **options):
    command = plan_command(program, source, job, data, [*flags, "--json"], output)
    return json.loads(succeeded(program.start(command, **options)).stdout)


def with_own_disk(folder, size, command, setup=":"):
    """`command` in a mount namespace where `folder` is a new disk of that size."""
    script = f'mount -t tmpfs -o "size=$1" tmpfs "$0" && {setup} && shift && exec "$@"'
    prefix = [*PRIVATE_MOUNTS, "sh", "-ec", script, folder, size]
    if not shutil.which("unshare") or run([*prefix, "true"]).returncode != 0:
        pytest.skip("cannot mount a tmpfs in a namespace of its own")
    return [*prefix, *command]


def logging_reads(build, log):
    return {"LD_PRELOAD": str(build / "test-bin" / "libio_faults.so"), "IO_LOG": str(log)}


def assert_only_headers_read(log):
    reads = [line.split() for line in log.read_text().splitlines()]
    assert reads
    for _, path, offset, count in reads:
        with Path(path).open("rb") as file:
            (header,) = struct.unpack("<Q", file.read(8))
        assert int(offset) + int(count) <= 8 + header, path
