"""Compares shardpress with llm-compressor. scripts/bench.sh sets things up and starts this.

Everything heavy runs in a child process, so that this one takes no memory or time from the runs.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import hybrids
import programs
from children import find_model, last_json, output_of, reporting_errors, say, score, write_token_ids
from generator import checkpoint, tokens
from generator.program import describe
from generator.shapes import SHAPES
from generator.tensors import GeneratorError
from jobs import JOBS, MODEL_TYPES, needed_operations
from measure import BenchmarkError, measure
from options import parse_options
from programs import HERE, Invocation, Task
from results import Comparison, Results, Run, markdown
from scale.runner import tensor_sizes


def read_config(model: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((model / "config.json").read_text())
    if config.get("model_type") not in MODEL_TYPES:
        raise BenchmarkError(
            f"{model}: cannot count the operations of model_type {config.get('model_type')}; "
            f"use one of {', '.join(MODEL_TYPES)}"
        )
    return config


def newest_peer() -> str | None:
    """Returns the newest release on the package index, or None if that cannot be reached."""
    query = ["index", "versions", "llmcompressor", "--ignore-requires-python"]
    done = subprocess.run(
        [sys.executable, "-m", "pip", *query, "--retries=0", "--timeout=15"],
        capture_output=True,
        text=True,
        check=False,
    )
    found = re.match(r"llmcompressor \((.+)\)", done.stdout)
    return found[1] if found else None


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def measure_sgemm(build: Path, results: Results) -> None:
    """Keeps each library's best rate, so that a slow moment cannot flatter the programs."""
    say("measuring the SGEMM rate")
    commands: list[list[str | Path]] = [
        [build / "bench-bin" / "sgemm_rate"],
        [sys.executable, HERE / "sgemm_rate.py"],
    ]
    for command in commands:
        rate = last_json(command, results.cores)
        best = results.sgemm_flops.get(rate["library"], 0.0)
        results.sgemm_flops[rate["library"]] = max(best, rate["flops"])


def warm_page_cache(model: Path) -> None:
    for path in model.glob("*.safetensors"):
        with path.open("rb") as weights:
            while weights.read(1 << 20):
                pass


def timed_run(task: Task, invocation: Invocation) -> Run:
    # Asking for the version also brings the program's libraries into the page cache.
    lines = output_of(invocation.version_command, invocation.environment).splitlines()
    # Ours goes on to its libraries, and a peer may log before it.
    version = lines[0] if lines[0].startswith("shardpress") else lines[-1]
    warm_page_cache(task.model)
    if invocation.output.exists():
        shutil.rmtree(invocation.output)
    # Otherwise this run would pay for writing out the previous one's files.
    os.sync()
    log = Path(f"{invocation.output}.log")
    say(f"{task.job} with {invocation.label}; log in {log}")
    measurement = measure(invocation.command, invocation.environment, log)
    say(f"took {measurement.seconds:.1f} s and {measurement.peak_memory_bytes / 1e6:.0f} MB")
    return Run(invocation.label, version, invocation.command, str(invocation.output), measurement)


def peer_invocations(task: Task, options: Namespace) -> list[Invocation]:
    sizes, invocations = options.peer_batch_size, []
    for size in sizes:
        arguments = ["--batch-size", str(size)]
        if options.generated:
            arguments += ["--mixture", "--settings", json.dumps({"ignore": hybrids.PEER_IGNORES})]
        named = replace(task, job=f"{task.job}-batches-of-{size}") if len(sizes) > 1 else task
        peer = programs.peer(named, task.job, options.output, arguments, options.peer_python)
        label = f"{peer.label}, batches of {size}" if len(sizes) > 1 else peer.label
        invocations.append(replace(peer, label=label))
    return invocations


def check_same_layers(runs: list[Run]) -> None:
    """The times compare only if all did the same work."""
    # transformers may save a model under another root than it was read from.
    first, *others = (
        {
            name.split(".", 1)[1]
            for name in tensor_sizes(Path(run.output))
            if name.endswith("_packed")
        }
        for run in runs
    )
    for run, packed in zip(runs[1:], others, strict=True):
        if packed != first:
            raise BenchmarkError(
                f"{run.label} and {runs[0].label} differ on whether to write "
                f"{min(packed ^ first)}; give both the same layers to ignore"
            )


def compare(task: Task, config: dict[str, Any], options: Namespace) -> Comparison:
    program = options.build / "bin" / "shardpress"
    settings = {**JOBS[task.job].settings, "dtype": "float32"}
    ours = [
        programs.shardpress(task, program, ranks, options.output, settings)
        for ranks in options.ranks
    ]
    if options.generated:
        tensors = describe(config)["tensors"]
        needed = hybrids.needed_operations(config, tensors, task.samples, task.length)
    else:
        needed = needed_operations(JOBS[task.job], config, task.samples, task.length)
    own_runs = [timed_run(task, invocation) for invocation in ours]
    peers = [timed_run(task, invocation) for invocation in peer_invocations(task, options)]
    check_same_layers([*own_runs, *peers])
    fastest, *slower = sorted(peers, key=lambda run: run.measurement.seconds)
    return Comparison(task.job, needed, fastest, own_runs, slower)


def judge(model: Path, test_ids: Path, results: Results) -> None:
    say("scoring the outputs with transformers")
    runs = [run for comparison in results.comparisons for run in comparison.runs]
    outputs = [run.output for run in runs]
    scores = score(model, outputs, [test_ids], results.cores)[str(test_ids)]
    results.source_perplexity = scores[str(model)]["perplexity"]
    for run in runs:
        run.kl, run.perplexity = scores[run.output]["kl"], scores[run.output]["perplexity"]


def warn_of_newer_peer(results: Results) -> None:
    for comparison in results.comparisons:
        is_newest = f"llmcompressor {results.newest_peer}," in comparison.peer.version
        if comparison.job == "gptq" and results.newest_peer and not is_newest:
            say(
                f"warning: GPTQ did not run with the newest llm-compressor, {results.newest_peer}; "
                "install that in a virtual environment and pass its python as --peer-python"
            )


def save(results: Results, folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(asdict(results), indent=2) + "\n")
    (folder / "results.md").write_text(markdown(results) + "\n")


def given_inputs(
    options: Namespace, calibration_ids: Path, test_ids: Path
) -> tuple[Path, dict[str, Any]]:
    model = find_model(options.model)
    config = read_config(model)
    length = f"--length={options.length}"
    spread = (f"--windows={options.samples}", length, "--spread")
    write_token_ids(model, options.calibration_text, calibration_ids, *spread)
    if not options.skip_kl:
        write_token_ids(model, options.test_text, test_ids, f"--windows={options.windows}", length)
    return model, config


def generated_inputs(
    options: Namespace, calibration_ids: Path, test_ids: Path
) -> tuple[Path, dict[str, Any]]:
    model, config = options.output / f"generated-{options.generated}", SHAPES[options.generated]
    shutil.rmtree(model, ignore_errors=True)
    try:
        checkpoint.write_model(model, config)
    except GeneratorError as error:
        raise BenchmarkError(str(error)) from None
    tokens.write_token_ids(calibration_ids, config["vocab_size"], options.samples, options.length)
    tokens.write_token_ids(test_ids, config["vocab_size"], options.windows, options.length, seed=1)
    return model, config


def benchmark(options: Namespace) -> None:
    os.sched_setaffinity(0, options.cores)
    folder: Path = options.output
    folder.mkdir(parents=True, exist_ok=True)
    calibration_ids, test_ids = folder / "calibration.jsonl", folder / "test.jsonl"
    inputs = generated_inputs if options.generated else given_inputs
    model, config = inputs(options, calibration_ids, test_ids)

    results = Results(
        model=options.model,
        samples=options.samples,
        length=options.length,
        processor=processor_name(),
        cores=options.cores,
        newest_peer=newest_peer(),
    )
    measure_sgemm(options.build, results)
    for job in options.jobs:
        task = Task(job, model, calibration_ids, options.samples, options.length, options.cores)
        results.comparisons.append(compare(task, config, options))
        measure_sgemm(options.build, results)
        save(results, folder)
    if not options.skip_kl:
        results.test_windows = options.windows
        judge(model, test_ids, results)
        save(results, folder)

    print(markdown(results))
    warn_of_newer_peer(results)
    say(f"the figures are in {folder / 'results.json'}")


if __name__ == "__main__":
    with reporting_errors():
        benchmark(parse_options())
