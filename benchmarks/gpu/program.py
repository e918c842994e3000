"""Runs shardpress, and reads what it says of the run."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

from gpu.generate import Inputs
from gpu.results import Operation, Profile, Run
from gpu.workload import BEST, JOBS, Workload
from measure import BenchmarkError


@dataclass
class Program:
    command: list[str]
    device: str
    inputs: Inputs
    records: Path
    """Where each run's report and profile are kept, under the name of its output."""

    def run(
        self, job: str, workload: Workload, output: Path, limit: float | None, profile: str = ""
    ) -> Run:
        model, token_ids = self.inputs.of(workload)
        settings = {
            **JOBS[job].settings,
            "calibration.samples": workload.samples,
            "calibration.length": workload.length,
        }
        command = [*self.command, "compress", str(model), str(output)]
        command += ["--calibration", str(token_ids), "--device", self.device]
        command += ["--job", job] if job == BEST else []
        for key, value in settings.items():
            command += ["--set", f"{key}={value}"]
        # A profile that the caller's environment asks for would slow the timed runs.
        environment = os.environ | {"SHARDPRESS_PROFILE": profile}
        try:
            subprocess.run(command, env=environment, stdout=sys.stderr, timeout=limit, check=True)
        except subprocess.TimeoutExpired:
            raise BenchmarkError(f"stopped at its limit of {limit:.0f} s") from None
        except subprocess.CalledProcessError as error:
            raise BenchmarkError(
                f"exit code {error.returncode} from `{shlex.join(command)}`"
            ) from None
        text = (output / "shardpress" / "report.json").read_text()
        (self.records / f"{output.name}-report.json").write_text(text)
        report = json.loads(text)
        rank = report["ranks"][0] | {"seconds": report["seconds"]}
        return Run(**{entry.name: rank[entry.name] for entry in fields(Run)})

    def profile(self, job: str, workload: Workload, output: Path, limit: float | None) -> Profile:
        prefix = self.records / f"{output.name}-profile"
        run = self.run(job, workload, output, limit, profile=str(prefix))
        rows = json.loads(Path(f"{prefix}.0.json").read_text())
        return Profile(job, workload, run.seconds, [Operation(**row) for row in rows])
