"""The benchmark's tasks, in the order in which they run."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from gpu.agreement import compare_outputs
from gpu.baseline import measure_gemm_flops, run_baseline
from gpu.llama import batch_samples
from gpu.program import Program
from gpu.results import Comparison, Results
from gpu.workload import BEST, Mixture, Workload
from measure import BenchmarkError

GEMM_SIZES = {"cuda": 8192, "cpu": 64}
# Shares of the time limit: for all of shardpress's runs, and for one that hangs.
OWN_SHARE = 2 / 3
RUN_SHARE = 1 / 4


def check_pytorch(device: str) -> None:
    if torch.__version__ < "2.8":
        raise BenchmarkError(f"PyTorch {torch.__version__} is too old; install 2.8 or later")
    if device == "cuda" and not torch.cuda.is_available():
        raise BenchmarkError(
            f"PyTorch {torch.__version__} sees no GPU; install a build for this driver's CUDA"
        )


def shortened(job: str, workload: Workload) -> Workload:
    """Keeps each layer's count of tokens, so that the kernels keep their shares of the time."""
    # The last block runs no down projection, so it takes two to see all kernels.
    short = replace(workload, blocks=min(workload.blocks, 1 if job == BEST else 2))
    if isinstance(short, Mixture) and min(short.samples, short.experts // short.top_k) >= 4:
        return replace(short, experts=short.experts // 4, samples=short.samples // 4)
    return short


@dataclass
class Tasks:
    program: Program
    workloads: dict[str, Workload]
    pytorch_device: str
    scratch: Path
    seconds: int | None
    results: Results

    def __post_init__(self) -> None:
        self.start = time.monotonic()

    def in_order(self) -> dict[str, Callable[[], None]]:
        """shardpress goes first and has the card to itself. What tells most comes earliest."""
        tasks: dict[str, Callable[[], None]] = {}

        def add(name: str, task: Callable[[str], None], *jobs: str) -> None:
            tasks.update({f"{j} {name}": partial(task, j) for j in jobs if j in self.workloads})

        add("in shardpress", self.measure, "gptq", "mixture")
        add("by kernel", self.profile, "gptq", "mixture")
        add("in shardpress", self.measure, BEST)
        add("by kernel", self.profile, BEST)
        add("in shardpress", self.measure, "wanda")
        tasks["GEMM rate in PyTorch"] = self.measure_gemm_rate
        add("in PyTorch", self.compare, "mixture", "gptq", "wanda")
        return tasks

    def run_limit(self) -> float | None:
        if self.seconds is None:
            return None
        left = self.start + OWN_SHARE * self.seconds - time.monotonic()
        if left <= 0:
            raise BenchmarkError("not run, since the rest of the time is kept for PyTorch")
        return min(left, RUN_SHARE * self.seconds)

    def measure(self, job: str) -> None:
        workload = self.workloads[job]
        run = self.program.run(job, workload, self.scratch / job, self.run_limit())
        operations = None if job == BEST else workload.needed_operations(job)
        self.results.comparisons[job] = Comparison(job, workload, operations, run)

    def profile(self, job: str) -> None:
        workload, output = shortened(job, self.workloads[job]), self.scratch / f"{job}-short"
        profile = self.program.profile(job, workload, output, self.run_limit())
        self.results.profiles.append(profile)
        shutil.rmtree(output)

    def measure_gemm_rate(self) -> None:
        device = self.pytorch_device
        check_pytorch(device)
        self.results.gemm_flops = measure_gemm_flops(GEMM_SIZES[device], device)

    def warm_up(self, job: str) -> None:
        """Spares PyTorch the loading and choosing of kernels, which shardpress's time includes."""
        workload = self.workloads[job]
        samples = min(workload.samples, batch_samples(workload))
        short = replace(workload, blocks=1, samples=samples)
        if isinstance(short, Mixture):
            # Two blocks, since the last one does not sum its experts.
            short = replace(short, blocks=2, experts=short.top_k)
        inputs = self.program.inputs.of(short)
        output = self.scratch / f"{job}-warm-up"
        run_baseline(job, short, *inputs, output, self.pytorch_device)
        shutil.rmtree(output)

    def compare(self, job: str) -> None:
        device, comparison = self.pytorch_device, self.results.comparisons.get(job)
        if comparison is None:
            raise BenchmarkError("not run, since shardpress has no result to compare")
        check_pytorch(device)
        torch.cuda.empty_cache()
        self.warm_up(job)
        workload = comparison.workload
        inputs = self.program.inputs.of(workload)
        outputs = self.scratch / job, self.scratch / f"{job}-pytorch"
        comparison.baseline = run_baseline(job, workload, *inputs, outputs[1], device)
        comparison.layers = compare_outputs(workload, *inputs, *outputs, device)
        for output in outputs:
            shutil.rmtree(output)
        if differing := comparison.differing_layers:
            raise BenchmarkError(
                f"{job} differs from PyTorch's in {differing[0]} and {len(differing) - 1} more"
            )
