"""Usage: tidy.py CLANG_TIDY BUILD CACHE

Runs clang-tidy on our sources, but for those that passed before with the same settings, flags and
contents of every included file. An empty file in CACHE records each pass.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
Command = dict[str, str]


def output_of(*command: str, folder: str = ".") -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def host_commands(build: Path) -> list[Command]:
    """These cover CUDA files as the emulation compiles them, and nothing that is not built here."""
    return [
        command
        for command in json.loads((build / "compile_commands.json").read_text())
        if " -x cu " not in command["command"] and build not in Path(command["file"]).parents
    ]


@functools.cache
def content_hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def fingerprint(command: Command, build: Path, version: str) -> str:
    words = shlex.split(command["command"])
    del words[words.index("-o") : words.index("-o") + 2]
    rule = output_of(*words, "-M", folder=command["directory"])
    included = [build / name for name in shlex.split(rule.replace("\\\n", ""))[1:]]
    settings = [folder / ".clang-tidy" for folder in Path(command["file"]).parents]
    files = [Path(__file__), *filter(Path.exists, settings), *included]
    flags = shlex.join(words).replace(str(build), "").replace(str(CHECKOUT), "")
    return hashlib.sha256(
        " ".join([version, flags, *map(content_hash, files)]).encode()
    ).hexdigest()


def main(clang_tidy: str, build: Path, cache: Path) -> bool:
    commands = host_commands(build)
    for folder in (build / "tidy", cache):
        folder.mkdir(parents=True, exist_ok=True)
    (build / "tidy/compile_commands.json").write_text(json.dumps(commands))
    version = output_of(clang_tidy, "--version")
    # Clang's omp.h is in a package that conflicts with its other versions, so borrow GCC's, less
    # the one attribute that Clang cannot read.
    gcc_headers = output_of("g++", "-print-file-name=include").strip()
    openmp = [f"--extra-arg=-idirafter{gcc_headers}", "--extra-arg=-D__malloc__(...)=__malloc__"]

    def passes(source: str) -> bool:
        try:
            keys = [
                fingerprint(each, build, version) for each in commands if each["file"] == source
            ]
            if not all((cache / key).exists() for key in keys):
                output_of(clang_tidy, "-p", str(build / "tidy"), "--quiet", *openmp, source)
        except subprocess.CalledProcessError as failure:
            print(failure.stdout or failure.stderr, flush=True)
            return False
        for key in keys:
            (cache / key).touch()
        return True

    # The largest come first, so that no core is left alone with one at the end.
    sources = sorted({command["file"] for command in commands}, key=os.path.getsize, reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(passes, sources)))


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
