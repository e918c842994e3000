"""One private Slurm, and one small calibrated job, for all tests in this folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from holds import Holds

pytest.register_assert_rewrite("private_slurm", "workload")

CANNOT_RUN_HERE = 77


@pytest.fixture(scope="session")
def build():
    from private_slurm import CHECKOUT

    return Path(os.environ.get("SHARDPRESS_BUILD", CHECKOUT / "build")).resolve()


@pytest.fixture(scope="module")
def cluster(build):
    """The process id of the script that holds the cluster, and the environment that it gives."""
    from private_slurm import CHECKOUT

    hold = "import json, os; print(json.dumps(dict(os.environ)), flush=True); os.read(0, 1)"
    with subprocess.Popen(
        [CHECKOUT / "scripts/with-slurm.sh", sys.executable, "-c", hold],
        env=os.environ | {"SHARDPRESS_CHECKOUT": str(CHECKOUT), "SHARDPRESS_BUILD": str(build)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as script:
        line = script.stdout.readline()
        if not line and script.wait() == CANNOT_RUN_HERE:
            pytest.skip("a private Slurm needs root, and network, mount and PID namespaces")
        assert line, "Slurm did not start"
        yield script.pid, json.loads(line)


@pytest.fixture
def holds(build, tmp_path):
    return Holds(build, tmp_path / "holds")


@pytest.fixture
def slurm(cluster, tmp_path):
    from private_slurm import Slurm

    folder = tmp_path / "the user's folder"
    folder.mkdir()
    slurm = Slurm(*cluster, folder)
    yield slurm
    slurm.run("scancel", "--user=root")
    if "down" in slurm.run("sinfo", "--noheader", "--nodes=n2", "--format=%T"):
        slurm.run("scontrol", "update", "nodename=n2", "state=resume")


@pytest.fixture(scope="session")
def workload(build, tmp_path_factory):
    from workload import Workload

    return Workload(build / "bin/shardpress", tmp_path_factory.mktemp("workload"))
