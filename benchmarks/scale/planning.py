"""What `plan` foresees against what happens, and its forecasts for models of full size."""

import json
import math
import os
import statistics
import time
from dataclasses import replace
from pathlib import Path

from generator.shapes import SHAPES
from scale import workloads
from scale.runner import REPEATS, Job, Record, Runner, median_run
from scale.tables import print_table, ratio, seconds, size

TIGHT = "mixture, GPTQ, tight memory"
SHORT_DENSE = replace(workloads.DENSE, samples=16)
STATIC_INPUTS = Job("fp8-static", 1, threads=2).with_flags("--set", "kv_cache=null")
JOBS = {
    "dense, GPTQ": (SHORT_DENSE, Job()),
    TIGHT: (workloads.MEDIUM_MIXTURE, Job()),
    "DeepSeek, static FP8, 1 x 2": (workloads.LATENT_MIXTURE, STATIC_INPUTS),
    "dense, Wanda, 2 groups": (SHORT_DENSE, Job("wanda").with_flags("--groups", "2")),
    "dense, FP8, no data": (workloads.TWO_GIGABYTES, Job("fp8")),
}
# Each model of full size, and the counts of GPUs that it is planned for.
FORECASTS = {
    "llama-3.1-405b": (8, 16, 64),
    "deepseek-v3": (8, 16, 64),
    "qwen3.5-27b": (1, 8),
    "qwen3.5-35b-a3b": (1, 8),
    "gemma-4-26b-a4b": (1, 8),
    "nemotron-3-nano-30b-a3b": (1, 8),
    "glm-5": (8, 16),
    "deepseek-v4-flash": (8, 16),
}
CLUSTER_JOB = [
    *("--device", "cuda", "--ranks-per-node", "8", "--job", "w4a16-gptq", "--engine", "any"),
    *("--set", "calibration.samples=512", "--set", "calibration.length=4096"),
]


def tight_budget(loose_plan: Record) -> str:
    """A quarter of the way from the least that works to what the job would like."""
    least, liked = loose_plan["least_memory_bytes"], loose_plan["peak_memory_bytes"]
    return f"{math.ceil((least + max(0, liked - least) / 4) / 1e6)}MB"


def write_rate(probe: Path, total: int) -> float:
    piece = os.urandom(min(total, 2**22))
    os.sync()
    start = time.monotonic()
    with probe.open("wb") as file:
        for _ in range(math.ceil(total / len(piece))):
            file.write(piece)
        os.fsync(file.fileno())
    rate = probe.stat().st_size / (time.monotonic() - start)
    probe.unlink()
    return rate


def disk_rates(runner: Runner, job: Job, total: int) -> list[str]:
    """Flags that state a rank's share of the disk's speed, which `plan` would only assume."""
    rate = statistics.median(write_rate(runner.scratch / "probe", total) for _ in range(REPEATS))
    rates = runner.work / "rates.json"
    rates.write_text(json.dumps({"write_bytes_per_second": rate / job.ranks}))
    return ["--rates", str(rates)]


def comparison(planned: Record, run: Record) -> dict[str, str]:
    memory, taken = run["rank_memory_bytes"], run["reported_seconds"]
    excess = planned["output_bytes"] - run["tensor_bytes"]
    return {
        "Tensor bytes": f"{run['tensor_bytes']:,}",
        "Planned bytes": f"{excess:+,}" if excess else "exact",
        "Memory per rank": size(memory),
        # As a signed difference, so that rounding cannot hide a forecast just under the peak.
        "Planned memory": f"{planned['peak_memory_bytes'] / memory - 1:+.1%}",
        "Time": seconds(taken),
        "Planned / real time": ratio(planned["seconds"], taken),
    }


def plan(runner: Runner) -> Record:
    records, rows = {}, []
    for name, (workload, job) in JOBS.items():
        runner.prepare(workload)
        if name == TIGHT:
            budget = tight_budget(runner.plan(runner.arguments(job), job.ranks))
            name, job = f"{name} ({budget})", job.with_flags("--memory", budget)
        arguments = runner.arguments(job)
        if not workload.samples:
            arguments += disk_rates(runner, job, runner.plan(arguments, job.ranks)["output_bytes"])
        os.sync()
        planned = runner.plan(arguments, job.ranks)
        runs = [runner.compress(job) for _ in range(REPEATS)]
        peak = max(each["rank_memory_bytes"] for each in runs)
        run = median_run(runs) | {"rank_memory_bytes": peak}
        records[name] = {"plan": planned, "run": run}
        rows.append({"Job": name} | comparison(planned, run))
    print_table("The median time and most memory of three runs, and how far `plan` was", rows)
    return records


def forecast(runner: Runner) -> Record:
    records = {}
    for shape, counts in FORECASTS.items():
        runner.prepare(workloads.Workload(SHAPES[shape], samples=0), headers_only=True)
        for ranks in counts:
            arguments = [str(runner.model), *CLUSTER_JOB]
            records[f"{shape}, {ranks} GPUs"] = runner.plan(arguments, ranks)
    rows = [
        {
            "Model": name,
            "Groups": str(planned["groups"]),
            "Time": seconds(planned["seconds"]),
            "Host memory per rank": size(planned["peak_memory_bytes"]),
            "Device memory": size(planned["peak_device_bytes"]),
            "Scratch": size(planned["scratch_bytes"]),
            "Traffic": size(planned["traffic_bytes"]),
            "Output": size(planned["output_bytes"]),
            "Cache a token": f"{planned['serving_cache']['token_bytes'] / 1e3:.1f} kB",
            "Cache a sequence": size(planned["serving_cache"]["sequence_bytes"]),
            "Degrees": ", ".join(map(str, planned["serving_degrees"])),
            "`plan` took": seconds(planned["answer_seconds"]),
        }
        for name, planned in records.items()
    ]
    print_table("Forecasts, not measurements: GPTQ W4A16 with 512 x 4096 tokens", rows)
    return records
