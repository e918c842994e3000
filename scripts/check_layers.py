#!/usr/bin/env python3
"""Fail if a folder of src/ includes one that is not below it, in the order of CMakeLists.txt."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = {".cpp", ".h", ".cu", ".cuh", ".in"}


def faults_in(checkout: Path) -> Iterator[str]:
    (order,) = re.findall(r"foreach\(layer ([^)]*)\)", (checkout / "CMakeLists.txt").read_text())
    layers = order.split()
    for file in sorted((checkout / "src").rglob("*")):
        if file.suffix not in SUFFIXES:
            continue
        name = file.relative_to(checkout)
        if name.parts[1] not in layers:
            yield f"{name}: is in no layer that CMakeLists.txt lists"
            continue
        above = layers[layers.index(name.parts[1]) + 1 :]
        for number, line in enumerate(file.read_text().splitlines(), start=1):
            found = re.match(r'\s*#\s*include\s*["<]([^/">]+)/', line)
            if found and (found[1] in above or found[1] == ".."):
                yield f"{name}:{number}: includes {found[1]}/, which is not below {name.parts[1]}/"


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(Path(__file__).resolve().parents[1])) or None)
