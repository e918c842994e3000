"""A calibrated job that is small, but has enough blocks to be interrupted several times."""

import json
import subprocess
import sys

from private_slurm import CHECKOUT

BLOCKS = 14


def checkpoint_files(output):
    return {path.name: path.read_bytes() for path in output.iterdir() if path.is_file()}


def report_of(output):
    return json.loads((output / "shardpress/report.json").read_text())


class Workload:
    def __init__(self, program, folder):
        self.program = program
        self.model, self.data = folder / "the model", folder / "the ids.jsonl"
        generate = [sys.executable, CHECKOUT / "scripts/generate_model.py", self.model]
        generate += ["--shape=tiny-llama", f"--set=num_hidden_layers={BLOCKS}"]
        generate += ["--token-ids", self.data, "--samples=16", "--length=128"]
        subprocess.run(generate, check=True)
        self.flags = ["--job", "w4a16-gptq", "--calibration", self.data]
        self._unbroken = folder / "unbroken"
        alone = [program, *self.compress(self._unbroken), "--device=cpu", "--threads=1"]
        subprocess.run(alone, check=True)

    def compress(self, output):
        return ["compress", self.model, output, *self.flags]

    def assert_as_unbroken(self, output):
        subprocess.run([self.program, "verify", output, "--threads=1"], check=True)
        found, expected = checkpoint_files(output), checkpoint_files(self._unbroken)
        assert found.keys() == expected.keys()
        assert [name for name in found if found[name] != expected[name]] == []
