"""The program's commands, as functions that return their reports."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardpress._inputs import Data, Job, Name, data_file, job_arguments, local_model
from shardpress._program import CheckFailed, run

#: What the command prints with --json, or for `compress`, the output's report.json.
Report = dict[str, Any]
#: Any other flag of the command, as in threads=4, device_memory="60GB" or overwrite=True.
Flag = Name | float | bool | None


def as_flags(flags: Mapping[str, Flag]) -> list[str]:
    return [
        "--" + key.replace("_", "-") + ("" if value is True else f"={value}")
        for key, value in flags.items()
        if value is not None and value is not False
    ]


def launcher_for(ranks: int, launcher: Sequence[str] | None) -> Sequence[str]:
    if launcher is None and ranks == 1:
        return ()
    return [*(launcher or ("mpirun", "--bind-to", "none")), "-n", str(ranks)]


def data_flags(folder: str, **data: Data | None) -> list[str]:
    given = {name: each for name, each in data.items() if each is not None}
    return as_flags({name: data_file(each, name, folder) for name, each in given.items()})


def folder_of(output: Name) -> Path:
    return Path(output).expanduser().absolute()


def compress(
    model: Name,
    output: Name,
    job: Job | None = None,
    *,
    calibration: Data | None = None,
    eval: Data | None = None,
    settings: Mapping[str, Any] | None = None,
    ranks: int = 1,
    launcher: Sequence[str] | None = None,
    quiet: bool = False,
    **flags: Flag,
) -> Report:
    """Compresses a model into a folder, or goes on from where the same call was interrupted.

    `settings` are dotted job keys, as for --set. `launcher` replaces mpirun, as in
    ["srun", "--mpi=pmix"], and gets the count of ranks as -n.
    """
    with tempfile.TemporaryDirectory() as folder:
        words = data_flags(folder, calibration=calibration, eval=eval)
        words += [*job_arguments(job, settings), *as_flags(flags)]
        places = [local_model(model), str(folder_of(output))]
        run(["compress", *places, *words], launcher_for(ranks, launcher), quiet)
    report: Report = json.loads((folder_of(output) / "shardpress/report.json").read_bytes())
    return report


def report_of(arguments: list[str], launcher: Sequence[str], quiet: bool) -> Report:
    report: Report = json.loads(run([*arguments, "--json"], launcher, quiet))
    return report


def plan(
    model: Name,
    output: Name | None = None,
    job: Job | None = None,
    *,
    calibration: Data | None = None,
    eval: Data | None = None,
    settings: Mapping[str, Any] | None = None,
    ranks: int = 1,
    quiet: bool = False,
    **flags: Flag,
) -> Report:
    """Checks a job, and forecasts its size, memory and time on so many ranks, starting none."""
    with tempfile.TemporaryDirectory() as folder:
        words = data_flags(folder, calibration=calibration, eval=eval)
        words += [*job_arguments(job, settings), *as_flags({"ranks": ranks, **flags})]
        places = [local_model(model), *([] if output is None else [str(folder_of(output))])]
        return report_of(["plan", *places, *words], (), quiet)


def evaluate(
    model: Name,
    data: Data,
    reference: Name | None = None,
    *,
    max_kl: float | None = None,
    ranks: int = 1,
    launcher: Sequence[str] | None = None,
    quiet: bool = False,
    **flags: Flag,
) -> Report:
    """Measures perplexity, and the KL from a reference. It raises `CheckFailed` above `max_kl`."""
    with tempfile.TemporaryDirectory() as folder:
        words = data_flags(folder, data=data) + as_flags({"max_kl": max_kl, **flags})
        if reference is not None:
            words += as_flags({"reference": local_model(reference)})
        arguments = ["eval", local_model(model), *words]
        report = report_of(arguments, launcher_for(ranks, launcher), quiet)
    if max_kl is not None and report["kl"] > max_kl:
        cause = f"{model}: its KL of {report['kl']:g} is above {max_kl:g}"
        raise CheckFailed(cause, "choose a job that keeps more bits", report)
    return report


def verify(
    output: Name,
    *,
    ranks: int = 1,
    launcher: Sequence[str] | None = None,
    quiet: bool = False,
    **flags: Flag,
) -> Report:
    """Checks an output's files. It raises `CheckFailed` unless they are intact."""
    arguments = ["verify", str(folder_of(output)), *as_flags(flags)]
    report = report_of(arguments, launcher_for(ranks, launcher), quiet)
    if not report["intact"]:
        raise CheckFailed(
            "\n".join(report["faults"]), "copy it again, or run its job again", report
        )
    return report
