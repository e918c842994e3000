"""Writes the manual's tables of loaders from the results."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from loaders import table
from loaders.program import CHECKOUT
from loaders.sweep_jobs import MAIN_JOBS
from loaders.table import Result, Row, outcome_of

PAGE = CHECKOUT / "docs" / "engines.md"
WORDS = {"loads": "Loads", "fails": "Fails", "misreads": "**Misreads**", "untested": "Untested"}
TITLES = {"transformers": "transformers", "vllm": "vLLM"}


def markdown(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def cell(result: Result) -> str:
    cards = re.match(r"(on sm[^:]*):", "" if isinstance(result, str) else result["detail"])
    return WORDS[outcome_of(result)] + (f" {cards[1]}" if cards else "")


def cells(probe: Row) -> tuple[str, ...]:
    vllm, split = cell(probe["vllm"]), cell(probe["vllm split"])
    if split != vllm:
        vllm += f"; on two ranks, {split.lower()}"
    return cell(probe["transformers"]), vllm, cell(probe["sglang"]), cell(probe["trtllm"])


def probe_table() -> str:
    alike = defaultdict(list)
    for name, probe in table.read("probe").items():
        alike[cells(probe)].append(re.sub(r"\b([A-Z]+\d\w*|format fp8|modelopt)\b", r"`\1`", name))
    head = ["Output", "transformers (run)", "vLLM (run)", "SGLang (read)", "TensorRT-LLM (read)"]
    return markdown(head, (["; ".join(names), *row] for row, names in alike.items()))


def swept() -> list[Row]:
    return [row for row in table.read("model").values() if "unbuilt" not in row]


def main_runs(row: Row, engine: str) -> dict[str, str]:
    runs = row[engine].get("runs", {})
    return {
        job: outcome_of(runs.get(job, runs.get(table.ALL_JOBS, "untested"))) for job in MAIN_JOBS
    }


def count_table() -> str:
    versions = next(iter(table.read("versions").values()))["versions"]
    rows = []
    for engine, title in TITLES.items():
        counts = Counter(each for row in swept() for each in main_runs(row, engine).values())
        rows.append([f"{title} {versions[engine]}", *(str(counts[key]) for key in WORDS)])
    types = len({row["type"] for row in swept()})
    return markdown([f"{len(swept())} models of {types} types", *map(str.title, WORDS)], rows)


def exception_table() -> str:
    rows = []
    for engine, title in TITLES.items():
        for outcome in ("misreads", "fails"):
            types = defaultdict(set)
            for row in swept():
                jobs = tuple(job for job, each in main_runs(row, engine).items() if each == outcome)
                types[jobs].add(f"`{row['model']}`")
            rows += [
                [
                    f"{title} {outcome}",
                    "All" if jobs == MAIN_JOBS else ", ".join(jobs),
                    ", ".join(sorted(names)),
                ]
                for jobs, names in sorted(types.items())
                if jobs
            ]
    return markdown(["Result", "Jobs", "Models"], rows)


def page() -> str:
    """The page as it should be, with the tables between their marks made anew."""
    tables = {"probes": probe_table(), "counts": count_table(), "exceptions": exception_table()}
    text = PAGE.read_text()
    for name, body in tables.items():
        before, mark, rest = text.partition(f"<!-- generated: {name} -->\n")
        text = f"{before}{mark}{body}\n{rest[rest.index('<!-- end -->') :]}"
    return text


def update_docs() -> None:
    PAGE.write_text(page())
