"""Runs the built program for the sweep."""

import hashlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Job = dict[str, Any]

CHECKOUT = Path(__file__).resolve().parents[2]
REFUSED = 2


def run(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Returns if the program succeeds or refuses."""
    build = Path(os.environ.get("SHARDPRESS_BUILD", CHECKOUT / "build"))
    command = [build / "bin" / "shardpress", *arguments, "--threads", "1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode not in (0, REFUSED):
        raise RuntimeError(f"{command} ended with {result.returncode}:\n{result.stderr}")
    return result


@dataclass(frozen=True)
class Output:
    folder: Path

    @property
    def engines(self) -> dict[str, str]:
        report = json.loads((self.folder / "shardpress" / "report.json").read_text())
        engines: dict[str, str] = report["engines"]
        return engines

    def digest(self) -> str:
        """Of all that a loader reads."""
        digest = hashlib.sha256()
        for file in [self.folder / "config.json", *sorted(self.folder.glob("*.safetensors"))]:
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def quantized_modules(self) -> list[str]:
        index = json.loads((self.folder / "model.safetensors.index.json").read_text())
        scales = (".weight_scale", ".weight_scale_inv")
        return [name.rpartition(".")[0] for name in index["weight_map"] if name.endswith(scales)]

    def decoded(self) -> Path:
        """A dense copy, made when it is first asked for."""
        if "quantization_config" not in json.loads((self.folder / "config.json").read_text()):
            return self.folder
        copy = self.folder.with_name(self.folder.name + "-decoded")
        if not copy.exists():
            run("convert", self.folder, copy, "--to", "hf").check_returncode()
        return copy


def compress(source: Path, folder: Path, job: Job) -> Output | str:
    """Returns the output, or the message with which the job was refused."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    file = folder.with_name(folder.name + ".json")
    file.write_text(json.dumps(job))
    result = run("compress", source, folder, "--job", file, "--device", "cpu", "--overwrite")
    return result.stderr.strip() if result.returncode == REFUSED else Output(folder)
