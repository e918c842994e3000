"""The linters notice a folder that includes one above it, and a type that is defined twice."""

from check_layers import faults_in


def faults_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return list(faults_in(folder))


def test_only_includes_from_below_pass(tmp_path):
    files = {
        "CMakeLists.txt": "foreach(layer base\n  run)",
        "src/base/a.h": '#include "base/b.h"\n#include <fmt/format.h>\n#include "run/c.h"',
        "src/run/c.cpp": '#include "base/a.h"',
        "src/stray/d.cpp": "",
    }
    assert faults_of(tmp_path, files) == [
        "src/base/a.h:3: includes run/, which is not below base/",
        "src/stray/d.cpp: is in no layer that CMakeLists.txt lists",
    ]


def within(namespace, text):
    return f"namespace {namespace} {{\n{text}\n}}  // namespace\n".replace("  {", " {")


def test_local_functions_of_one_layer_differ_in_name(tmp_path):
    files = {
        "CMakeLists.txt": "foreach(layer base run)",
        "src/base/a.cpp": within("", "void check(int size) {}\nvoid check(Path file) {}"),
        "src/base/b.cpp": within("", "const Path& check(long size) {}"),
        "src/run/c.cpp": within("", "void check(int size) {}"),
    }
    assert faults_of(tmp_path, files) == [
        "src/base/b.cpp:2: defines a local check() in base/, as src/base/a.cpp does; rename one"
    ]


def test_a_type_is_defined_once_in_a_namespace(tmp_path):
    files = {
        "CMakeLists.txt": "foreach(layer base)",
        "src/base/a.h": within("ours", "struct Pattern {\n};"),
        "src/base/b.h": within("ours", "class Pattern;\nclass Pattern : public Base {\n};"),
        "src/base/c.h": within("ours::inner", "struct Pattern {\n};"),
        "src/base/d.cpp": within("ours", within("", "struct Pattern {\n};")),
    }
    assert faults_of(tmp_path, files) == [
        "src/base/b.h:3: defines ours::Pattern, as src/base/a.h does; rename one"
    ]
