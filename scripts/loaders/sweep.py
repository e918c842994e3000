"""Measures what the loaders do, and writes the table that the program is built with.

scripts/sweep.sh runs the steps in order, and builds the program between them.
"""

import argparse
import re
import sys
from pathlib import Path

from loaders import probes, sweep_check, sweep_gguf, sweep_models, sweep_probes, table, tiny_remote
from loaders.program import CHECKOUT
from loaders.table_docs import update_docs
from loaders.transformers_judge import quieten

ENGINES = ["transformers", "vllm"]


def pinned_versions() -> dict[str, str]:
    files = (CHECKOUT / "requirements" / f"{name}.txt" for name in ("judge", "vllm", "sglang"))
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", "".join(map(Path.read_text, files)), re.MULTILINE))
    return {each: pins[each] for each in ("transformers", "compressed-tensors", "vllm", "sglang")}


def replace(kind: str, rows: list[table.Row], order: list[str]) -> None:
    merged = table.read(kind) | {row[kind]: row for row in rows}
    table.write(kind, [merged[name] for name in order if name in merged])


def check(models: list[str], work: Path) -> None:
    findings = sweep_check.Findings()
    for name in models:
        sweep_check.check(name, work, findings)
    print(f"{len(models)} models, under default settings: {dict(findings.counts)}")
    sys.exit("\n".join(findings.faults) or None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["names", "runs", "probes", "gguf", "check", "docs"])
    parser.add_argument("work", type=Path, help="a folder for models, outputs and verdicts")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="models or probes")
    parser.add_argument("--jobs", nargs="+", metavar="JOB", help="the runs to measure again")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    arguments = parser.parse_args()
    quieten()

    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if arguments.only is None or name in arguments.only]

    names, work, known = sweep_models.model_names(), arguments.work.resolve(), table.read("model")
    swept = chosen([name for name, row in known.items() if "unbuilt" not in row])
    if arguments.step == "names":
        table.write("versions", [{"versions": pinned_versions()}])
        replace("model", sweep_models.describe(chosen(names), work), names)
    elif arguments.step == "runs":
        rows = [known[name] for name in swept]
        sweep_models.run_jobs(rows, work, arguments.engines, arguments.jobs)
        replace("model", rows, names)
    elif arguments.step == "probes":
        every = {probe.name: probe for probe in probes.all_probes()}
        rows = sweep_probes.run_probes([every[name] for name in chosen(list(every))], work)
        replace("probe", rows, list(every))
    elif arguments.step == "gguf":
        if chosen(["gguf"]):
            table.write("format", sweep_gguf.measure(work / "gguf"))
    elif arguments.step == "check":
        check([name for name in swept if name not in tiny_remote.TWINS], work)
    else:
        update_docs()


if __name__ == "__main__":
    main()
