"""The accuracy benchmark's results as Markdown."""

from collections.abc import Callable, Mapping

from accuracy.entries import ENTRIES, FORMATS, Peer
from accuracy.goals import KL_GOALS, TIME_GOALS, Goal, ratio
from accuracy.records import Record
from results import table_line

Records = Mapping[str, Record]
Tests = Mapping[str, str]
"""The name of each file of token ids, by title, the main text first."""


def table(labels: tuple[str, ...], figures: tuple[str, ...], lines: list[str]) -> list[str]:
    rule = ("---",) * len(labels) + ("--:",) * len(figures)
    return ["", table_line(labels + figures), table_line(rule), *lines] if lines else []


def entry_line(stored_format: str, name: str, record: Record, tests: Tests) -> str:
    entry, scores = ENTRIES[name], [record.scores[ids] for ids in tests.values()]
    program = "llm-compressor" if isinstance(entry, Peer) else "shardpress"
    return table_line(
        (
            stored_format,
            f"`{name}`",
            f"{program}: {entry.title}",
            *(f"{score['kl']:.4f}" for score in scores),
            f"{scores[0]['perplexity']:.2f}",
            f"{record.size_bytes / 1e6:.1f} MB",
            f"{record.seconds:.0f} s on {record.cores}",
            f"{record.cpu_seconds:.0f} s",
        )
    )


def entry_table(records: Records, tests: Tests) -> list[str]:
    lines = [
        entry_line(group.title, name, records[name], tests)
        for group in FORMATS.values()
        for name in group.entries
        if name in records
    ]
    divergences = tuple(f"KL, {title}" for title in tests)
    figures = (*divergences, "Perplexity", "Size", "Time, cores", "CPU time")
    return table(("Format", "Entry", "Method"), figures, lines)


def goal_lines(
    goal: Goal, records: Records, title: str, figure: Callable[[Record], float]
) -> list[str]:
    found = ratio(goal, records, figure)
    if not found:
        return []
    against = f"`{found.rival}`"
    if len(goal.rivals) > 1:
        run = sum(name in records for name in goal.rivals)
        against += f", the best of {run} run of {len(goal.rivals)}"
    figures = (
        f"{found.value:.3f}",
        f"{goal.limit:g}",
        "yes" if found.value <= goal.limit else "no",
    )
    return [table_line((f"`{goal.entry}`", against, title, *figures))]


def kl_on(ids: str) -> Callable[[Record], float]:
    return lambda record: record.scores[ids]["kl"]


def goal_table(records: Records, tests: Tests) -> list[str]:
    lines = []
    for goal in KL_GOALS:
        for title, ids in tests.items():
            lines += goal_lines(goal, records, f"KL, {title}", kl_on(ids))
    for goal in TIME_GOALS:
        lines += goal_lines(goal, records, "time", lambda record: record.seconds)
        lines += goal_lines(goal, records, "CPU time", lambda record: record.cpu_seconds)
    return table(("Entry", "Against", "Figure"), ("Ratio", "Goal", "Met"), lines)


def markdown(heading: list[str], records: Records, tests: Tests) -> str:
    """Leaves out any record that lacks a score for one of `tests`."""
    records = {
        name: record
        for name, record in records.items()
        if record.scores.keys() >= set(tests.values())
    }
    facts = list(heading)
    if records:
        scores = next(iter(records.values())).scores
        perplexities = (f"{scores[ids]['source_perplexity']:.2f} ({t})" for t, ids in tests.items())
        facts.append(f"Source's perplexity: {', '.join(perplexities)}")
    versions = sorted({record.version for record in records.values()})
    facts += [f"Program: {version}" for version in versions]
    if missing := [name for name in ENTRIES if name not in records]:
        facts.append(f"Not run: {', '.join(missing)}")
    lines = [f"- {fact}" for fact in facts]
    return "\n".join(lines + entry_table(records, tests) + goal_table(records, tests))
