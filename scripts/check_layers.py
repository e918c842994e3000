#!/usr/bin/env python3
"""Checks what no compiler does in src/.

A folder may include only those below it, in the order of CMakeLists.txt. No two files may define
one type name in one namespace, since the linker would silently merge their functions. No two files
of a layer may have local functions of one name: compiled as one file, they would be overloads.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = {".cpp", ".h", ".cu", ".cuh", ".in"}
NAMESPACE = re.compile(r"namespace ([\w:]*) ?\{$")
FUNCTION = re.compile(r"(?!constexpr .* k[A-Z]|static_assert)[\w\[][^(=]* [*&]?([a-z_0-9]+)\(")
TYPE = re.compile(r"(?:struct|class|union|enum(?: class)?) (?:alignas\(\w+\) )?([\w:]+)[^;<]*?\{")


def names_defined(lines: list[str], layer: str) -> Iterator[tuple[int, str]]:
    """Those that must be unique. clang-format starts each definition at the left margin."""
    namespaces: list[str] = []
    for number, line in enumerate(lines, start=1):
        if found := NAMESPACE.match(line):
            namespaces.append(found[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif all(namespaces) and (found := TYPE.match(line)):
            yield number, "::".join([*namespaces, found[1]])
        elif not all(namespaces) and (found := FUNCTION.match(line)):
            yield number, f"a local {found[1]}() in {layer}/"


def faults_in(checkout: Path) -> Iterator[str]:
    definers: dict[str, Path] = {}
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
        lines = file.read_text().splitlines()
        for number, defined in names_defined(lines, name.parts[1]):
            if (first := definers.setdefault(defined, name)) != name:
                yield f"{name}:{number}: defines {defined}, as {first} does; rename one"
        for number, line in enumerate(lines, start=1):
            found = re.match(r'\s*#\s*include\s*["<]([^/">]+)/', line)
            if found and (found[1] in above or found[1] == ".."):
                yield f"{name}:{number}: includes {found[1]}/, which is not below {name.parts[1]}/"


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(Path(__file__).resolve().parents[1])) or None)
