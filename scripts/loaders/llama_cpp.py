"""Runs llama.cpp's programs, as scripts/common.sh installs them."""

import json
import os
import subprocess
import tempfile
from array import array
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "shardpress"
FOLDER = CACHE / "llama.cpp"
OWN_PROGRAMS = os.environ.get("SHARDPRESS_LLAMA_CPP")
"""A folder with the programs of another build, such as one that uses this processor's AVX2."""
# Only with these does llama.cpp keep attention in float32.
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


class LlamaCppError(Exception):
    pass


def is_installed() -> bool:
    return bool(OWN_PROGRAMS) or (FOLDER / "pins.txt").exists()


def program(name: str) -> Path:
    return Path(OWN_PROGRAMS or FOLDER / "bin") / f"llama-{name}"


def run(name: str, *arguments: str | Path) -> str:
    result = subprocess.run(
        [program(name), *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise LlamaCppError(f"llama-{name} failed:\n{result.stderr[-3000:]}")
    return result.stdout


def token_ids(model: Path, text: str) -> list[int]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        flags = ["--ids", "--no-escape", "--log-disable"]
        ids: list[int] = json.loads(run("tokenize", "--model", model, "--file", file.name, *flags))
    return ids


def last_logits(model: Path, prompt: str) -> list[float]:
    """Those of the token after the prompt."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--save-logits", "--logits-output-dir", folder, "--threads", "1", "--no-warmup"]
        flags += ["--ctx-size", "256", "--fit", "off", *EXACT]
        run("debug", "--model", model, "--prompt", prompt, *flags)
        (file,) = (each for each in Path(folder).glob("*.bin") if "-tokens" not in each.name)
        return list(array("f", file.read_bytes()))
