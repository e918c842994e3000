"""Times the refusal of oversized input, and the end of a job in which one rank fails."""

import argparse
import errno
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measure import BenchmarkError
from options import BUILD, CHECKOUT
from oversized_inputs import CAP_BYTES, CASES, DATA, JOB, add_job_and_data
from programs import cpu_environment
from scale.tables import print_table

PROGRAM = BUILD / "bin" / "shardpress"
# The promise of docs/limits.md.
REFUSAL_SECONDS = 2
TIMEOUT_SECONDS = 2
# The kind of fault in tests/interop/io_faults.cpp, and the most seconds until the job has ended.
FAILURES = {
    "A read fails": (str(errno.EIO), 20),
    "It is killed": ("kill", 20),
    "It is stopped": ("stop", TIMEOUT_SECONDS + 8),
    "It is stuck in a read": ("hang", TIMEOUT_SECONDS + 8),
}
WAITING_SHARE_OF_CORE = 0.2


@dataclass(frozen=True)
class Run:
    exit_code: int
    log: str
    cpu_seconds: float
    seconds_after_fault: float


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    bound: float


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(*command: object, **variables: str) -> Run:
    cpu_before, fault_at, log = children_cpu_seconds(), time.monotonic(), ""
    with subprocess.Popen(
        [str(word) for word in command],
        env=cpu_environment(1) | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            if line.startswith("fault in") and "fault in" not in log:
                fault_at = time.monotonic()
            log += line
    cpu_seconds = children_cpu_seconds() - cpu_before
    return Run(process.returncode, log, cpu_seconds, time.monotonic() - fault_at)


def expect(condition: bool, name: str, result: Run) -> None:
    if not condition:
        raise BenchmarkError(f"'{name}' did not go as the tests have it:\n{result.log}")


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model, self.ids, self.output = folder / "model", folder / "ids.jsonl", folder / "out"
        generate = [sys.executable, CHECKOUT / "scripts/generate_model.py", self.model]
        generate += ["--shape=tiny-llama", "--set=num_hidden_layers=4", "--token-ids", self.ids]
        result = run(*generate, "--samples=8", "--length=128")
        expect(result.exit_code == 0, "generating a model", result)

    def refusal(self, name: str) -> Figure:
        damage, _, limit = CASES[name]
        model = shutil.copytree(self.model, self.folder / "damaged")
        add_job_and_data(model)
        damage(model)
        flags = ["--job", model / JOB, "--calibration", model / DATA, "--threads=1"]
        capped = ["prlimit", f"--data={CAP_BYTES}", PROGRAM]
        result = run(*capped, "compress", model, self.output, *flags)
        expect(result.exit_code == 2 and f"the limit of {limit}" in result.log, name, result)
        shutil.rmtree(model)
        return Figure(name, result.cpu_seconds, REFUSAL_SECONDS)

    def with_fault(self, kind: str, reads: int) -> Run:
        """Runs GPTQ on two ranks, and spoils that many of rank 1's reads of the model."""
        shutil.rmtree(self.output, ignore_errors=True)
        return run(
            *("mpirun", "-n", 2, "--oversubscribe", "--bind-to", "none", PROGRAM),
            *("compress", self.model, self.output, "--job=w4a16-gptq", "--calibration", self.ids),
            *("--threads=1", f"--timeout={TIMEOUT_SECONDS}"),
            LD_PRELOAD=str(BUILD / "test-bin" / "libio_faults.so"),
            IO_FAULT=f"pread {kind} 20 {reads} model.safetensors",
            IO_FAULT_RANK="1",
            # A killed rank leaves its shared memory behind.
            OMPI_MCA_btl_vader_backing_directory=str(self.folder),
        )

    def failure(self, name: str) -> Figure:
        kind, bound = FAILURES[name]
        result = self.with_fault(kind, 1000)  # The program tries a failed read again.
        expect(result.exit_code != 0 and "fault in" in result.log, name, result)
        return Figure(name, result.seconds_after_fault, bound)

    def waiting(self) -> Figure:
        reads, seconds_per_read = 10, 0.4
        plain, slowed = self.with_fault("slow", 0), self.with_fault("slow", reads)
        expect(plain.exit_code == 0, "a plain job", plain)
        expect(slowed.exit_code == 0 and slowed.log.count("fault in") == reads, "slow", slowed)
        share = (slowed.cpu_seconds - plain.cpu_seconds) / (reads * seconds_per_read)
        return Figure("Rank 1 reads slowly", max(share, 0), WAITING_SHARE_OF_CORE)


def report(title: str, heading: str, figures: list[Figure]) -> list[str]:
    """Prints a table, and returns the names of the figures that are over their bounds."""
    rows = [
        {
            "Case": each.name,
            heading: f"{each.value:.2f}",
            "Bound": f"{each.bound:g}",
            "Share of the bound": f"{each.value / each.bound:.0%}",
        }
        for each in sorted(figures, key=lambda each: each.value / each.bound, reverse=True)
    ]
    print_table(title, rows)
    return [each.name for each in figures if each.value > each.bound]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-failures.sh", description=__doc__)
    parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder))
            over = report("Input past a limit", "CPU seconds", list(map(bench.refusal, CASES)))
            failures = list(map(bench.failure, FAILURES))
            over += report("One of two ranks fails", "Seconds until the job ends", failures)
            over += report("One of two ranks waits", "Share of a core", [bench.waiting()])
    except BenchmarkError as error:
        sys.exit(f"{parser.prog}: error: {error}")
    if over:
        sys.exit(f"{parser.prog}: over the bound: {', '.join(over)}; is the machine idle?")


if __name__ == "__main__":
    main()
