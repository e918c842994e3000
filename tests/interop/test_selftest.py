"""`shardpress selftest` passes where all is well, and says what is wrong where it is not."""

import json

import pytest

from program import ERROR_PREFIX, succeeded, the_error

AREAS = {
    "copy",
    "kernel",
    "launch",
    "broadcast",
    "multiply",
    "cholesky",
    "attend",
    "scan",
    "exchange",
    "agree",
    "select",
    "same bits",
    "job",
}
GPU_RATES = {
    "gemm_bfloat16_flops",
    "host_to_device_bytes_per_second",
    "device_to_host_bytes_per_second",
}


def selftest(program, scratch, *flags, **options):
    arguments = ["--quick", "--threads", 1, "--device", program.device, "--scratch", scratch]
    result = program.run("selftest", *arguments, *flags, **options)
    assert not list(scratch.iterdir())
    return result


def assert_passes(program, scratch, ranks, **options):
    result = succeeded(selftest(program, scratch, "--json", ranks=ranks, **options))
    report = json.loads(result.stdout)
    assert report["passed"] and report["ranks"] == ranks
    assert all(check["passed"] and check["detail"] for check in report["checks"])
    assert {check["name"].split("/")[0] for check in report["checks"]} == AREAS
    assert ("cuBLAS" in report["device"]) == (program.device == "cuda")

    absent = {key for key, rate in report["rates"].items() if rate is None}
    assert absent == (GPU_RATES if program.device == "cpu" else set()) | (
        {"gather_bytes_per_second"} if ranks == 1 else set()
    )
    for key in report["rates"].keys() - absent:
        by_rank = report["rate_details"][key]["by_rank"]
        assert len(by_rank) == ranks and report["rates"][key] == min(by_rank) > 0
    assert "gemm_float32_flops" in report["rate_details"]
    return result


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_passes_on_the_cpu(program, tmp_path, ranks):
    assert_passes(program, tmp_path, ranks)


@pytest.mark.parametrize(("ranks", "schedule"), [(1, "lazy"), (2, "eager"), (3, "random:1")])
def test_emulated_gpus_pass(emulated, tmp_path, ranks, schedule):
    assert_passes(emulated, tmp_path, ranks, environment={"EMULATION_SCHEDULE": schedule})


def test_emulated_ranks_that_share_a_gpu_pass(emulated, tmp_path):
    result = assert_passes(emulated, tmp_path, 2, environment={"CUDA_VISIBLE_DEVICES": "0"})
    assert "share a GPU" in result.stderr


def test_text_comes_once_and_the_temporary_folder_goes(program, tmp_path):
    environment = {"TMPDIR": str(tmp_path)}
    result = program.run("selftest", "--quick", ranks=2, environment=environment)
    text = succeeded(result).stdout
    assert text.count("kernel/GptqBlock") == text.count("GEMM in float32") == 1
    assert "mean little" in text and text.endswith(" checks passed\n")
    assert not list(tmp_path.glob("shardpress*"))


def test_emulated_failures_do_not_stop_the_other_checks(emulated, tmp_path):
    # On this card, cuBLAS's workspaces take 16 MiB.
    flags = ["--json", "--device-memory", (16 << 20) + 500_000]
    result = selftest(emulated, tmp_path, *flags, environment={"EMULATION_CAPABILITY": "80"})
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert result.returncode == 1 and not report["passed"]
    assert "raise --device-memory" in checks["copy/in order"]["detail"]
    assert checks["copy/in order"]["failed_ranks"] == [0] and checks["agree/max"]["passed"]
    assert f"{ERROR_PREFIX}selftest: these checks failed: copy/in order" in result.stderr


def test_emulated_kernel_fault_names_its_rank_and_check(emulated, tmp_path):
    environment = {"EMULATION_LAUNCH_FAULT": "1:3"}  # Convert is launched twice.
    message = the_error(selftest(emulated, tmp_path, ranks=2, environment=environment), 1)
    assert message.startswith("rank 1 on ") and "check 'kernel/MeasureTiles': GPU: " in message


def test_emulated_bad_link_shows_before_any_check(emulated, tmp_path):
    result = selftest(emulated, tmp_path, ranks=2, environment={"EMULATION_NCCL_FAULT": "1:1"})
    message = the_error(result, 1)
    assert message.startswith("rank 1 on ") and "NCCL: a message between GPUs failed" in message
    assert "] checking " not in result.stderr


def test_a_rank_whose_bits_differ_is_named(program, build):
    result = program.start([build / "test-bin" / "selftest_probe", "same bits/tile"], ranks=3)
    assert succeeded(result).stdout.startswith("FAILED rank 2 on ")
    assert "against rank 0: at [2, 5] expected" in result.stdout


def test_scratch_must_exist(program, tmp_path):
    message = the_error(program.run("selftest", "--scratch", tmp_path / "missing", ranks=2))
    assert "missing: cannot hold" in message and "--scratch" in message


def test_scratch_must_be_shared(program, tmp_path):
    """As on two nodes, one path names a different folder for each rank."""
    for rank in "01":
        (tmp_path / rank).mkdir()
    in_own_folder = ["sh", "-c", 'cd "$0/$OMPI_COMM_WORLD_RANK" && exec "$@"', tmp_path]
    command = [*in_own_folder, program.executable, "selftest", "--scratch", "/proc/self/cwd"]
    message = the_error(program.start(command, ranks=2))
    assert "rank 1" in message and "--scratch" in message
    assert not list((tmp_path / "0").iterdir())
