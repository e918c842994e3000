"""Runs a batch of requests in an engine's overlay: a folder of packages in the judge's environment.

An engine takes many seconds to import, so one process imports it and forks for each request. A
request that crashes or hangs then ends only its fork.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TIMEOUT_SECONDS = 1200
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # A process that has started OpenMP's threads cannot fork.
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# Set this to see the engine's log and the traceback of each error.
VERBOSE = bool(os.environ.get("SHARDPRESS_JUDGE_VERBOSE"))


def run_batch(
    overlays: Sequence[str],
    command: Sequence[str],
    requests: Sequence[Json],
    environment: Mapping[str, str],
) -> list[list[Json]]:
    """Runs `python -m COMMAND`, which calls `serve`. Returns each request's answers, by rank."""
    folders = [Path(sys.prefix, overlay) for overlay in overlays]
    for folder in folders:
        if not (folder / "pins.txt").exists():
            raise RuntimeError(f"{folder} is not installed; run scripts/engine-checks.sh")
    with tempfile.TemporaryDirectory() as temporary:
        batch = Path(temporary)
        (batch / "requests.json").write_text(json.dumps(requests))
        path = os.pathsep.join(map(str, (Path(__file__).parents[1], *folders)))
        worker = subprocess.run(
            [sys.executable, "-m", *command, batch],
            env={**os.environ, **ENVIRONMENT, **environment, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr.fileno() if VERBOSE else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if worker.returncode != 0:
            raise RuntimeError(f"{command[0]} failed:\n{(worker.stdout or '')[-4000:]}")
        answers: list[list[Json]] = json.loads((batch / "answers.json").read_text())
        return answers


def serve(
    batch: Path,
    answer: Callable[[Json, int, Path], Json],
    prepare: Callable[[Json], None] = lambda request: None,
) -> None:
    """Calls `answer(request, rank, folder)` in a fork for each of a request's "ranks".

    The ranks share the empty folder. `prepare` runs before the fork, so what it imports is kept.
    A rank that does not answer gives {"crash": why}.
    """
    answers = []
    for request in json.loads((batch / "requests.json").read_text()):
        prepare(request)
        with tempfile.TemporaryDirectory(dir=batch) as folder:
            ranks = range(request.get("ranks", 1))
            forks = [_fork(answer, request, rank, Path(folder)) for rank in ranks]
            answers.append([_collect(forks[rank], rank, Path(folder)) for rank in ranks])
    (batch / "answers.json").write_text(json.dumps(answers))


def _fork(answer: Callable[[Json, int, Path], Json], request: Json, rank: int, folder: Path) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.alarm(TIMEOUT_SECONDS)
        try:
            result = answer(request, rank, folder)
        except Exception as error:
            result = {"crash": one_line(error)}
        (folder / f"{rank}.json").write_text(json.dumps(result))
        status = 0
    finally:
        os._exit(status)


def _collect(pid: int, rank: int, folder: Path) -> Json:
    if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        return {"crash": signal.Signals(-code).name if code < 0 else f"exit code {code}"}
    result: Json = json.loads((folder / f"{rank}.json").read_text())
    return result


def summary(faults: Sequence[str]) -> str:
    return faults[0] + (f", and {len(faults) - 1} more" if len(faults) > 1 else "")


def one_line(error: BaseException) -> str:
    """An error's type and text, without paths or addresses, so that results can be stored."""
    if VERBOSE:
        traceback.print_exception(error)
    text = " ".join(str(error).split())
    if not text:
        text = f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
    text = re.sub(r"(?<![\w./])/(?:[\w.+@-]+/)+[\w.+@-]*", "PATH", text)
    text = re.sub(r" at 0x[0-9a-f]+", "", text)
    # Python prints a set in an order that changes from run to run.
    text = re.sub(r"\{('[^{}]*')\}", lambda s: f"{{{', '.join(sorted(s[1].split(', ')))}}}", text)
    return f"{type(error).__name__}: {text}"[:300]
