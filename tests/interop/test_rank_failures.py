"""A rank that fails or dies ends the whole job; one that is merely slow does not."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import torch

from holds import Holds
from interruptions import RECORD_PID, wait_until
from program import (
    TIMEOUT_SECONDS,
    assert_nothing_loadable,
    assert_same_checkpoint,
    run,
    started,
    succeeded,
    the_error,
)
from tiny_models import (
    decoder_config,
    random_rows,
    random_tensors,
    write_checkpoint,
    write_model,
    write_rows,
)

BLOCKS = 6


@pytest.fixture(scope="module")
def small_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = write_model(folder / "model", decoder_config(num_hidden_layers=BLOCKS))
    return model, write_rows(folder / "ids.jsonl", random_rows([128] * 8))


@contextmanager
def held_midway(program, build, small_job, folder):
    """Yields mpirun's process, the ranks' process ids, and the hold that keeps the job going."""
    model, data = small_job
    command = program.compress_command(model, folder / "output", "w4a16-gptq", data)
    log = folder / "stderr.txt"
    holds = Holds(build, folder / "holds")
    hold = holds.at_block(folder / "output", 2, BLOCKS)
    # A killed rank leaves its shared-memory file behind, so keep that in the test's folder.
    environment = holds.environment | {"OMPI_MCA_btl_vader_backing_directory": str(folder)}
    with (
        log.open("w") as stderr,
        started(
            ["sh", "-c", RECORD_PID, folder, *command], 2, environment, stderr=stderr
        ) as mpirun,
    ):
        wait_until(hold.is_reached, mpirun)
        yield mpirun, [int((folder / f"pid.{rank}").read_text()) for rank in range(2)], hold


def test_an_error_on_one_rank_ends_them_all(program, calibration, tmp_path):
    config, name = decoder_config(), "model.layers.1.self_attn.o_proj.weight"
    tensors = random_tensors(config)
    messages = []
    for row in (0, -1):
        spoiled = tensors | {name: tensors[name].clone()}
        spoiled[name][row, 0] = torch.nan
        source = write_checkpoint(tmp_path / f"row{row}", config, spoiled)
        messages.append(program.refusal(source, "w4a16-gptq", calibration, ranks=2))
    # The first and the last row have different owners.
    assert all(name in message for message in messages)
    assert any("rank 1" in message for message in messages)
    assert not all("rank 1" in message for message in messages)


def test_a_killed_rank_ends_the_job_and_a_rerun_finishes_it(program, build, small_job, tmp_path):
    with held_midway(program, build, small_job, tmp_path) as (mpirun, ranks, _):
        os.kill(ranks[1], signal.SIGKILL)
        assert mpirun.wait(TIMEOUT_SECONDS) != 0

    assert "rank 1" in (tmp_path / "stderr.txt").read_text()
    assert_nothing_loadable(tmp_path / "output")
    model, data = small_job
    rerun = program.try_compress(model, tmp_path / "output", "w4a16-gptq", data)
    assert rerun.returncode == 0, rerun.stderr
    assert_same_checkpoint(tmp_path / "output", program.compress(model, "w4a16-gptq", data))


def test_a_paused_rank_is_waited_for(program, build, small_job, tmp_path):
    with held_midway(program, build, small_job, tmp_path) as (mpirun, ranks, hold):
        os.kill(ranks[1], signal.SIGSTOP)
        hold.release()
        try:
            time.sleep(2)
            assert mpirun.poll() is None
            assert_nothing_loadable(tmp_path / "output")
        finally:
            os.kill(ranks[1], signal.SIGCONT)
        assert mpirun.wait(TIMEOUT_SECONDS) == 0

    progress = (tmp_path / "stderr.txt").read_text()
    assert progress.count(f"block 1/{BLOCKS}") == 1
    assert " left" in progress
    model, data = small_job
    assert_same_checkpoint(tmp_path / "output", program.compress(model, "w4a16-gptq", data))


@pytest.mark.parametrize("command", ["compress", "eval"])
def test_ranks_that_see_different_data_all_take_that_of_rank_0(program, llama, tmp_path, command):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        write_rows(tmp_path / str(rank) / "ids.jsonl", random_rows([140 + rank]))
    words = {
        "compress": program.compress_command(llama, tmp_path / "output", "wanda-2of4", "ids.jsonl"),
        "eval": [program.executable, "eval", llama, "--data", "ids.jsonl"],
    }[command]
    in_own_folder = ["sh", "-c", 'cd "$0/$OMPI_COMM_WORLD_RANK" && exec "$@"', tmp_path]
    result = succeeded(run([*in_own_folder, *words], ranks=2))
    if command == "eval":
        assert "139 in 1 sample" in result.stdout
    else:
        alone = program.compress(llama, "wanda-2of4", tmp_path / "0/ids.jsonl")
        assert_same_checkpoint(tmp_path / "output", alone)


def test_a_hessian_too_large_for_memory_gives_one_message(program, calibration, tmp_path):
    source = write_model(tmp_path / "model", decoder_config(intermediate_size=32768))
    command = program.compress_command(source, tmp_path / "output", "w4a16-gptq", calibration)
    # The default budget would refuse the job on a host with little memory free.
    limited = ["prlimit", f"--as={2 * 10**9}", *command, "--threads", "1", "--memory", "9GB"]
    assert "4.3 GB" in the_error(run(limited, ranks=2), exit_code=1)
    assert_nothing_loadable(tmp_path / "output")


def test_a_failed_write_on_one_rank_ends_them_all(program, llama, tmp_path):
    command = program.compress_command(llama, tmp_path / "output", "fp8")
    # A limit on file size would also stop the shared-memory transport, so use TCP on loopback.
    limit = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || set -- prlimit --fsize=100000 "$@"; exec "$@"'
    transport = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    result = run(["sh", "-c", limit, "sh", *command], ranks=2, environment=transport)
    message = the_error(result, exit_code=1)
    assert "rank 1" in message and ".safetensors" in message
    assert_nothing_loadable(tmp_path / "output")
