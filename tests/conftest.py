"""Lets the test files run side by side."""

import os
import tempfile

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_mpi_folder():
    """Open MPI removes its folder as a job ends, even if another job is just making it."""
    with tempfile.TemporaryDirectory(prefix="mpi-") as folder:
        os.environ.update(OMPI_MCA_orte_tmpdir_base=folder)
        yield
