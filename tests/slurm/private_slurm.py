"""Drives the Slurm of scripts/with-slurm.sh from outside its namespaces."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 120
FINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"}


def text_of(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def process_status(pid):
    return dict(re.findall(r"^(\w+):\s*(.*)", text_of(f"/proc/{pid}/status"), re.MULTILINE))


def variables_in(text):
    return dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry)


def descendants(pid):
    children = {}
    for process in Path("/proc").glob("[0-9]*"):
        parent = int(process_status(process.name).get("PPid", 0))
        children.setdefault(parent, []).append(int(process.name))
    found = list(children.get(pid, []))
    for each in found:
        found += children.get(each, [])
    return found


class Slurm:
    """Commands run in `folder`, where the jobs' logs then are."""

    def __init__(self, pid, environment, folder):
        self.pid, self.environment, self.folder = pid, environment, folder
        self._network = f"--net=/proc/{descendants(pid)[0]}/ns/net"

    def run(self, *command, **variables):
        result = subprocess.run(
            ["nsenter", self._network, *map(str, command)],
            env=self.environment | {name: str(value) for name, value in variables.items()},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert result.returncode == 0, f"{result.args}\n{result.stderr}"
        return result.stdout

    def submit(self, script, *arguments, options=(), **variables):
        """`script` is the name of a shipped script, or an absolute path."""
        command = ["sbatch", "--parsable", *options, CHECKOUT / "slurm" / script, *arguments]
        return Job(self, self.run(*command, **variables).strip())


class Job:
    def __init__(self, slurm, job_id):
        self.slurm, self.id = slurm, job_id

    def task(self, index):
        return Job(self.slurm, f"{self.id}_{index}")

    def field(self, name):
        record = self.slurm.run("scontrol", "show", "job", self.id)
        return re.search(rf"\b{name}=(\S*)", record)[1]

    def log(self):
        return "".join(map(text_of, self.slurm.folder.glob(f"*-{self.id}.*")))

    def wait_until(self, condition, pause=0.05):
        """Fails at once if the job ends first."""
        start = checked = time.monotonic()
        while not condition():
            if time.monotonic() > checked + 2:
                checked = time.monotonic()
                over = self.has_ended() or checked > start + PATIENCE_SECONDS
                assert not over or condition(), f"{self.field('JobState')}\n{self.log()}"
            time.sleep(pause)

    def has_ended(self):
        return self.field("JobState") in FINAL_STATES

    def ends(self, exit_code=0, restarts=0):
        """Waits for the end, checks it, and returns the log. None takes any failure."""
        self.wait_until(self.has_ended, pause=0.2)
        log = self.log()
        assert self.field("JobState") == ("COMPLETED" if exit_code == 0 else "FAILED"), log
        assert exit_code is None or self.field("ExitCode") == f"{exit_code}:0", log
        assert self.field("Restarts") == str(restarts), log
        return log

    def rank(self, number):
        """The id of that rank's process."""
        wanted = {"SLURM_JOB_ID": self.field("JobId"), "PMIX_RANK": str(number)}
        for pid in descendants(self.slurm.pid):
            if wanted.items() <= variables_in(text_of(f"/proc/{pid}/environ")).items():
                return pid
        raise AssertionError(f"rank {number} is not running\n{self.log()}")

    def await_warning(self, hold, cause=lambda: None):
        """Once the job is at the hold, calls `cause`, and lets the job go on when it is warned."""
        self.wait_until(hold.is_reached)
        # A stopped process shows the signals that have reached it.
        pid = self.rank(0)
        os.kill(pid, signal.SIGSTOP)
        self.wait_until(lambda: process_status(pid)["State"].startswith("T"))
        cause()
        warning = 1 << (signal.SIGUSR1 - 1)
        self.wait_until(lambda: int(process_status(pid)["ShdPnd"], 16) & warning)
        os.kill(pid, signal.SIGCONT)
        hold.release()

    def warn_at(self, hold):
        """Sends the batch script the signal that Slurm sends before a time limit."""
        command = ["scancel", "--signal=USR1", "--batch", self.id]
        self.await_warning(hold, lambda: self.slurm.run(*command))
