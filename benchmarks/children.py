"""The steps that the benchmarks leave to child processes, so as to stay small themselves."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from measure import BenchmarkError
from programs import HERE, cpu_environment


def say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (BenchmarkError, OSError) as error:
        sys.exit(f"bench: error: {error}")


def output_of(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise BenchmarkError(f"`{' '.join(map(str, command))}` failed; its message is above")
    return done.stdout.strip()


def last_json(command: Sequence[str | Path], cores: list[int]) -> Any:
    """Returns the last line of a command's output, parsed; libraries may log before it."""
    environment = {**cpu_environment(len(cores)), "TQDM_DISABLE": "1"}
    return json.loads(output_of(command, environment).splitlines()[-1])


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    download = [f"{sys.prefix}/bin/hf", "download", name, "--quiet"]
    return Path(output_of([*download, "--include=*.json", "--include=*.safetensors"]))


def write_token_ids(model: Path, text: Path, output: Path, *arguments: str) -> None:
    output_of([sys.executable, HERE / "token_ids.py", model, text, output, *arguments])


def score(
    source: Path, checkpoints: Sequence[str], texts: Sequence[Path], cores: list[int], *options: str
) -> Any:
    """Returns the KL and perplexity, by file of token ids and then by folder, the source's too."""
    command: list[str | Path] = [sys.executable, HERE / "quality.py", source, *checkpoints]
    return last_json([*command, *options, "--token-ids", *texts], cores)
