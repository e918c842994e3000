"""Whether the program, under default settings, says truly what transformers does."""

import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from loaders.sweep_jobs import MAIN_JOBS
from loaders.sweep_models import built, outputs_of
from loaders.table import outcome_of
from loaders.verdicts import Subject, Verdicts


@dataclass
class Findings:
    # Of the main jobs: "loads", "fails", "misreads" or "refused".
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


def check(name: str, work: Path, findings: Findings) -> None:
    verdicts = Verdicts(work / "verdicts")
    for job, output in outputs_of(name, work, {}):
        if job.startswith("modelopt"):  # transformers has no reader for it.
            continue
        outcome = "refused"
        if not isinstance(output, str):
            (result,) = verdicts.of_transformers([Subject(name, built(name, work), output)])
            outcome, claim = outcome_of(result), output.engines["transformers"]
            if outcome == "misreads" or (claim != outcome and "fails" in (claim, outcome)):
                findings.faults.append(
                    f"{name}, {job}: the report says {claim}, and it is {result}"
                )
        if job in MAIN_JOBS:
            findings.counts[outcome] += 1
    shutil.rmtree(work / "outputs")
