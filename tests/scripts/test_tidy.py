"""clang-tidy misses nothing in a unity build, and its findings name the source and its line."""

import json
import re
import shutil
from pathlib import Path

import pytest

import tidy

CLANG_TIDY = shutil.which("clang-tidy-22") or ""
pytestmark = pytest.mark.skipif(not CLANG_TIDY, reason="scripts/lint.sh installs clang-tidy-22")

# All but the last of these findings are made in the main file only.
PLANTED = """#include <stdlib.h>
namespace other { int value(); }
using other::value;
namespace { constexpr int kUnused = 1; }
int* nothing() { return 0; }
"""
FINDINGS = {
    (1, "modernize-deprecated-headers"),
    (3, "misc-unused-using-decls"),
    (4, "clang-diagnostic-unused-const-variable"),
    (5, "modernize-use-nullptr"),
}


def test_findings_in_a_unity_build(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    first, second, build = tmp_path / "first.cpp", tmp_path / "second.cpp", tmp_path / "build"
    first.write_text("int one() { return 1; }\n\nint two() { return 2; }")
    second.write_text("int three() { return 3; }\n")
    unity = build / "Unity" / "unity_0_cxx.cxx"
    unity.parent.mkdir(parents=True)
    unity.write_text(f'#include "{first}"\n#include "{second}"\n')
    command = f"g++ -std=c++20 -Wall -o unity.o -c {unity}"
    entry = {"directory": str(build), "file": str(unity), "command": command}
    (build / "compile_commands.json").write_text(json.dumps([entry]))
    assert tidy.main(CLANG_TIDY, build, tmp_path / "cache", [])

    second.write_text(PLANTED)

    assert not tidy.main(CLANG_TIDY, build, tmp_path / "cache", [])
    pattern = rf"^{re.escape(str(second))}:(\d+):\d+: error: .* \[([\w-]+)"
    found = re.findall(pattern, capsys.readouterr().out, re.MULTILINE)
    assert {(int(line), check) for line, check in found} == FINDINGS
