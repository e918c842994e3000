"""Lets the test files run side by side, and skips the slow tier unless it is asked for."""

import gc
import os
import tempfile

import pytest

# Files that take a minute or more. They start first, so that no worker is left alone at the end.
LONGEST = [
    "test_emulated_jobs.py",
    "test_interruptions.py",
    "test_same_bytes.py",
    "test_write_faults.py",
    "test_batch_scripts.py",
]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: item.path.name not in LONGEST)
    for item in items:
        if item.get_closest_marker("slow") and os.environ.get("SHARDPRESS_SLOW_TESTS") != "1":
            item.add_marker(pytest.mark.skip(reason="run scripts/slow-tests.sh tests"))
    # The garbage collector need not walk again and again through what the imports have made.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_mpi_folder():
    """Open MPI removes its folder as a job ends, even if another job is just making it."""
    with tempfile.TemporaryDirectory(prefix="mpi-") as folder:
        os.environ.update(OMPI_MCA_orte_tmpdir_base=folder)
        yield
