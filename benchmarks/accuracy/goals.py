"""The ratios by which our recipes are judged, and the most that each may be."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from accuracy.entries import FORMATS, Peer
from accuracy.records import Record


@dataclass(frozen=True)
class Goal:
    entry: str
    rivals: tuple[str, ...]
    """The ratio is to the lowest of these."""
    limit: float


@dataclass(frozen=True)
class Ratio:
    value: float
    rival: str


def peers(stored_format: str) -> tuple[str, ...]:
    entries = FORMATS[stored_format].entries
    return tuple(name for name, entry in entries.items() if isinstance(entry, Peer))


KL_GOALS = (
    Goal("w4a16-best", ("peer-w4a16-gptq",), 0.75),
    Goal("w4a16-best", peers("w4a16"), 0.9),
    Goal("nvfp4-best", peers("nvfp4"), 0.9),
    Goal("w4a16-all", peers("w4a16"), 0.75),
    Goal("nvfp4-written", peers("nvfp4"), 0.75),
    Goal("nvfp4-all", peers("nvfp4"), 0.75),
    Goal("150mb", ("w4a16-best",), 0.8),
    Goal("2of4-best", peers("2of4"), 0.9),
    Goal("2of4-sparsegpt", ("peer-2of4-sparsegpt",), 1.05),
    Goal("w4a16-awq", ("peer-w4a16-awq",), 1.05),
    Goal("w8a8-smoothquant", peers("w8a8"), 1.05),
)
TIME_GOALS = (
    Goal("w4a16-best", ("w4a16-gptq",), 4),
    Goal("w4a16-all", ("peer-w4a16-autoround-light",), 0.25),
)


def ratio(
    goal: Goal, records: Mapping[str, Record], figure: Callable[[Record], float]
) -> Ratio | None:
    """Returns None until the entry and at least one of its rivals have been run."""
    rivals = {name: figure(records[name]) for name in goal.rivals if name in records}
    if goal.entry not in records or not rivals:
        return None
    best = min(rivals, key=rivals.__getitem__)
    return Ratio(figure(records[goal.entry]) / rivals[best], best)
