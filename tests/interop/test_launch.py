"""Mistakes in starting the ranks are explained."""

import os

import pytest

from program import run, succeeded, the_error


def test_another_mpis_launcher_is_detected(program, llama, tmp_path):
    """What MPICH's mpiexec gives a process, which Open MPI takes for a launch of one."""
    result = program.try_compress(
        llama, tmp_path / "output", "fp8", environment={"PMI_RANK": "1", "PMI_SIZE": "4"}
    )
    message = the_error(result)
    assert "4 separate jobs" in message and "mpirun" in message
    assert not (tmp_path / "output").exists()


def test_running_alone_in_a_larger_allocation_gets_a_warning(program, llama, tmp_path):
    for tasks, warns in [("1", False), ("8", True)]:
        environment = {"SLURM_NTASKS": tasks}
        result = program.try_compress(llama, tmp_path / tasks, "fp8", environment=environment)
        assert ("Slurm has allocated 8 tasks" in succeeded(result).stderr) == warns


@pytest.mark.parametrize(
    ("binding", "flags", "warns"),
    [("hwthread", [], True), ("none", [], False), ("hwthread", ["--threads", 1], False)],
)
def test_a_binding_that_leaves_cores_idle_gets_a_warning(program, llama, binding, flags, warns):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    command = program.compress_command(llama, program.fresh_path("output"), "fp8", flags=flags)
    result = succeeded(run(["mpirun", "-n", 1, "--bind-to", binding, *command]))
    assert ("--bind-to none" in result.stderr) == warns
