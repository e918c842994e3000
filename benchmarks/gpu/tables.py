"""The Markdown form of the results, with the verdicts on the targets."""

from collections.abc import Sequence

from gpu.results import Comparison, Profile, Results
from gpu.workload import BEST, JOBS
from results import table_line

TARGET_GEMM_SHARE = 0.5
TARGET_MIXTURE_SPEED_UP = 4
LONGEST_OPERATIONS = 15


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> list[str]:
    """The first `labels` columns are aligned left."""
    widths = [max(3, *map(len, column)) for column in zip(heading, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        aligns = [str.ljust] * labels + [str.rjust] * (len(cells) - labels)
        return table_line(tuple(a(c, w) for a, c, w in zip(aligns, cells, widths, strict=True)))

    return ["", *map(line, (heading, rule, *rows))]


def gigabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e9:.1f} GB"


def gemm_share(comparison: Comparison, results: Results, seconds: float) -> float | None:
    # A job that takes no data times no blocks.
    if not (comparison.needed_operations and results.gemm_flops and seconds):
        return None
    return sum(comparison.needed_operations.values()) / seconds / results.gemm_flops


def run_table(comparison: Comparison, results: Results) -> list[str]:
    runs = [run for run in (comparison.ours, comparison.baseline) if run]
    rows = [
        (phase, *(f"{run.phases.get(phase, 0):.3f} s" for run in runs))
        for phase in dict.fromkeys(phase for run in runs for phase in run.phases)
    ]
    for label, seconds in (
        ("blocks alone", [sum(run.block_seconds) for run in runs]),
        ("whole job", [run.seconds for run in runs]),
    ):
        rows.append((label, *(f"{time:.3f} s" for time in seconds)))
        shares = [gemm_share(comparison, results, time) for time in seconds]
        if any(shares):
            cells = (f"{share:.1%}" if share else "-" for share in shares)
            rows.append((f"{label}, share of GEMM rate", *cells))
    rows += [
        ("peak device memory", *(gigabytes(run.peak_device_bytes) for run in runs)),
        ("peak host memory", *(gigabytes(run.peak_memory_bytes) for run in runs)),
        ("spilled to the host", *(gigabytes(run.spilled_bytes) for run in runs)),
        ("spilled to the disk", *(gigabytes(run.scratch_bytes) for run in runs)),
    ]
    return table(("", "shardpress", "PyTorch")[: 1 + len(runs)], rows)


def agreement_line(comparison: Comparison) -> str:
    if not comparison.layers:
        return "The output has not been compared with PyTorch's."
    ratios = [layer.error_ratio for layer in comparison.layers]
    line = "NOT THE SAME JOB" if comparison.differing_layers else "The same job"
    line += f": in {len(ratios)} layers, the output error is {min(ratios):.3f} to "
    line += f"{max(ratios):.3f} times PyTorch's"
    if comparison.job == "wanda":
        least = min(layer.same_zeros for layer in comparison.layers)
        line += f", and at least {least:.2%} of each mask agrees"
    return f"{line}."


def speed_lines(comparison: Comparison, results: Results) -> list[str]:
    def verdict(figure: float | None, target: float) -> str:
        if figure is None:
            return "not judged, since PyTorch's figure is missing"
        if comparison.differing_layers:
            return "not judged, since the outputs differ"
        if not (results.on_gpu and comparison.has_default_shapes):
            return "not judged, since it is for the default shapes on a GPU"
        return "met" if figure >= target else "NOT MET"

    seconds = comparison.ours.seconds
    share = gemm_share(comparison, results, seconds)
    speed_up = comparison.baseline.seconds / seconds if comparison.baseline else None
    lines = []
    if share:
        lines.append(f"shardpress runs at {share:.1%} of the GEMM rate.")
    if speed_up:
        lines.append(f"shardpress runs at {speed_up:.2f} times PyTorch's speed.")
    if comparison.job == "gptq":
        target = TARGET_GEMM_SHARE
        lines.append(f"Target of {target:.0%} of the GEMM rate: {verdict(share, target)}.")
    if comparison.job == "mixture":
        target = TARGET_MIXTURE_SPEED_UP
        lines.append(f"Target of {target} times PyTorch's speed: {verdict(speed_up, target)}.")
    return lines


def job_section(comparison: Comparison, results: Results) -> list[str]:
    lines = ["", f"### {JOBS[comparison.job].title}", ""]
    lines.append(f"- Workload: {comparison.workload.describe()}")
    if comparison.needed_operations:
        lines.append(f"- Needs: {sum(comparison.needed_operations.values()) / 1e12:.4g} TFLOP")
    lines.append(f"- shardpress on: {comparison.ours.device}")
    if comparison.baseline:
        lines.append(f"- PyTorch on: {comparison.baseline.device}")
    lines += run_table(comparison, results)
    if comparison.job != BEST:
        lines += ["", agreement_line(comparison), *speed_lines(comparison, results)]
    return lines


def profile_section(profile: Profile) -> list[str]:
    total = sum(row.seconds for row in profile.operations)
    longest = sorted(profile.operations, key=lambda row: -row.seconds)[:LONGEST_OPERATIONS]
    rows = [
        (row.operation, row.phase, str(row.calls), f"{row.seconds:.3f} s")
        + (f"{row.seconds / profile.seconds:.1%}",)
        for row in longest
    ]
    return [
        *("", f"### Times by kernel: {profile.job}", ""),
        f"- Workload: {profile.workload.describe()}",
        f"- The job took {profile.seconds:.3f} s, and all operations {total:.3f} s",
        *table(("Operation", "Phase", "Calls", "Time", "Of the job"), rows, labels=2),
    ]


def markdown(results: Results) -> str:
    lines = [f"- PyTorch: {results.pytorch}"]
    if results.gemm_flops:
        lines.append(f"- PyTorch's bfloat16 GEMM rate: {results.gemm_flops / 1e12:.3g} TFLOP/s")
    lines += [f"- FAILED: {task}: {cause}" for task, cause in results.failures.items()]
    if results.unfinished:
        lines.append(f"- UNFINISHED: {'; '.join(results.unfinished)}")
    for profile in results.profiles:
        lines += profile_section(profile)
    # The targets come last, where the end of a log shows them.
    for comparison in reversed(results.comparisons.values()):
        lines += job_section(comparison, results)
    return "\n".join(lines)
