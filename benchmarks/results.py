"""What a benchmark run found, and its Markdown form."""

from dataclasses import dataclass, field

from jobs import JOBS
from measure import Measurement


@dataclass
class Run:
    label: str
    version: str
    command: list[str]
    output: str
    measurement: Measurement
    kl: float | None = None
    perplexity: float | None = None


@dataclass
class Comparison:
    job: str
    needed_operations: dict[str, int]
    peer: Run
    """Its fastest run."""
    ours: list[Run]
    slower_peers: list[Run] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return [*self.slower_peers, self.peer, *self.ours]


@dataclass
class Results:
    model: str
    samples: int
    length: int
    processor: str
    cores: list[int]
    newest_peer: str | None
    sgemm_flops: dict[str, float] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    test_windows: int = 0
    source_perplexity: float | None = None


# PyTorch's threads wait for each other, so the peer loses far more time than other work takes.
TOLERATED_OUTSIDE_LOAD = 0.03

COLUMNS = (
    "Program (ranks x threads)",
    "Time",
    "Speed-up",
    "Share of SGEMM rate",
    "Peak memory",
    "Memory ratio",
    "KL",
    "KL ratio",
    "Perplexity",
)


def table_line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"


def run_line(run: Run, comparison: Comparison, ideal_seconds: float) -> str:
    peer = comparison.peer
    least = min(each.measurement.peak_memory_bytes for each in (peer, *comparison.slower_peers))
    own, theirs = run.measurement, peer.measurement
    return table_line(
        (
            run.label,
            f"{own.seconds:.1f} s",
            f"{theirs.seconds / own.seconds:.2f}",
            f"{ideal_seconds / own.seconds:.1%}",
            f"{own.peak_memory_bytes / 1e6:.0f} MB",
            f"{own.peak_memory_bytes / least:.2f}",
            "-" if run.kl is None else f"{run.kl:.4f}",
            "-" if run.kl is None or not peer.kl else f"{run.kl / peer.kl:.3f}",
            "-" if run.perplexity is None else f"{run.perplexity:.2f}",
        )
    )


def comparison_lines(comparison: Comparison, flops: float) -> list[str]:
    operations = sum(comparison.needed_operations.values())
    ideal_seconds = operations / flops
    return [
        "",
        f"### {JOBS[comparison.job].title}",
        "",
        f"Needs {operations / 1e12:.2f} TFLOP: {ideal_seconds:.1f} s at the SGEMM rate.",
        f"Peer: {comparison.peer.version}.",
        "",
        table_line(COLUMNS),
        table_line(("---",) + ("--:",) * (len(COLUMNS) - 1)),
        *(run_line(run, comparison, ideal_seconds) for run in comparison.runs),
        *(
            f"\n**Disturbed:** other work took {run.measurement.outside_load:.0%} of the cores "
            f"from {run.label}. Repeat this on an idle machine."
            for run in comparison.runs
            if run.measurement.outside_load > TOLERATED_OUTSIDE_LOAD
        ),
    ]


def markdown(results: Results) -> str:
    flops = max(results.sgemm_flops.values())
    rates = ", ".join(f"{name}: {rate / 1e9:.0f}" for name, rate in results.sgemm_flops.items())
    lines = [
        f"- Model: {results.model}, float32, {results.samples} x {results.length} tokens",
        f"- Cores: {len(results.cores)} of {results.processor}",
        f"- SGEMM rate: {flops / 1e9:.0f} GFLOP/s ({rates})",
        f"- Program: {results.comparisons[0].ours[0].version}",
        f"- Newest llm-compressor on the package index: {results.newest_peer or 'unknown'}",
    ]
    if results.source_perplexity is not None:
        lines.append(
            f"- Test text: {results.test_windows} x {results.length} tokens, on which the "
            f"source's perplexity is {results.source_perplexity:.2f}"
        )
    for comparison in results.comparisons:
        lines += comparison_lines(comparison, flops)
    return "\n".join(lines)
