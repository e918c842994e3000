"""An installation works after it is moved. scripts/check-install.sh tries it in a bare system."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHARDPRESS_BUILD", CHECKOUT / "build")).resolve()


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


def test_it_runs_a_recipe(prefix, tmp_path):
    program, share = prefix / "bin/shardpress", prefix / "share/shardpress"
    generator = share / "scripts/generate_model.py"
    output_of(sys.executable, generator, "model", "--shape", "tiny-llama", cwd=tmp_path)
    for name, job in (("a", "fp8"), ("b", share / "jobs/fp8.json")):
        output_of(program, "compress", "model", name, "--job", job, "--device", "cpu", cwd=tmp_path)
    output_of(program, "diff", "a", "b", cwd=tmp_path)
    assert "--split" in output_of(sys.executable, prefix / "bin/shardpress-ids", "--help")
    assert (share / "jobs/job.schema.json").is_file()


def test_it_finds_its_own_cuda_module(prefix):
    module = prefix / "lib/shardpress/libshardpress_cuda.so"
    if not module.exists():
        pytest.skip("this build has no CUDA back end")
    assert "CUDA: none" not in output_of(prefix / "bin/shardpress", "--version")
    hidden = module.rename(module.with_name("hidden"))
    assert f"{module}: is missing" in output_of(prefix / "bin/shardpress", "--version")
    hidden.rename(module)


def test_the_slurm_scripts_find_the_program(prefix):
    environment = {"SHARDPRESS_CHECKOUT": str(prefix / "share/shardpress"), "PATH": os.defpath}
    environment["SHARDPRESS_LAUNCHER"] = "mpirun"
    script = 'source "$SHARDPRESS_CHECKOUT/slurm/launch.sh" >/dev/null; echo "$program"'
    found = output_of("bash", "-c", script, env=environment | {"SLURM_JOB_ID": "1"})
    assert found.strip() == str(prefix / "bin/shardpress")


def test_another_project_builds_against_it(prefix, tmp_path):
    source = Path(__file__).with_name("consumer")
    output_of("cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert "65536 bytes in" in output_of(tmp_path / "consumer", tmp_path / "sparse.safetensors")


def test_the_manual_page(prefix):
    if shutil.which("groff") is None:
        pytest.skip("groff is not installed")
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbu", prefix / "share/man/man1/shardpress.1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert "shardpress verify out/llama-w4" in result.stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("co", "compress convert"),
        ("compress a b --cal", "--calibration"),
        ("compress --job w4a16", "w4a16-best w4a16-gptq"),
        ("eval --device c", "cpu cuda"),
        ("convert --to tr", "trtllm"),
        ("convert --dtype b", "bfloat16"),
        ("plan --set quantize.gr", "quantize.group_size="),
    ],
)
def test_completion(prefix, typed, offered):
    script = """source "$0"; COMP_WORDS=(shardpress "$@") COMP_CWORD=$#
        _shardpress shardpress "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    file = prefix / "share/bash-completion/completions/shardpress"
    assert output_of("bash", "-c", script, file, *typed.split()).strip() == offered
