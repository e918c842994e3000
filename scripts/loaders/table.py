"""The table of what loaders do, which the program is built with: a JSON object on each line."""

import json
from typing import Any

from loaders.program import CHECKOUT

Row = dict[str, Any]
Result = str | dict[str, Any]

FILE = CHECKOUT / "src" / "engine" / "loaders.jsonl"
# Among a model's runs, this stands for every job.
ALL_JOBS = "all"
KINDS = ("versions", "probe", "format", "model")


def result(outcome: str, detail: str = "", **flags: bool) -> Result:
    more = {key: True for key, is_set in flags.items() if is_set}
    if outcome == "loads" or not (detail or more):
        return outcome
    return {"outcome": outcome, "detail": detail} | more


def outcome_of(entry: Result) -> str:
    return entry if isinstance(entry, str) else str(entry["outcome"])


def read(kind: str) -> dict[str, Row]:
    """The probes or the models, by name."""
    rows = map(json.loads, FILE.read_text().splitlines())
    return {str(row[kind]): row for row in rows if kind in row}


def write(kind: str, rows: list[Row]) -> None:
    """Replaces all rows of one kind."""
    kept = {each: list(read(each).values()) for each in KINDS} | {kind: rows}
    lines = [json.dumps(row, separators=(",", ":")) for each in KINDS for row in kept[each]]
    FILE.write_text("\n".join(lines) + "\n")
