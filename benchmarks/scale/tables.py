"""Formats the results as Markdown."""

from collections.abc import Sequence


def seconds(value: float) -> str:
    return f"{value / 3600:.1f} h" if value >= 3600 else f"{value:.1f} s"


def size(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value / 1e9:,.1f} GB" if value >= 2e9 else f"{value / 1e6:.0f} MB"


def ratio(value: float, reference: float) -> str:
    return f"{value / reference:.2f}"


def print_table(title: str, rows: Sequence[dict[str, str]]) -> None:
    """Each row maps the columns' headings to its cells."""
    lines = [list(rows[0]), ["---"] + ["--:"] * (len(rows[0]) - 1)]
    lines += [list(row.values()) for row in rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
