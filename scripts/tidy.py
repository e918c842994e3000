"""Usage: tidy.py CLANG_TIDY BUILD CACHE [FOLDER...]

Runs clang-tidy on our sources, or on those in some folders of the checkout. It skips what passed
before with the same settings, flags and contents of every included file; an empty file in CACHE
records each pass.

The sources of a unity build are checked together, which is several times as fast. They are joined
into one file and not included, because some checks examine the main file only.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SETTINGS = CHECKOUT / ".clang-tidy"


@dataclass(frozen=True)
class Unit:
    """A translation unit: one source, or a unity file with the sources that it includes."""

    file: Path
    sources: list[Path]
    folder: str
    compiler: str
    flags: list[str]


def output_of(*command: str | Path, folder: str = ".") -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def unit_of(entry: dict[str, str]) -> Unit:
    file = Path(entry["file"])
    compiler, *flags = shlex.split(entry["command"])
    for option in ("-o", "-c"):
        del flags[flags.index(option) : flags.index(option) + 2]
    sources = [file]
    if file.parent.name == "Unity":
        sources = [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]
    return Unit(file, sources, entry["directory"], compiler, flags)


def host_units(build: Path) -> list[Unit]:
    """Returns what the host's compiler builds, which includes the emulated CUDA files."""
    entries = json.loads((build / "compile_commands.json").read_text())
    units = [unit_of(entry) for entry in entries if " -x cu " not in entry["command"]]
    for unit in units:
        unit.sources[:] = [source for source in unit.sources if build not in source.parents]
    return [unit for unit in units if unit.sources]


@functools.cache
def content_hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def fingerprint(unit: Unit, build: Path, version: str) -> str:
    rule = output_of(unit.compiler, *unit.flags, "-M", unit.file, folder=unit.folder)
    included = [build / name for name in shlex.split(rule.replace("\\\n", ""))[1:]]
    # A unity file names the checkout, and would keep other checkouts from sharing the record.
    included = [file for file in included if file.parent.name != "Unity"]
    files = [Path(__file__), SETTINGS, *included]
    flags = shlex.join(unit.flags).replace(str(build), "").replace(str(CHECKOUT), "")
    return hashlib.sha256(
        " ".join([version, flags, *map(content_hash, files)]).encode()
    ).hexdigest()


def join(sources: list[Path], joined: Path) -> list[str]:
    """Writes the sources into one file, and returns the `file:line` of each of its lines."""
    lines, origins = [], []
    for source in sources:
        for number, line in enumerate(source.read_bytes().splitlines(), start=1):
            lines.append(line + b"\n")
            origins.append(f"{source}:{number}")
    joined.write_bytes(b"".join(lines))
    return origins


def findings_in(unit: Unit, clang_tidy: str, flags: list[str]) -> str:
    """Returns clang-tidy's report in terms of the sources, or nothing if the unit passes."""
    file, origins = unit.sources[0], []
    if len(unit.sources) > 1:
        file = unit.file.with_name("joined.cpp")
        origins = join(unit.sources, file)
    beside = sorted({f"-iquote{source.parent}" for source in unit.sources})
    command = [clang_tidy, "--quiet", f"--config-file={SETTINGS}", str(file), "--"]
    try:
        output_of(*command, *unit.flags, *beside, *flags, folder=unit.folder)
    except subprocess.CalledProcessError as failure:
        report: str = failure.stdout or failure.stderr or str(failure)
        if origins:
            place = rf"{re.escape(str(file))}:(\d+)"
            report = re.sub(place, lambda found: origins[int(found[1]) - 1], report)
        return report
    return ""


def main(clang_tidy: str, build: Path, cache: Path, folders: list[str]) -> bool:
    units = host_units(build)
    chosen: list[Unit] = []
    for folder in folders:
        wanted = CHECKOUT / folder
        found = [unit for unit in units if any(s.is_relative_to(wanted) for s in unit.sources)]
        if not found:
            sys.exit(f"{folder} has no C++ source; name a folder such as src/io or tests/io")
        chosen += [unit for unit in found if unit not in chosen]
    cache.mkdir(parents=True, exist_ok=True)
    version = output_of(clang_tidy, "--version")
    # Clang's omp.h is in a package that conflicts with its other versions, so borrow GCC's, less
    # the one attribute that Clang cannot read.
    gcc_headers = output_of("g++", "-print-file-name=include").strip()
    openmp = [f"-idirafter{gcc_headers}", "-D__malloc__(...)=__malloc__"]

    def passes(unit: Unit) -> bool:
        try:
            record = cache / fingerprint(unit, build, version)
        except subprocess.CalledProcessError as failure:
            print(failure.stderr, flush=True)
            return False
        if not record.exists() and (findings := findings_in(unit, clang_tidy, openmp)):
            print(findings, flush=True)
            return False
        record.touch()
        return True

    # The largest come first, so that no core is left alone with one at the end.
    units = sorted(chosen or units, key=lambda unit: -sum(map(os.path.getsize, unit.sources)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(passes, units)))


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3]), sys.argv[4:]))
