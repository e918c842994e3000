"""Asks shardpress which tensors a config calls for."""

import json
import os
import shutil
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from generator.tensors import Config, GeneratorError


def find_program() -> Path:
    """The build that is named; else the one of this checkout or installation; else the PATH's."""
    if build := os.environ.get("SHARDPRESS_BUILD"):
        places = [Path(build, "bin/shardpress")]
    else:
        root = Path(__file__).resolve().parents[2]
        is_installed = root.parent.name == "share"
        places = [(root.parents[1] if is_installed else root / "build") / "bin/shardpress"]
        places += [Path(found)] if (found := shutil.which("shardpress")) else []
    for place in places:
        if place.is_file():
            return place
    raise GeneratorError(
        f"{places[0]} is missing, and it lists a model's tensors; build shardpress, "
        "or name its build folder in SHARDPRESS_BUILD"
    )


@lru_cache(maxsize=2)
def describe_text(config: str, program: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config)
        done = subprocess.run(
            [program.absolute(), "describe", "config.json", "--threads=1"],
            cwd=folder,
            # One rank needs none of Open MPI's daemons.
            env={"OMPI_MCA_ess_singleton_isolated": "1"} | os.environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode != 0:
        raise GeneratorError(
            f"{program} cannot describe the config; correct it with --set:\n{done.stderr.strip()}"
        )
    return dict(json.loads(done.stdout))


def describe(config: Config) -> dict[str, Any]:
    """Returns what `shardpress describe` prints."""
    return describe_text(json.dumps(config), find_program())
