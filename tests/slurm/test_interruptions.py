"""What Slurm and failing ranks do to a job on two nodes."""

import os
import re
import signal

import pytest
from workload import latest_block, report_of

LAUNCHERS = pytest.mark.parametrize("launcher", ["srun", "mpirun"])


def wait_for_progress(job, output, resumptions=0):
    """Waits until the job has resumed that often, and has then done two more blocks."""
    job.wait_until(lambda: job.log().count("resuming") >= resumptions)
    start = latest_block(output)
    job.wait_until(lambda: latest_block(output) >= start + 2)


def files_found(log):
    """How many finished files each resumed run found."""
    return [int(count) for count in re.findall(r"resuming, with (\d+) of", log)]


@LAUNCHERS
def test_a_job_survives_a_warning_preemption_and_a_lost_node(slurm, workload, launcher):
    output = slurm.folder / "the output"
    job = slurm.submit("requeue.sbatch", *workload.compress(output), SHARDPRESS_LAUNCHER=launcher)

    wait_for_progress(job, output)
    job.warn("--batch")

    wait_for_progress(job, output, resumptions=1)
    job.freeze(3)
    slurm.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")

    wait_for_progress(job, output, resumptions=2)
    job.freeze(3)
    slurm.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    job.wait_until(lambda: job.field("Restarts") == "3", pause=0.2)
    slurm.run("scontrol", "update", "nodename=n2", "state=resume")

    log = job.ends(restarts=3)
    found = files_found(log)
    assert len(found) == 3 and found == sorted(set(found)), log
    assert (len(report_of(output)["ranks"]), report_of(output)["groups"]) == (4, 2)
    workload.assert_as_unbroken(output)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_failed_rank_is_named_and_ends_the_job(slurm, workload, fault):
    output = slurm.folder / "the output"
    arguments = [*workload.compress(output), "--timeout=3"]
    job = slurm.submit("requeue.sbatch", *arguments, options=["--ntasks-per-node=1"], SLURM_WAIT=5)
    wait_for_progress(job, output)

    os.kill(job.rank(1), fault)

    assert "rank 1 on n2" in job.ends(exit_code=None)
    assert not (output / "config.json").exists()


def test_requeues_are_limited(slurm, workload):
    output = slurm.folder / "the output"
    job = slurm.submit("one-node.sbatch", *workload.compress(output), SHARDPRESS_MAX_RESTARTS=0)
    wait_for_progress(job, output)

    job.warn("--batch")

    assert "submit it again to resume" in job.ends(exit_code=1)


def test_a_planned_script_requeues_on_a_warning(slurm, workload):
    output, script = slurm.folder / "the output", slurm.folder / "job.sh"
    layout = ["--device=cpu", "--ranks=2", "--ranks-per-node=1", "--threads=1", "--sbatch"]
    script.write_text(slurm.run(workload.program, "plan", *workload.compress(output)[1:], *layout))
    job = slurm.submit(script)
    wait_for_progress(job, output)

    job.warn("--batch")

    assert "resuming" in job.ends(restarts=1)
    assert len(report_of(output)["ranks"]) == 2
    workload.assert_as_unbroken(output)


@pytest.mark.skipif(
    not os.environ.get("SHARDPRESS_SLOW_TESTS"),
    reason="it waits a minute for Slurm's own warning; set SHARDPRESS_SLOW_TESTS=1",
)
@LAUNCHERS
def test_slurm_warns_before_the_time_limit(slurm, workload, launcher):
    output = slurm.folder / "the output"
    job = slurm.submit(
        "requeue.sbatch",
        *workload.compress(output),
        options=["--time=3", "--time-min=3"],
        SHARDPRESS_LAUNCHER=launcher,
    )
    wait_for_progress(job, output)

    job.hold_until_warned()

    log = job.ends(restarts=1)
    assert files_found(log)[0] > 1, log
    workload.assert_as_unbroken(output)
