"""Writes one workload at a time, and runs the two programs on it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import programs
from children import output_of, say
from generator.checkpoint import write_model
from generator.tokens import write_token_ids
from measure import BenchmarkError, high_water_marks, measure
from scale.workloads import Workload

Record = dict[str, Any]
REPEATS = 3


@dataclass(frozen=True)
class Job:
    recipe: str = "w4a16-gptq"
    ranks: int = 2
    threads: int = 1
    flags: tuple[str, ...] = ()

    def with_flags(self, *flags: str) -> "Job":
        return replace(self, flags=(*self.flags, *flags))


def median_run(runs: Sequence[Record]) -> Record:
    return sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]


def tensor_sizes(folder: Path) -> dict[str, int]:
    sizes = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            sizes[name] = end - begin
    return sizes


class Runner:
    def __init__(self, program: Path, folder: Path, cores: list[int], quick: bool) -> None:
        """All that is large goes under `folder`/work, which `clean` removes."""
        self.program, self.cores, self.quick = program, cores, quick
        self.work, self.log = folder / "work", folder / "log.txt"
        self.model, self.token_ids = self.work / "model", self.work / "ids.jsonl"
        self.output, self.scratch = self.work / "output", self.work / "scratch"
        self.workload = Workload({})

    def clean(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def prepare(self, workload: Workload, headers_only: bool = False) -> int:
        """Replaces the model and the data, and returns the model's bytes."""
        self.workload = workload = workload.shrunk() if self.quick else workload
        self.clean()
        self.scratch.mkdir(parents=True)
        size = write_model(self.model, workload.config, headers_only=headers_only)
        vocabulary = workload.config["vocab_size"]
        write_token_ids(self.token_ids, vocabulary, workload.samples, workload.length)
        return size

    def arguments(self, job: Job) -> list[str]:
        """Returns what `compress` and `plan` both take."""
        arguments = [str(self.model), str(self.output), "--job", job.recipe, *job.flags]
        arguments += ["--device", "cpu", "--threads", str(job.threads)]
        if self.workload.samples:
            arguments += ["--calibration", str(self.token_ids), "--scratch", str(self.scratch)]
            arguments += ["--set", f"calibration.samples={self.workload.samples}"]
            arguments += ["--set", f"calibration.length={self.workload.length}"]
        return arguments

    def timed(self, label: str, command: list[str], environment: dict[str, str]) -> Record:
        say(f"running {label}")
        os.sync()
        measured = measure(command, environment, self.log)
        if measured.outside_load > 0.05:
            say(f"warning: other work took {measured.outside_load:.0%} of the cores meanwhile")
        return asdict(measured)

    def command(self, job: Job, wrapper: Sequence[str] = ()) -> list[str]:
        """Each rank is started through `wrapper`."""
        launcher = programs.pinned_ranks(self.cores[: job.ranks * job.threads], job.ranks)
        return [*launcher, *wrapper, str(self.program), "compress", *self.arguments(job)]

    def compress_until_killed(self, job: Job, seconds: float) -> None:
        say(f"running {job.recipe}, to be killed after {seconds:.1f} s")
        os.sync()
        environment = programs.cpu_environment(job.threads)
        with (
            self.log.open("w") as log,
            subprocess.Popen(
                self.command(job), env=environment, stdout=log, stderr=log
            ) as launcher,
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(seconds)
            for rank in high_water_marks(launcher.pid).keys() - {launcher.pid}:
                os.kill(rank, signal.SIGKILL)
        if (self.output / "config.json").exists():
            raise BenchmarkError("the job finished before it could be killed; run this again")

    def compress(self, job: Job, wrapper: Sequence[str] = ()) -> Record:
        command = self.command(job, wrapper)
        label = f"{job.recipe} on {self.workload.config['model_type']}, {job.ranks} x {job.threads}"
        record = self.timed(label, command, programs.cpu_environment(job.threads))
        report = json.loads((self.output / "shardpress" / "report.json").read_text())
        experts = report.get("experts", [])
        record |= {
            "reported_seconds": report["seconds"],
            "ranks": report["ranks"],
            "snapshots": report["snapshots"],
            "resumed": report["resumed"],
            "checksums": (self.output / "shardpress" / "checksums.json").read_text(),
            "rank_memory_bytes": max(rank["peak_memory_bytes"] for rank in report["ranks"]),
            "experts": len(experts),
            "solved_experts": sum(expert["fallback"] is None for expert in experts),
            "tensor_bytes": sum(tensor_sizes(self.output).values()),
        }
        shutil.rmtree(self.output)
        return record

    def peer_on_mixture(self, batch_size: int) -> Record:
        sizes = (self.workload.samples, self.workload.length)
        task = programs.Task("gptq", self.model, self.token_ids, *sizes, self.cores)
        options = ["--mixture", "--batch-size", str(batch_size), "--dtype", "bfloat16"]
        peer = programs.peer(task, "gptq", self.work, options)
        record = self.timed(
            f"{peer.label}, batches of {batch_size}", peer.command, peer.environment
        )
        # The times compare only if it did the same work.
        wanted = {f"{name}_packed" for name in tensor_sizes(self.model) if "_proj." in name}
        packed = {name for name in tensor_sizes(peer.output) if name.endswith("_packed")}
        if packed != wanted:
            raise BenchmarkError(f"{peer.label} differs on whether to write {min(packed ^ wanted)}")
        shutil.rmtree(peer.output)
        return record | {"batch_size": batch_size}

    def plan(self, arguments: list[str], ranks: int) -> Record:
        """Returns the forecast, and under `answer_seconds` how long it took to make."""
        start = time.monotonic()
        text = output_of([self.program, "plan", *arguments, "--ranks", str(ranks), "--json"])
        return {**json.loads(text), "answer_seconds": time.monotonic() - start}
