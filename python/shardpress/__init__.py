"""Quantizes and prunes language-model checkpoints, by running the program shardpress.

import shardpress

report = shardpress.compress(MODEL, "out", job="w4a16-best", calibration=texts, ranks=2)
print(report["quality"]["kl"])
"""

from shardpress._commands import Report, compress, evaluate, plan, verify
from shardpress._inputs import Data, Job
from shardpress._program import CheckFailed, Error, InputError, RunError, Stopped

__all__ = [
    "CheckFailed",
    "Data",
    "Error",
    "InputError",
    "Job",
    "Report",
    "RunError",
    "Stopped",
    "compress",
    "evaluate",
    "plan",
    "verify",
]
