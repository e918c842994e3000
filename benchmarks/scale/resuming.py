"""What the journal and the snapshots cost, and what they save."""

from scale.runner import Job, Record, Runner
from scale.tables import print_table, seconds
from scale.workloads import DEEP

KILLED_AT = 0.9


def resume(runner: Runner) -> Record:
    runner.prepare(DEEP)
    whole = runner.compress(Job())
    runner.compress_until_killed(Job(), KILLED_AT * whole["seconds"])
    rest = runner.compress(Job())
    cost = max(rank["journal_seconds"] for rank in whole["ranks"])
    row = {
        "Unbroken": seconds(whole["seconds"]),
        "Snapshots": str(whole["snapshots"]),
        "Journal and snapshots": f"{cost:.2f} s, {cost / whole['seconds']:.1%}",
        f"After a kill at {KILLED_AT:.0%}": (
            f"{seconds(rest['seconds'])}, {rest['seconds'] / whole['seconds']:.1%}"
        ),
        "Blocks replayed": str(rest["resumed"]["replayed_blocks"]),
        "Same bytes": "yes" if rest["checksums"] == whole["checksums"] else "NO",
    }
    print_table("GPTQ W4A16 on 2 ranks, unbroken and resumed", [row])
    return {"whole": whole, "rest": rest}
