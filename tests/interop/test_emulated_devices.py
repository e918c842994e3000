"""How ranks choose their GPUs, and what they say when one cannot be used."""

import shutil

import pytest

from program import (
    ERROR_PREFIX,
    assert_nothing_loadable,
    assert_same_checkpoint,
    report_of,
    succeeded,
    the_error,
)
from tiny_models import read_json

SET_BY_RANK = 'export CUDA_VISIBLE_DEVICES=$(echo "$0" | cut -d / -f $((OMPI_COMM_WORLD_RANK + 1)))'


def with_visible(*lists):
    """A prefix to a command that gives each rank its own CUDA_VISIBLE_DEVICES."""
    return ["sh", "-c", f'{SET_BY_RANK}; exec "$@"', "/".join(lists)]


def automatic(program, model, output):
    return [program.executable, "compress", model, output, "--job", "fp8"]


def trace_of(prefix, rank):
    return prefix.with_name(f"{prefix.name}.{rank}.txt").read_text()


def test_auto_says_why_it_takes_the_cpu(program, llama, tmp_path):
    command = automatic(program, llama, tmp_path / "output")
    # The module must not even be looked for.
    result = program.start(command, {"SHARDPRESS_CUDA_MODULE": "/missing"}, ranks=2)
    assert succeeded(result).stderr.count("chose the CPU, because CUDA_VISIBLE_DEVICES hides") == 1


def test_emulated_auto_takes_a_gpu_for_each_rank(emulated, llama, tmp_path):
    environment = {"CUDA_VISIBLE_DEVICES": "5,2,6", "EMULATION_TRACE": str(tmp_path / "trace")}
    result = emulated.start(automatic(emulated, llama, tmp_path / "output"), environment, ranks=3)
    assert succeeded(result).stderr.count("chose CUDA, because CUDA_VISIBLE_DEVICES is 5,2,6") == 1
    assert all("emulated" in rank["device"] for rank in report_of(tmp_path / "output")["ranks"])
    for rank in range(3):
        assert f"set_device stream=0 device={rank}" in trace_of(tmp_path / "trace", rank)
        assert "nccl_all_reduce" in trace_of(tmp_path / "trace", rank)


def test_emulated_ranks_bound_to_one_gpu_each_use_nccl(emulated, llama, tmp_path):
    command = [*with_visible("3", "1"), *automatic(emulated, llama, tmp_path / "output")]
    messages = succeeded(emulated.start(command, ranks=2)).stderr
    assert "messages go by NCCL" in messages and "share a GPU" not in messages


def test_emulated_ranks_that_see_different_gpus_share_none(emulated, llama, tmp_path):
    # By its place on the node, each rank would take card 1.
    command = with_visible("1,2", "0,1,2", "1") + automatic(emulated, llama, tmp_path / "output")
    result = emulated.start(command, {"EMULATION_TRACE": str(tmp_path / "trace")}, ranks=3)
    assert "messages go by NCCL" in succeeded(result).stderr
    for rank, device in enumerate((1, 0, 0)):
        assert f"set_device stream=0 device={device}" in trace_of(tmp_path / "trace", rank)


def by_rank(variable):
    return ["sh", "-c", f'export {variable}=$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]


def test_emulated_ranks_shut_out_of_each_others_gpus_keep_nccl(emulated, llama, tmp_path):
    command = by_rank("EMULATION_FIRST_GPU") + automatic(emulated, llama, tmp_path / "output")
    messages = succeeded(emulated.start(command, {"CUDA_VISIBLE_DEVICES": "0"}, ranks=2)).stderr
    assert "allow-task-sharing" in messages and "messages go by NCCL" in messages


def test_emulated_ranks_with_host_ids_use_nccl_on_one_card(emulated, llama, tmp_path):
    command = by_rank("NCCL_HOSTID") + automatic(emulated, llama, tmp_path / "output")
    messages = succeeded(emulated.start(command, {"CUDA_VISIBLE_DEVICES": "0"}, ranks=2)).stderr
    assert "messages go by NCCL" in messages and "share a GPU" not in messages


@pytest.mark.parametrize(
    ("capability", "cublas", "streams"),
    [(100, 130100, 1), (110, 120800, 1), (100, 130300, 4), (90, 130100, 4), (120, 130100, 4)],
)
def test_emulated_gemms_overlap_only_where_cublas_is_sound(
    emulated, llama, calibration, tmp_path, capability, cublas, streams
):
    environment = {"EMULATION_CAPABILITY": str(capability), "EMULATION_CUBLAS": str(cublas)}
    environment["EMULATION_TRACE"] = str(tmp_path / "trace")
    emulated.compress(llama, "w4a16-gptq", calibration, environment=environment)
    calls = [line.split()[:2] for line in trace_of(tmp_path / "trace", 0).splitlines()]
    assert len({stream for kind, stream in calls if kind in ("gemm", "potrf")}) == streams


@pytest.mark.parametrize("ranks", [1, 2])
def test_emulated_kernel_that_hangs_ends_the_job(emulated, llama, calibration, tmp_path, ranks):
    output = tmp_path / "output"
    options = {"ranks": ranks, "environment": {"EMULATION_LAUNCH_HANG": f"{ranks - 1}:30"}}
    result = emulated.try_compress(
        llama, output, "w4a16-gptq", calibration, ["--timeout", 3], **options
    )
    assert result.returncode == 1 and "GPU: has not answered for 3 s" in result.stderr
    assert_nothing_loadable(output)


@pytest.mark.parametrize("backend", ["program", "emulated"])
def test_a_profile_times_each_kernel(request, backend, llama, calibration, tmp_path):
    tool = request.getfixturevalue(backend)
    environment = {"SHARDPRESS_PROFILE": str(tmp_path / "profile")}
    output = tool.compress(llama, "w4a16-gptq", calibration, ranks=2, environment=environment)
    assert_same_checkpoint(output, tool.compress(llama, "w4a16-gptq", calibration))
    rows = read_json(tmp_path / "profile.0.json")
    assert [row["seconds"] for row in rows] == sorted(
        (row["seconds"] for row in rows), reverse=True
    )
    calls = {(row["phase"], row["operation"]): row["calls"] for row in rows}
    assert calls["solve", "GptqBlock"] > 0 and calls["forward", "attention"] > 0
    assert (tmp_path / "profile.1.json").exists()
    nowhere = {"SHARDPRESS_PROFILE": str(tmp_path / "missing" / "profile")}
    assert "cannot be created" in tool.refusal(llama, "fp8", environment=nowhere, ranks=2)


@pytest.mark.parametrize(("timeout", "level"), [(0, "FUNNELED"), (600, "MULTIPLE")])
def test_only_the_watchdog_asks_mpi_for_threads(program, llama, timeout, level):
    output = program.compress(llama, "fp8", flags=["--timeout", timeout], ranks=2)
    assert f"grants MPI_THREAD_{level}" in (output / "shardpress" / "log.txt").read_text()


def test_emulated_auto_fails_if_only_some_ranks_have_a_gpu(emulated, llama, tmp_path):
    command = [*with_visible("0", ""), *automatic(emulated, llama, tmp_path / "output")]
    message = the_error(emulated.start(command, ranks=2))
    assert "rank 1" in message and "CUDA finds no GPU" in message


@pytest.mark.parametrize(
    ("environment", "cause", "remedy"),
    [
        ({"EMULATION_DRIVER": "0"}, "no NVIDIA driver", "--device cpu"),
        ({"EMULATION_DRIVER": "11080"}, "supports CUDA 11.8", "update the driver"),
        ({"EMULATION_CAPABILITY": "75"}, "compute capability 7.5", "Ampere"),
        ({"CUDA_VISIBLE_DEVICES": "9"}, "CUDA_VISIBLE_DEVICES is '9'", "--gpus-per-node"),
        ({"EMULATION_MEMORY": "17000000"}, "this job needs", "more GPUs"),
        ({"SHARDPRESS_CUDA_MODULE": "/missing.so"}, "/missing.so: is missing", "CUDA Toolkit"),
    ],
    ids=["no-driver", "old-driver", "old-card", "no-card", "small-card", "no-module"],
)
def test_emulated_auto_never_falls_back(emulated, llama, tmp_path, environment, cause, remedy):
    result = emulated.start(automatic(emulated, llama, tmp_path / "output"), environment, ranks=2)
    found_cause, found_remedy = the_error(result).split("remedy:")
    assert cause in found_cause and remedy in found_remedy
    assert not (tmp_path / "output").exists()


def test_emulated_card_that_runs_out_of_memory(emulated, llama):
    environment = {"EMULATION_MEMORY": "10000000"}
    message = emulated.refusal(llama, "fp8", exit_code=1, environment=environment, ranks=2)
    assert "device memory: ran out" in message and "end other programs" in message


def test_emulated_module_is_not_replaced_by_another_library(emulated, llama, build, tmp_path):
    other = shutil.copy(build / "test-bin" / "libcuda_emulation.so", tmp_path)
    message = emulated.refusal(llama, "fp8", environment={"SHARDPRESS_CUDA_MODULE": other})
    assert "does not belong to this build" in message


def test_cuda_without_a_gpu_is_refused(program, llama, tmp_path):
    """With the real module and libraries, where the build has them."""
    command = [*automatic(program, llama, tmp_path / "output"), "--device", "cuda"]
    assert "--device cpu" in the_error(program.start(command, ranks=2))


def test_a_budget_must_be_a_size(program, llama):
    assert "'lots' is not a size" in program.refusal(
        llama, "fp8", flags=["--device-memory", "lots"]
    )


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"EMULATION_NCCL_FAULT": "1:20"}, "NCCL: a message between GPUs failed: remote process"),
        ({"EMULATION_LAUNCH_FAULT": "1:30"}, "GPU: "),
    ],
    ids=["nccl", "kernel"],
)
def test_emulated_fault_on_one_gpu_ends_the_job(
    emulated, llama, calibration, tmp_path, environment, cause
):
    output = tmp_path / "output"
    result = emulated.try_compress(
        llama, output, "w4a16-gptq", calibration, ranks=2, environment=environment
    )
    message = the_error(result, exit_code=1)
    assert f"{ERROR_PREFIX}rank 1 on " in result.stderr and cause in message
    assert_nothing_loadable(output)
