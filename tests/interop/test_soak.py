"""Kills at random moments. SHARDPRESS_SOAK_KILLS=200 makes it the full soak."""

import contextlib
import os
import random
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoConfig

from interruptions import RECORD_PID, Job, assert_same_output, tidy_mpi
from mixtures import GPTQ, MIXTRAL, write_released
from program import TIMEOUT_SECONDS, assert_same_checkpoint, started, succeeded
from tiny_models import decoder_config, random_rows, write_model, write_rows

KILLS = int(os.environ.get("SHARDPRESS_SOAK_KILLS", "10"))
SEED = int(os.environ.get("SHARDPRESS_SOAK_SEED", "7"))
MPIRUN_NOTICE = re.compile(rb"-{20,}\n.*?-{20,}\n", re.DOTALL)


def jobs(folder):
    dense = write_model(folder / "dense", decoder_config(num_hidden_layers=16), torch.bfloat16)
    wide = decoder_config(num_hidden_layers=24, hidden_size=256, intermediate_size=1024)
    data = write_rows(folder / "ids.jsonl", random_rows([128] * 12))
    return [
        (dense, GPTQ, data),
        (dense, "2of4-best", data),
        (dense, {"prune": {"owl": {}}, "keep": ["masks", "statistics"]}, data),
        (write_released(folder / "experts", MIXTRAL | {"num_hidden_layers": 8}), GPTQ, data),
        (write_model(folder / "wide", wide), {"quantize": {"scheme": "NVFP4A16"}}, None),
    ]


def signal_if_ours(pid, number, output):
    """The id may have passed to another process, which does not have our output in its command."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        if str(output).encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, number)


def exit_code(launcher, log, start):
    """Open MPI 4.1's mpirun can lock up if a rank dies while connecting to it, in MPI_Init."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return launcher.wait(20)
    # It may first report the rank's death, between two rules. Any other line is a rank's.
    lines = MPIRUN_NOTICE.sub(b"", log.read_bytes()[start:]).splitlines()
    if lines and all(b"PMIX ERROR" in line for line in lines):
        print(f"killed an mpirun that locked up: {lines[0].decode()}")
        launcher.kill()
    return launcher.wait(TIMEOUT_SECONDS)


def interrupt(job, chance, seconds, number, every_rank):
    """Starts the job, and signals a rank or the launcher. Returns the victim, if it was in time."""
    folder, ranks = job.output.parent, chance.randint(1, 4)
    for old in folder.glob("pid.*"):
        old.unlink()
    command = ["sh", "-c", RECORD_PID, folder, *job.command("--threads", 1)]
    files = [folder / f"pid.{rank if ranks > 1 else ''}" for rank in range(ranks)]
    # A run this short would take no timed snapshot.
    snapshots = {"SHARDPRESS_SNAPSHOTS": chance.choice(["on-stop", "every-block"])}
    path = folder / "log.txt"
    start = path.stat().st_size if path.exists() else 0
    with (
        path.open("a") as log,
        started(command, ranks, tidy_mpi(folder) | snapshots, stdout=log, stderr=log) as launcher,
    ):
        while not all(file.exists() and file.read_text() for file in files):
            assert launcher.poll() is None or ranks == 1, path.read_text()
            time.sleep(0.002)
        pids = [int(file.read_text()) for file in files]
        every_rank += [(pid, job.output) for pid in pids]
        victim = "launcher" if ranks > 1 and chance.random() < 0.4 else "rank"
        time.sleep(chance.uniform(0, seconds))
        signal_if_ours(
            launcher.pid if victim == "launcher" else chance.choice(pids), number, job.output
        )
        return victim if exit_code(launcher, path, start) != 0 else None


def test_kills_at_random_moments_end_in_the_bytes_of_an_unbroken_run(program, build, tmp_path):
    chance, kills, every_rank = random.Random(SEED), Counter(), []
    candidates, unbroken, finished = jobs(tmp_path), {}, 0
    try:
        while kills.total() < KILLS:
            choice = chance.randrange(len(candidates))
            job = Job(program, build, *candidates[choice])
            if choice not in unbroken:
                start = time.monotonic()
                unbroken[choice] = (
                    program.compress(*candidates[choice], ranks=2),
                    time.monotonic() - start,
                )
            expected, seconds = unbroken[choice]
            while kills.total() < KILLS and not (job.output / "config.json").exists():
                number = chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGUSR1])
                victim = interrupt(job, chance, 0.7 * seconds, number, every_rank)
                if victim and number != signal.SIGUSR1:
                    kills[victim, number.name] += 1
                if not victim:
                    # The unbroken run may have been timed on a busier machine.
                    unbroken[choice] = (expected, 0.9 * seconds)
                try:
                    AutoConfig.from_pretrained(job.output, local_files_only=True)
                except (OSError, ValueError):
                    continue
                assert_same_checkpoint(job.output, expected)
            succeeded(job.run(ranks=chance.randint(1, 4)))
            assert_same_output(job.output, expected)
            assert "shardpress: error" not in (job.output.parent / "log.txt").read_text()
            finished += 1
    finally:
        for pid, output in every_rank:
            signal_if_ours(pid, signal.SIGKILL, output)
    print(f"\n{finished} jobs finished after these kills: {dict(kills)}")
