"""Compares our accuracy with llm-compressor's. scripts/bench-accuracy.sh starts this."""

import os
import platform
import sys
from argparse import Namespace
from pathlib import Path

from accuracy.entries import ENTRIES
from accuracy.options import parse_options
from accuracy.records import digest
from accuracy.report import markdown
from accuracy.runner import Runner
from accuracy.texts import prepare_texts
from children import find_model, output_of, reporting_errors, say
from measure import BenchmarkError
from programs import HERE


def heading(runner: Runner) -> list[str]:
    options = runner.options
    return [
        f"Model: {options.model}" + (", untied" if options.untie else ""),
        f"Calibration: {options.samples} x {options.length} tokens, in {runner.calibration}",
        f"Scored on {options.windows} x {options.test_length} tokens of the test text, and "
        f"{options.other_windows} x {options.test_length} of each other; the source code is "
        f"from Python {platform.python_version()}",
    ]


def run_entries(runner: Runner, names: list[str]) -> list[str]:
    """Goes on after a failure, since a run can take hours, and returns the entries that failed."""
    failed = []
    for name in names:
        try:
            runner.run(name)
        except BenchmarkError as error:
            say(f"error: {name}: {error}")
            failed.append(name)
    return failed


def untied(model: Path, folder: Path) -> Path:
    copy = folder / f"untied-{digest(sorted(model.glob('*.safetensors')))}"
    if not any(copy.glob("*.safetensors")):
        output_of([sys.executable, HERE / "untie.py", model, copy])
    return copy


def benchmark(options: Namespace) -> None:
    os.sched_setaffinity(0, options.cores)
    model = find_model(options.model)
    if options.untie:
        model = untied(model, options.output)
    calibration, tests = prepare_texts(model, options)
    runner = Runner(model, calibration, list(tests.values()), options)
    failed = run_entries(runner, [] if options.report else options.only)

    records = {name: record for name in ENTRIES if (record := runner.kept(name))}
    print(markdown(heading(runner), records, {title: ids.name for title, ids in tests.items()}))
    if failed:
        raise BenchmarkError(f"these entries failed: {', '.join(failed)}")


if __name__ == "__main__":
    with reporting_errors():
        benchmark(parse_options())
