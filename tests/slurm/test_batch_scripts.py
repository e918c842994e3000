"""Each script in slurm/, submitted as it is shipped."""

import os
import re
import shutil
from pathlib import Path

import pytest
from workload import BLOCKS, report_of

LAUNCHERS = pytest.mark.parametrize("launcher", ["srun", "mpirun"])
# What a site's module system exports. This one records its arguments where the ranks see them.
MODULE_FUNCTION = {"BASH_FUNC_module%%": '() { [[ $2 != absent ]] && export MODULE_CALL="$*"; }'}


@pytest.fixture
def reporter(tmp_path):
    """A build whose program prints what each rank was given."""
    program = tmp_path / "bin/shardpress"
    program.parent.mkdir()
    program.write_text(
        "#!/bin/bash\n"
        'echo "given $(hostname) cores=$(env -u OMP_NUM_THREADS nproc)'
        ' gpus=$CUDA_VISIBLE_DEVICES $MODULE_CALL ${*@Q}"\n'
    )
    program.chmod(0o755)
    return tmp_path


def given(log):
    return sorted(re.findall(r"^given (.*?)\r?$", log, re.MULTILINE))


@LAUNCHERS
@pytest.mark.parametrize(
    ("script", "hosts", "gpus"),
    [
        ("one-node.sbatch", ["n1"] * 2, ""),
        ("gpu-nodes.sbatch", ["n1"] * 8 + ["n2"] * 8, "0,1,2,3,4,5,6,7"),
    ],
    ids=["one-node", "gpu-nodes"],
)
def test_ranks_get_cores_gpus_modules_and_arguments(slurm, reporter, launcher, script, hosts, gpus):
    job = slurm.submit(
        script,
        *["eval", "a  b", "", "$HOME *"],
        options=["--nodelist=n1"],
        SHARDPRESS_BUILD=reporter,
        SHARDPRESS_LAUNCHER=launcher,
        SHARDPRESS_MODULES="gcc cuda/13",
        **MODULE_FUNCTION,
    )
    cores = len(os.sched_getaffinity(0))
    expected = f"cores={cores} gpus={gpus} load gcc cuda/13 'eval' 'a  b' '' '$HOME *'"
    assert given(job.ends()) == [f"{host} {expected}" for host in hosts]


@LAUNCHERS
@pytest.mark.parametrize(("crashes", "exit_code"), [(1, 0), (2, 139)])
def test_a_crash_at_the_start_is_tried_once_more(slurm, tmp_path, launcher, crashes, exit_code):
    program, launches = tmp_path / "bin/shardpress", tmp_path / "launches"
    program.parent.mkdir()
    program.write_text(
        "#!/bin/bash\n"
        "((PMIX_RANK == 0)) || exit 0\n"
        f"echo >>'{launches}'\n"
        f"(($(wc -l <'{launches}') > {crashes})) || {{ ulimit -c 0; kill -SEGV $$; }}\n"
    )
    program.chmod(0o755)

    job = slurm.submit(
        "one-node.sbatch", "compress", SHARDPRESS_BUILD=tmp_path, SHARDPRESS_LAUNCHER=launcher
    )

    assert job.ends(exit_code).count("trying once more") == 1
    assert len(launches.read_text()) == 2


def test_the_gpu_script_runs_on_emulated_gpus(slurm, workload, build):
    module = build / "test-bin/libshardpress_cuda_emulated.so"
    if not module.exists():
        pytest.skip("this build has no CUDA back end; it needs the CUDA Toolkit and NCCL")
    job = slurm.submit(
        "gpu-nodes.sbatch",
        *["compress", workload.model, "out", "--job=fp8"],
        options=["--ntasks-per-node=2", "--gpus-per-node=2"],
        SHARDPRESS_CUDA_MODULE=module,
        EMULATION_CAPABILITY=80,
    )
    log = job.ends()
    assert "--device auto chose CUDA" in log and "warning:" not in log, log
    assert len(report_of(slurm.folder / "out")["ranks"]) == 4


def test_each_task_of_an_array_runs_and_requeues_alone(slurm, workload, holds):
    own_job = slurm.folder / "my job.json"
    own_job.write_text('{"prune": {"method": "wanda"}}')
    arguments = [workload.model, "the outputs", own_job, "w4a16-gptq"]
    arguments += ["--calibration", workload.data]
    outputs = slurm.folder / "the outputs"
    hold = holds.at_block(outputs / "w4a16-gptq", 2, BLOCKS)
    array = slurm.submit(
        "recipes.sbatch", *arguments, options=["--array=0-1%1"], **holds.environment
    )
    first, last = array.task(0), array.task(1)

    last.warn_at(hold)

    assert "resuming" in last.ends(restarts=1)
    first.ends(restarts=0)
    assert report_of(outputs / "my job")["modules"][0]["sparsity"] == 0.5
    workload.assert_as_unbroken(outputs / "w4a16-gptq")


def test_checks_follow_compress_and_get_one_whole_run(slurm, workload, holds):
    output = slurm.folder / "the output"
    test_data = Path(shutil.copy(workload.data, slurm.folder / "the test ids.jsonl"))
    arguments = [workload.model, output, test_data, *workload.flags, "--", "--samples=12"]
    in_eval = [holds.at(test_data, restarts) for restarts in (0, 1)]
    job = slurm.submit(
        "compress-verify-eval.sbatch", *arguments, SHARDPRESS_LAUNCHER="mpirun", **holds.environment
    )

    for hold in in_eval:
        job.warn_at(hold)

    assert "eval ran out of time" in job.ends(exit_code=1, restarts=1)
    log = slurm.submit("compress-verify-eval.sbatch", *arguments, "--json").ends()
    assert re.findall(r"(\w+) ended with exit code 0", log) == ["compress", "verify", "eval"]
    assert re.search(r'"samples": *12\b', log) and re.search(r'"kl": *0\.\d', log), log
    workload.assert_as_unbroken(output)


def test_an_error_of_the_program_ends_the_job(slurm, workload):
    arguments = ["no model", "out", workload.data, "--job=fp8"]
    log = slurm.submit("compress-verify-eval.sbatch", *arguments).ends(exit_code=2)
    assert "shardpress: error: no model" in log and "'verify'" not in log, log


def test_mistakes_are_explained(slurm):
    mistakes = [
        ("no command was given", ["one-node.sbatch"], {}),
        ("set it to srun or mpirun", ["one-node.sbatch"], {"SHARDPRESS_LAUNCHER": "ssh"}),
        ("set SHARDPRESS_BUILD", ["one-node.sbatch"], {"SHARDPRESS_BUILD": "nowhere"}),
        ("the folder that holds slurm/", ["one-node.sbatch"], {"SHARDPRESS_CHECKOUT": ""}),
        ("set it to a whole number", ["one-node.sbatch"], {"SHARDPRESS_MAX_RESTARTS": "many"}),
        ("could not load", ["one-node.sbatch"], {"SHARDPRESS_MODULES": "absent"} | MODULE_FUNCTION),
        ("--array=0-1", ["recipes.sbatch", "model", "out", "fp8", "wanda"], {}),
        ("cannot read the test data", ["compress-verify-eval.sbatch", "model", "out", "x"], {}),
    ]
    jobs = {
        said: slurm.submit(*command, options=["--output=%x-%j.log"], **variables)
        for said, command, variables in mistakes
    }
    for said, job in jobs.items():
        assert said in job.ends(exit_code=1)
