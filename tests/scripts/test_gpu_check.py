"""What gpu-check.sh decides on a GPU host, whose programs are played by shell scripts."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


class Host:
    """Has a bundle, one GPU, and a CUDA module that needs a library which is in a wheel."""

    def __init__(self, folder, libraries):
        self.folder = folder
        self.archive = folder / "out/gpu-check/gpu-check.tar.gz"
        self.wheel = libraries / "nvidia/cu13/lib"
        self.environment = {
            "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "PYTHONPATH": str(libraries),
        }
        (folder / "tmp").mkdir()
        shutil.copytree(SCRIPTS, folder / "scripts")
        shutil.copytree(libraries / "module", folder / "lib/shardpress")
        (folder / "needs-glibc").write_text("2.4\n")
        for name in ("shardpress", "compute-sanitizer"):
            self.play(f"bin/{name}", 'echo "$* with $LD_LIBRARY_PATH"')
        self.play("bin/mpirun", 'echo "$* over $NCCL_NET; messages go by NCCL"')
        self.play("bin/python3", f'exec "{sys.executable}" -S "$@"')
        self.play("bin/nvidia-smi", "echo 'GPU 0: card'")

    def play(self, name, script):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def check(self, *arguments, **environment):
        command = [self.folder / "scripts/gpu-check.sh", *arguments]
        environment = self.environment | environment
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    def packed(self, name):
        with tarfile.open(self.archive) as archive:
            return archive.extractfile(f"gpu-check/{name}").read().decode()

    def log(self, step):
        return self.packed(f"{step}.log")

    def verdicts(self):
        lines = self.packed("summary.txt").splitlines()[1:-1]
        return {line.split()[1]: line.split()[0] for line in lines}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    wheel = folder / "nvidia/cu13/lib"
    for path, options in (
        (wheel / "libcublas.so.99", []),
        (folder / "nvidia/another/lib/libcublas.so.98", []),
        (folder / "module/libshardpress_cuda.so", [f"-L{wheel}", "-l:libcublas.so.99"]),
    ):
        path.parent.mkdir(parents=True)
        command = ["g++", "-shared", "-x", "c++", os.devnull, "-Wl,--no-as-needed", "-o", path]
        subprocess.run([*command, *options], check=True)
    return folder


@pytest.fixture
def host(tmp_path, libraries):
    return Host(tmp_path, libraries)


def test_selftest_runs_on_one_two_and_all_gpus_with_the_wheels_libraries(host):
    host.play("bin/nvidia-smi", "printf 'GPU %s: card\\n' 0 1 2 3")

    assert host.check("selftest").returncode == 0

    steps = ("selftest-1-rank", "selftest-2-ranks", "selftest-4-ranks")
    assert host.verdicts() == dict.fromkeys(steps, "passed")
    assert " -n 4 " in host.log("selftest-4-ranks")
    assert host.log("selftest-1-rank").endswith(f" with {host.wheel}\n")
    assert not any((host.folder / "tmp").iterdir())


def test_two_ranks_on_one_card_must_also_run_through_nccl(host):
    assert host.check("selftest").returncode == 0
    words = host.log("selftest-2-ranks-nccl").split()
    assert len({word for word in words if word.startswith("NCCL_HOSTID=")}) == 2
    assert "Socket;" in words

    host.play("bin/mpirun", "echo 'ranks share a GPU'")

    assert host.check("selftest").returncode == 1
    assert host.verdicts()["selftest-2-ranks"] == "passed"
    assert host.verdicts()["selftest-2-ranks-nccl"] == "FAILED"


def test_the_benchmark_runs_first_and_leaves_time_for_the_rest(host):
    script = '[ "$1" = -c ] && exit; echo "so far" >"$6/results.md"; sleep 50'
    host.play("bin/with-torch", script)
    wheels = {"CUDA_HOME": str(host.wheel.parent)}

    result = host.check(
        *("--seconds", "8", "--python", "with-torch", "selftest", "benchmark"), **wheels
    )

    assert result.returncode == 1
    assert list(host.verdicts().items())[:2] == [
        ("benchmark", "FAILED"),
        ("selftest-1-rank", "passed"),
    ]
    assert host.packed("results.md") == "so far\n"
    assert str(host.archive) in result.stdout.splitlines()[-1]
    left = {path.name for path in host.archive.parent.iterdir()}
    assert left == {"gpu-check.tar.gz", "results.md", "summary.txt"}


def test_an_interruption_leaves_the_archive_even_if_nobody_reads_the_output(host):
    host.play("bin/mpirun", "echo waiting; sleep 50")
    command = [host.folder / "scripts/gpu-check.sh", "selftest"]

    with subprocess.Popen(command, env=host.environment, stdout=subprocess.PIPE) as check:
        assert b"waiting\n" in check.stdout
        check.stdout.close()
        check.terminate()

    assert check.returncode == 130
    assert host.verdicts() == {"selftest-1-rank": "passed", "selftest-2-ranks": "FAILED"}
    assert host.log("selftest-2-ranks").startswith("waiting")
    assert not any((host.folder / "tmp").iterdir())


def test_sanitizers_but_racecheck_look_only_at_our_kernels(host):
    assert host.check("sanitizer").returncode == 0

    for tool in ("memcheck", "synccheck"):
        assert host.log(tool).startswith(f"--tool {tool} --kernel-name kns=shardpress ")
    assert host.log("racecheck").startswith("--tool racecheck --error-exitcode 1 ")


def test_only_visible_gpus_count(host):
    assert "PASSED on 3 GPU" in host.check("selftest", CUDA_VISIBLE_DEVICES="4,5,7").stdout
    assert "lists no GPU" in host.check("selftest", CUDA_VISIBLE_DEVICES="").stderr


def test_a_toolkit_serves_where_there_are_no_wheels(host):
    refused = host.check("selftest", PYTHONPATH="")
    assert refused.returncode == 1
    assert "libcublas.so.99" in refused.stderr

    assert host.check("selftest", PYTHONPATH="", CUDA_HOME=str(host.wheel.parent)).returncode == 0


def test_a_failure_or_a_hang_fails_the_check_and_the_rest_still_runs(host):
    host.play("bin/shardpress", "exit 3")
    host.play("bin/mpirun", 'case "$*" in *HOSTID*) exit 1 ;; *) sleep 50 ;; esac')
    for name in ("device_test", "runtime_test", "methods_test"):
        host.play(f"test-bin/{name}", 'test "$SHARDPRESS_TEST_REQUIRE_DEVICE" = 1')

    result = host.check("--seconds", "9", "selftest", "tests", "benchmark")

    assert result.returncode == 1
    assert "exit code 3" in result.stdout
    assert "stopped at its limit" in result.stdout
    assert host.verdicts() == {
        "selftest-1-rank": "FAILED",
        "selftest-2-ranks": "FAILED",
        "selftest-2-ranks-nccl": "FAILED",
        "device_test": "passed",
        "runtime_test": "passed",
        "methods_test": "passed",
        "benchmark": "skipped",
    }


@pytest.mark.parametrize(
    ("message", "verdict", "conclusion"),
    [
        ("Invalid __global__ write of size 4 bytes", "FAILED", "FAILED on"),
        ("Error: Device not supported", "skipped", "CHECKED NOTHING on"),
    ],
)
def test_a_sanitizer_that_refuses_the_card_is_no_finding(host, message, verdict, conclusion):
    host.play("bin/compute-sanitizer", f"echo '========= {message}'; exit 1")

    result = host.check("sanitizer")

    assert host.verdicts() == dict.fromkeys(("memcheck", "racecheck", "synccheck"), verdict)
    assert conclusion in result.stdout
    assert result.returncode == 1


def test_a_host_that_is_too_old_for_the_bundle_is_refused(host):
    (host.folder / "needs-glibc").write_text("2.100\n")

    assert "needs glibc 2.100" in host.check().stderr
    assert "needs glibc 2.100" in host.packed("summary.txt")
