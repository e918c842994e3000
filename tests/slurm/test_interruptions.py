"""What Slurm and failing ranks do to a job on two nodes."""

import re

import pytest
from workload import BLOCKS, report_of

LAUNCHERS = pytest.mark.parametrize("launcher", ["srun", "mpirun"])


def files_found(log):
    """How many finished files each resumed run found."""
    return [int(count) for count in re.findall(r"resuming, with (\d+) of", log)]


@LAUNCHERS
def test_a_job_survives_a_warning_preemption_and_a_lost_node(slurm, workload, holds, launcher):
    output = slurm.folder / "the output"
    first, second, third = (
        holds.at_block(output, block, BLOCKS, restarts) for restarts, block in enumerate([2, 7, 11])
    )
    job = slurm.submit(
        "requeue.sbatch",
        *workload.compress(output),
        SHARDPRESS_LAUNCHER=launcher,
        **holds.environment,
    )

    job.warn_at(first)

    job.wait_until(second.is_reached)
    slurm.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")

    job.wait_until(third.is_reached)
    slurm.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    job.wait_until(lambda: job.field("Restarts") == "3", pause=0.2)
    slurm.run("scontrol", "update", "nodename=n2", "state=resume")

    log = job.ends(restarts=3)
    found = files_found(log)
    assert len(found) == 3 and found == sorted(set(found)), log
    assert (len(report_of(output)["ranks"]), report_of(output)["groups"]) == (4, 2)
    workload.assert_as_unbroken(output)


@pytest.mark.parametrize("fault", ["stop", "kill"], ids=["stopped", "killed"])
def test_a_failed_rank_is_named_and_ends_the_job(slurm, workload, build, fault):
    output = slurm.folder / "the output"
    arguments = [*workload.compress(output), "--timeout=3"]
    job = slurm.submit(
        "requeue.sbatch",
        *arguments,
        options=["--ntasks-per-node=1"],
        SLURM_WAIT=5,
        LD_PRELOAD=build / "test-bin/libio_faults.so",
        IO_FAULT=f"fsync {fault} 1 1 model-00004-",
        IO_FAULT_RANK=1,
    )

    log = job.ends(exit_code=None)

    assert "fault in fsync" in log and "rank 1 on n2" in log, log
    assert not (output / "config.json").exists()


def test_requeues_are_limited(slurm, workload, holds):
    output = slurm.folder / "the output"
    hold = holds.at_block(output, 2, BLOCKS)
    job = slurm.submit(
        "one-node.sbatch",
        *workload.compress(output),
        SHARDPRESS_MAX_RESTARTS=0,
        **holds.environment,
    )

    job.warn_at(hold)

    assert "submit it again to resume" in job.ends(exit_code=1)


def test_a_planned_script_requeues_on_a_warning(slurm, workload, holds):
    output, script = slurm.folder / "the output", slurm.folder / "job.sh"
    layout = ["--device=cpu", "--ranks=2", "--ranks-per-node=1", "--threads=1", "--sbatch"]
    script.write_text(slurm.run(workload.program, "plan", *workload.compress(output)[1:], *layout))
    hold = holds.at_block(output, 2, BLOCKS)
    job = slurm.submit(script, **holds.environment)

    job.warn_at(hold)

    assert "resuming" in job.ends(restarts=1)
    assert len(report_of(output)["ranks"]) == 2
    workload.assert_as_unbroken(output)


@pytest.mark.slow  # It waits a minute for Slurm's own warning.
@LAUNCHERS
def test_slurm_warns_before_the_time_limit(slurm, workload, holds, launcher):
    output = slurm.folder / "the output"
    hold = holds.at_block(output, 2, BLOCKS)
    job = slurm.submit(
        "requeue.sbatch",
        *workload.compress(output),
        options=["--time=3", "--time-min=3"],
        SHARDPRESS_LAUNCHER=launcher,
        **holds.environment,
    )

    job.await_warning(hold)

    log = job.ends(restarts=1)
    assert files_found(log)[0] > 1, log
    workload.assert_as_unbroken(output)
