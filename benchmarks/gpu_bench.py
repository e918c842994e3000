"""Times jobs on generated dense and mixture blocks: whole, by kernel, and against plain PyTorch.

It goes on past a failure, and then exits with 1. Outputs that differ are a failure, but a missed
speed target is not. scripts/gpu-check.sh runs it.
"""

import json
import signal
import sys
import tempfile
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path

import torch

from gpu.generate import Inputs
from gpu.program import Program
from gpu.results import Results
from gpu.sizes import MIXTURE_SIZES, SHARED_SIZES, choose_workloads, free_host_bytes
from gpu.tables import markdown
from gpu.tasks import GEMM_SIZES, Tasks
from gpu.workload import JOBS, Mixture
from measure import BenchmarkError

SIZES = [size.name for size in fields(Mixture)]


def say(message: str) -> None:
    print(f"gpu_bench: {message}", file=sys.stderr, flush=True)


def parse_options(arguments: list[str]) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("program", nargs="+", help="the command that starts shardpress, after --")
    add("--output", type=Path, required=True, help="the folder for results.json and results.md")
    add("--scratch", type=Path, help="where the models, about 12 GB, are kept meanwhile")
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--seconds", type=int, help="the time at hand, of which shardpress gets two thirds")
    add("--device", choices=GEMM_SIZES, default="cuda")
    add("--pytorch-device", choices=GEMM_SIZES, help="by default, the same as --device")
    add("--tiny", action="store_true", help="start from shapes that take a second")
    for size in SIZES:
        model = "the mixture" if size in MIXTURE_SIZES else "the dense model"
        model = "both models" if size in SHARED_SIZES else model
        add(f"--{size.replace('_', '-')}", type=int, help=f"of {model}")
    options = parser.parse_args(arguments)
    options.pytorch_device = options.pytorch_device or options.device
    return options


def card_bytes(device: str) -> int | None:
    """A card that PyTorch cannot use fails PyTorch's own tasks, and no others."""
    try:
        return torch.cuda.get_device_properties(0).total_memory if device == "cuda" else None
    except (AssertionError, RuntimeError):
        return None


def save(results: Results, folder: Path) -> None:
    texts = {"json": json.dumps(asdict(results), indent=2), "md": markdown(results)}
    for suffix, text in texts.items():
        # The process may be killed at any moment.
        draft = folder / "results.draft"
        draft.write_text(text + "\n")
        draft.replace(folder / f"results.{suffix}")


def run_all(tasks: dict[str, Callable[[], None]], results: Results, folder: Path) -> None:
    results.unfinished = list(tasks)
    save(results, folder)
    for name, task in tasks.items():
        say(f"running {name}")
        try:
            task()
        except BenchmarkError as error:
            results.failures[name] = str(error)
        except Exception as error:
            traceback.print_exc()
            results.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        if name in results.failures:
            say(f"{name} failed: {results.failures[name]}")
        results.unfinished.remove(name)
        save(results, folder)


def benchmark(options: Namespace, scratch: Path) -> Results:
    device = options.pytorch_device
    given = {size: value for size in SIZES if (value := getattr(options, size)) is not None}
    workloads = choose_workloads(given, options.tiny, card_bytes(device), free_host_bytes())
    workloads = {job: workloads[job] for job in options.jobs}
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results(str(torch.__version__), on_gpu=options.device == device == "cuda")
    program = Program(options.program, options.device, Inputs(scratch), options.output)
    tasks = Tasks(program, workloads, device, scratch, options.seconds, results)
    try:
        run_all(tasks.in_order(), results, options.output)
    finally:
        print(markdown(results), flush=True)
    return results


def main(arguments: list[str]) -> None:
    options = parse_options(arguments)
    try:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder, torch.inference_mode():
            results = benchmark(options, Path(folder))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"gpu_bench: error: {error}")
    if results.failures:
        lines = (f"gpu_bench: error: {task}: {cause}" for task, cause in results.failures.items())
        sys.exit("\n".join(lines))


if __name__ == "__main__":
    # As an exception, it kills a running shardpress, which would otherwise keep the card.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu_bench: error: stopped by SIGTERM"))
    main(sys.argv[1:])
