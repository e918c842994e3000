"""The linters notice a folder that includes one above it."""

from check_layers import faults_in


def test_only_includes_from_below_pass(tmp_path):
    files = {
        "CMakeLists.txt": "foreach(layer base\n  job)",
        "src/base/a.h": '#include "base/b.h"\n#include <fmt/core.h>\n#include "job/c.h"',
        "src/job/c.cpp": '#include "base/a.h"',
        "src/stray/d.cpp": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(faults_in(tmp_path)) == [
        "src/base/a.h:3: includes job/, which is not below base/",
        "src/stray/d.cpp: is in no layer that CMakeLists.txt lists",
    ]
