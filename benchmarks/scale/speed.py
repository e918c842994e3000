"""GPTQ's speed against llm-compressor's, and on two ranks against one."""

from collections.abc import Sequence

from scale.runner import REPEATS, Job, Record, Runner, median_run
from scale.tables import print_table, ratio, seconds, size
from scale.workloads import DENSE, MIXTURE


def experts(runner: Runner, batch_sizes: Sequence[int]) -> Record:
    runner.prepare(MIXTURE)
    ours = runner.compress(Job())
    # Its default of one sample leaves each expert few tokens a call, so larger batches run too.
    peers = [runner.peer_on_mixture(batch_size) for batch_size in batch_sizes]
    fastest = min(peer["seconds"] for peer in peers)
    runs = {f"llm-compressor, batches of {peer['batch_size']}": peer for peer in peers}
    runs["shardpress, 2 x 1"] = ours
    rows = [
        {
            "Program": name,
            "Time": seconds(run["seconds"]),
            "Speed-up over its fastest": ratio(fastest, run["seconds"]),
            "Memory in all": size(run["peak_memory_bytes"]),
        }
        for name, run in runs.items()
    ]
    print_table("GPTQ W4A16 on a mixture, against llm-compressor", rows)
    return runs


def ranks(runner: Runner) -> Record:
    runs = {}
    for name, workload in {"mixture": MIXTURE, "dense": DENSE}.items():
        runner.prepare(workload)
        # In turns, so that a slow spell of the machine falls on both.
        pairs = [[runner.compress(Job(ranks=count)) for count in (1, 2)] for _ in range(REPEATS)]
        runs[name] = [median_run(same) for same in zip(*pairs, strict=True)]
    rows = [
        {
            "Model": name,
            "1 rank": seconds(one["seconds"]),
            "2 ranks": seconds(two["seconds"]),
            "Speed-up": ratio(one["seconds"], two["seconds"]),
        }
        for name, (one, two) in runs.items()
    ]
    print_table("GPTQ W4A16 on ranks of one thread; the median of three runs", rows)
    return runs
