"""Runs shardpress and its test probe, alone or under mpirun."""

import json
import os
import subprocess
from contextlib import contextmanager

import torch
from safetensors.torch import load_file

from tiny_models import read_json, write_json

TIMEOUT_SECONDS = 120
ERROR_PREFIX = "shardpress: error: "

# Shared memory and loopback only, and none of the slow probing for network hardware.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_ess_singleton_isolated": "1",
    # The tests run more ranks and threads than there are cores, so none may spin while it waits.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMP_WAIT_POLICY": "passive",
    # Otherwise mpirun waits a second or two after every failure.
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}
# Where a test names no device it means the CPU, even on a machine with a GPU.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def started(command, ranks=1, environment=None, **options):
    """Starts a command, and makes sure that it has ended when the block is left."""
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", ranks] if ranks > 1 else []
    with subprocess.Popen(
        [str(word) for word in (*launcher, *command)],
        env=os.environ | MPI_ENVIRONMENT | NO_GPUS | (environment or {}),
        text=True,
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        | options,
    ) as process:
        try:
            yield process
        finally:
            # Not SIGKILL at first: mpirun needs a moment to take its ranks with it.
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def run(command, **options):
    with started(command, **options) as process:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def succeeded(result):
    assert result.returncode == 0, f"{' '.join(result.args)}\n{result.stderr}"
    return result


def the_error(result, exit_code=2):
    """Checks for exactly one error, with a remedy, and returns its text."""
    context = f"{' '.join(result.args)}\n{result.stderr}"
    assert result.returncode == exit_code, context
    assert result.stderr.count(ERROR_PREFIX) == 1, context
    assert result.stdout == "", context
    # mpirun's own remarks follow a rule of dashes.
    message = result.stderr.split(ERROR_PREFIX)[1].split("-" * 20)[0]
    assert "\n  remedy: " in message, context
    return message


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def checkpoint_files(output):
    """What must not differ between two runs of one job: everything outside shardpress/."""
    files = {}
    for path in sorted(output.glob("*")):
        if path.is_file():
            files[path.name] = path.read_bytes()
        # Not even listed, since ranks whose launcher was killed may still be tidying it.
        elif path.name != "shardpress":
            files |= {f"{path.name}/{name}": data for name, data in files_in(path).items()}
    return files


def subject_of_card(output):
    """The job's settings, the source's size, and whether the source has a name on the hub."""
    job = read_json(output / "shardpress" / "job.json") | {"model": None, "output": None}
    job["calibration"].pop("data", None)
    is_named = "\nbase_model: " in (output / "README.md").read_text()
    return job, report_of(output)["source_bytes"], is_named


def assert_same_checkpoint(left, right):
    left_files, right_files = checkpoint_files(left), checkpoint_files(right)
    assert "config.json" in left_files
    assert list(left_files) == list(right_files)
    differing = [name for name in left_files if left_files[name] != right_files[name]]
    # Two jobs, or two sources, may lead to the same weights, and their cards then differ.
    if "README.md" in differing and subject_of_card(left) != subject_of_card(right):
        differing.remove("README.md")
    assert not differing, f"between {left} and {right}"


def assert_nothing_loadable(output):
    for name in ("config.json", "model.safetensors", "model.safetensors.index.json"):
        assert not (output / name).exists()


def report_of(output):
    return read_json(output / "shardpress" / "report.json")


def modules_of(output):
    return {module["name"]: module for module in report_of(output)["modules"]}


def reads_data(job):
    """Whether a job's keys call for calibration, by docs/jobs.md."""
    if any(
        job.get(key) is not None
        for key in ("smooth", "correct", "kv_cache", "target_size", "prune_experts")
    ):
        return True
    if {"statistics", "hessians"} & set(job.get("keep", ())):
        return True
    for holder in (job, *job.get("overrides", ())):
        prune, quantize = (
            job.get(key, {}) | holder[key] if key in holder else None
            for key in ("prune", "quantize")
        )
        if prune is not None and (
            prune.get("method") != "magnitude" or "owl" in prune or prune.get("passes")
        ):
            return True
        if quantize is not None and (
            quantize.get("method", "rtn") != "rtn"
            or quantize.get("scales", "minmax") != "minmax"
            or quantize.get("passes")
            or quantize.get("scheme") in ("FP8", "NVFP4")
        ):
            return True
    return False


class Program:
    """The programs of one build. A job is a dictionary, or the name of a recipe. So that a table of
    jobs can share one file of data, a dictionary is given it only if it would read it."""

    def __init__(self, build, tmp_path_factory, device="cpu", environment=None):
        self.device = device
        # Timed snapshots would make counts of transfers and of replayed blocks depend on the clock.
        self.environment = {"SHARDPRESS_TEST_DEVICE": device, "SHARDPRESS_SNAPSHOTS": "on-stop"}
        self.environment |= environment or {}
        self.executable = build / "bin" / "shardpress"
        self._probe = build / "test-bin" / "model_probe"
        self._tmp_path_factory = tmp_path_factory

    def fresh_path(self, name):
        return self._tmp_path_factory.mktemp("run") / name

    def start(self, command, environment=None, **options):
        return run(command, environment=self.environment | (environment or {}), **options)

    def run(self, *arguments, **options):
        return self.start([self.executable, *arguments], **options)

    def compress_command(self, source, output, job, data=None, flags=()):
        if isinstance(job, dict):
            data = data if data and reads_data(job) else None
            job = write_json(self.fresh_path("job.json"), job)
        command = [self.executable, "compress", source, output, "--job", job]
        command += ["--device", self.device]
        return command + (["--calibration", data] if data else []) + list(flags)

    def try_compress(self, source, output, job, data=None, flags=(), **options):
        return self.start(self.compress_command(source, output, job, data, flags), **options)

    def compress(self, source, job, data=None, flags=(), **options):
        """Runs a job that must succeed, and returns its output folder."""
        output = self.fresh_path("output")
        succeeded(self.try_compress(source, output, job, data, flags, **options))
        return output

    def refusal(self, source, job, data=None, flags=(), exit_code=2, **options):
        """Runs a job that must fail cleanly, and returns its message."""
        output = self.fresh_path("output")
        before = files_in(source)
        result = self.try_compress(source, output, job, data, flags, **options)
        message = the_error(result, exit_code)
        assert_nothing_loadable(output)
        assert files_in(source) == before
        return message

    def evaluate(self, model, data, *flags, **options):
        arguments = ["eval", model, "--data", data, "--json", "--device", self.device, *flags]
        return json.loads(succeeded(self.run(*arguments, **options)).stdout)

    def logits(self, model, data, ranks=1):
        """The logits of all tokens in file order, flattened."""
        output = self.fresh_path("logits.f32")
        succeeded(self.start([self._probe, "logits", model, data, output], ranks=ranks))
        return torch.frombuffer(bytearray(output.read_bytes()), dtype=torch.float32)

    def weights(self, model):
        """Each linear module's weight as the program's reader decodes it: float32 [N, K]."""
        output = self.fresh_path("weights.safetensors")
        succeeded(run([self._probe, "weights", model, output]))
        return {name.removesuffix(".weight"): value for name, value in load_file(output).items()}
