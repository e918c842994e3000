"""What gpu-check.sh decides on a GPU host, whose programs are played by shell scripts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


class Host:
    """Has a bundle, one GPU, and a CUDA module that needs a library which is in a wheel."""

    def __init__(self, folder, libraries):
        self.folder = folder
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
        for name in ("shardpress", "mpirun", "compute-sanitizer"):
            self.play(f"bin/{name}", 'echo "$* with $LD_LIBRARY_PATH"')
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

    def log(self, step):
        return (self.folder / "out/gpu-check" / f"{step}.log").read_text()

    def verdicts(self):
        lines = (self.folder / "out/gpu-check/summary.txt").read_text().splitlines()[1:-1]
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
    assert host.log("selftest-4-ranks").startswith("-n 4 ")
    assert host.log("selftest-1-rank").endswith(f" with {host.wheel}\n")
    assert not any((host.folder / "tmp").iterdir())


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
    host.play("bin/mpirun", "sleep 50")
    for name in ("device_test", "runtime_test", "methods_test"):
        host.play(f"test-bin/{name}", 'test "$SHARDPRESS_TEST_REQUIRE_DEVICE" = 1')

    result = host.check("--seconds", "12", "selftest", "tests", "benchmark")

    assert result.returncode == 1
    assert "exit code 3" in result.stdout
    assert "stopped at its limit of 2 s" in result.stdout
    assert host.verdicts() == {
        "selftest-1-rank": "FAILED",
        "selftest-2-ranks": "FAILED",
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
