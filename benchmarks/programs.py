"""How each of the two programs is started on a job."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent

DROPPED_RECIPES = ("wanda", "sparsegpt")
"""Those that only an older llm-compressor has; see requirements/wanda-peer.txt."""


@dataclass(frozen=True)
class Task:
    """What both programs are given."""

    job: str
    model: Path
    token_ids: Path
    samples: int
    length: int
    cores: list[int]


@dataclass(frozen=True)
class Invocation:
    label: str
    command: list[str]
    environment: dict[str, str]
    version_command: list[str]
    output: Path


def cpu_environment(threads: int) -> dict[str, str]:
    return {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }


def pinned_ranks(cores: list[int], ranks: int) -> list[str]:
    """Returns the start of a command line that gives each rank an equal share of the cores."""
    threads = len(cores) // ranks
    shares = [cores[rank * threads : (rank + 1) * threads] for rank in range(ranks)]
    pin = [str(HERE / "pin_rank.sh"), "/".join(",".join(map(str, share)) for share in shares)]
    return ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", "none", *pin]


def shardpress(
    task: Task,
    program: Path,
    ranks: int,
    folder: Path,
    settings: Mapping[str, object],
    recipe: str | None = None,
) -> Invocation:
    threads = len(task.cores) // ranks
    output = folder / f"{task.job}-shardpress-{ranks}x{threads}"
    settings = {**settings, "calibration.samples": task.samples, "calibration.length": task.length}
    compress = [str(program), "compress", str(task.model), str(output)]
    compress += ["--calibration", str(task.token_ids), "--device", "cpu", "--threads", str(threads)]
    if recipe:
        compress += ["--job", recipe]
    for key, value in settings.items():
        compress += ["--set", f"{key}={value}"]

    return Invocation(
        label=f"shardpress, {ranks} x {threads}",
        command=[*pinned_ranks(task.cores, ranks), *compress],
        environment=cpu_environment(threads),
        version_command=[str(program), "--version"],
        output=output,
    )


def peer(
    task: Task, recipe: str, folder: Path, options: Sequence[str], python: Path | None = None
) -> Invocation:
    """`python` has the release to run with; by default it is the judge's."""
    output = folder / f"{task.job}-llm-compressor"
    environment = cpu_environment(len(task.cores))
    if recipe in DROPPED_RECIPES:
        environment["PYTHONPATH"] = str(Path(sys.prefix, "wanda-peer"))
        python = None
    script = [str(python or sys.executable), str(HERE / "peer.py")]
    arguments = [recipe, str(task.model), str(task.token_ids), str(output)]
    return Invocation(
        label="llm-compressor",
        command=[*script, *arguments, *options],
        environment=environment,
        version_command=[*script, "--version"],
        output=output,
    )
