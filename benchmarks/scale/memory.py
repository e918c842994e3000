"""Memory under a hard limit, and as the model and the data grow."""

from dataclasses import replace

from scale.cgroups import capped_ranks
from scale.runner import Job, Record, Runner
from scale.tables import print_table, ratio, seconds, size
from scale.workloads import EIGHT_GIGABYTES, NARROW_MIXTURE

HARD_LIMIT = 1_000_000_000
LEVEL_BUDGET = "150MB"


def cap(runner: Runner) -> Record:
    job = Job()  # With no --memory, the program must find the limit itself.
    with capped_ranks(job.ranks, HARD_LIMIT) as wrapper:
        source_bytes = runner.prepare(EIGHT_GIGABYTES)
        run = runner.compress(job, wrapper)
    solved, experts = run["solved_experts"], run["experts"]
    row = {
        "Source": size(source_bytes),
        "Time": seconds(run["seconds"]),
        "Budget found": size(max(rank["memory_budget_bytes"] for rank in run["ranks"])),
        "Memory per rank": size(run["rank_memory_bytes"]),
        "Of the limit": ratio(run["rank_memory_bytes"], HARD_LIMIT),
        "Experts with no fallback": f"{solved} of {experts} ({solved / max(experts, 1):.1%})",
    }
    print_table(f"GPTQ W4A16 on 2 ranks, each under a hard limit of {size(HARD_LIMIT)}", [row])
    return run | {"source_bytes": source_bytes, "limit_bytes": HARD_LIMIT}


def level(runner: Runner) -> Record:
    deep = NARROW_MIXTURE.changed(num_hidden_layers=40)
    runs = {}
    for workload in (NARROW_MIXTURE, deep, replace(NARROW_MIXTURE, samples=640)):
        runner.prepare(workload)
        used = runner.workload
        name = f"{used.config['num_hidden_layers']} layers, {used.samples} x {used.length} tokens"
        runs[name] = runner.compress(Job().with_flags("--memory", LEVEL_BUDGET))
        runs[name]["work"] = used.work
    first = next(iter(runs.values()))
    rows = [
        {
            "Job": name,
            "Memory per rank": size(run["rank_memory_bytes"]),
            "Memory ratio": ratio(run["rank_memory_bytes"], first["rank_memory_bytes"]),
            "Scratch per rank": size(max(rank["scratch_bytes"] for rank in run["ranks"])),
            "Time": seconds(run["seconds"]),
            "Time ratio": ratio(run["seconds"], first["seconds"]),
            "Work ratio": ratio(run["work"], first["work"]),
        }
        for name, run in runs.items()
    ]
    print_table(f"GPTQ W4A16 on a narrow mixture, on 2 ranks with --memory {LEVEL_BUDGET}", rows)
    return runs
