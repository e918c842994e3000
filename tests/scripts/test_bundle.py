"""The bundle, unpacked far from where it was made."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHARDPRESS_BUILD", CHECKOUT / "build")).resolve()
MODULE = Path("lib/shardpress/libshardpress_cuda.so")
PLACE = Path("some where/shardpress-gpu-check")
UNSHARE = ["unshare", "--map-root-user", "--mount", "--net"]

pytestmark = pytest.mark.skipif(
    not (BUILD / MODULE).exists() or not Path("/etc/debian_version").exists(),
    reason="a bundle is made on Debian or Ubuntu, from a build that has the CUDA module",
)


def run(*command, **environment):
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=480
    )


def output_of(*command, **environment):
    result = run(*command, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder that holds the archive and, at PLACE, its contents."""
    folder = tmp_path_factory.mktemp("root")
    output_of(CHECKOUT / "scripts/bundle.sh", "--no-build", folder / "bundle.tar.gz")
    (folder / PLACE.parent).mkdir()
    output_of("tar", "-xf", folder / "bundle.tar.gz", "-C", folder / PLACE.parent)
    return folder


def test_it_is_small_and_holds_neither_cuda_nor_its_emulation(root):
    assert (root / "bundle.tar.gz").stat().st_size < 40e6
    names = [path.name for path in (root / PLACE).rglob("lib*cu*")]
    # HDF5 brings curl with it.
    assert [name for name in names if not name.startswith("libcurl")] == [MODULE.name]


def test_it_runs_two_ranks_in_a_bare_root(root):
    if run(*UNSHARE, "true").returncode != 0:
        pytest.skip("this user may not make namespaces")
    programs = "/" / PLACE / "bin"

    text = output_of(
        *(*UNSHARE, sys.executable, Path(__file__).with_name("bare_root.py"), root),
        *(programs / "mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none"),
        *(programs / "shardpress", "selftest", "--device", "cpu", "--quick", "--json"),
    )

    # Two ranks that had not found each other would print a report each.
    assert json.loads(text)["passed"] is True


def test_its_check_passes_under_emulation_despite_a_hosts_own_mpi(root, tmp_path):
    (tmp_path / "libmpi.so.40").write_text("not the bundle's")

    text = output_of(
        *(root / PLACE / "scripts/gpu-check.sh", "--emulated", "--python", sys.executable),
        *("--output", tmp_path, "--", "--blocks", "1"),
        SHARDPRESS_CUDA_MODULE=str(BUILD / "test-bin/libshardpress_cuda_emulated.so"),
        LD_LIBRARY_PATH=f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}",
        OMP_NUM_THREADS="1",
        OPAL_PREFIX=str(tmp_path),
        OMPI_MCA_coll="hcoll",
    )

    assert "PASSED under emulation" in text
    summary = [line.split() for line in (tmp_path / "summary.txt").read_text().splitlines()]
    passed = [words[1] for words in summary if words[:1] == ["passed"]]
    selftests = ["selftest-1-rank", "selftest-2-ranks", "selftest-2-ranks-nccl"]
    assert passed == ["benchmark", *selftests, "device_test", "runtime_test", "methods_test"]
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        results = archive.extractfile("gpu-check/results.md").read().decode()
        report = archive.extractfile("gpu-check/mixture-short-report.json").read().decode()
    assert results.count("The same job") == 3
    assert "emulated" in json.loads(report)["ranks"][0]["device"]
