"""Measures experts, memory limits, resuming and `plan`, on generated models and two cores."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from children import say
from generator.tensors import GeneratorError
from measure import BenchmarkError
from options import BUILD, CHECKOUT, names, numbers, whole_cores
from scale import memory, planning, resuming, speed
from scale.runner import Record, Runner

PARTS: dict[str, Callable[[Runner, argparse.Namespace], Record]] = {
    "experts": lambda runner, options: speed.experts(runner, options.peer_batch_sizes),
    "ranks": lambda runner, _: speed.ranks(runner),
    "cap": lambda runner, _: memory.cap(runner),
    "level": lambda runner, _: memory.level(runner),
    "resume": lambda runner, _: resuming.resume(runner),
    "plan": lambda runner, _: planning.plan(runner),
    "forecast": lambda runner, _: planning.forecast(runner),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench-scale.sh", description=__doc__)
    add = parser.add_argument
    add("--parts", type=names, default=list(PARTS), help=f"default: {','.join(PARTS)}")
    add("--quick", action="store_true", help="tiny sizes, which show only that everything runs")
    add("--peer-batch-sizes", type=numbers, default=[1, 16], help="default: 1,16")
    default = CHECKOUT / "out" / "bench-scale"
    add("--output", type=Path, default=default, help="gets PART.json; needs 11 GB while it runs")
    options = parser.parse_args()
    options.output, options.cores = options.output.resolve(), whole_cores()[:2]

    if not set(options.parts) <= set(PARTS):
        parser.error(f"--parts: choose among {', '.join(PARTS)}")
    if options.peer_batch_sizes[0] < 1:
        parser.error("--peer-batch-sizes: each must be at least 1")
    if len(options.cores) < 2 and options.parts != ["forecast"]:
        parser.error("every part but forecast needs two physical cores")
    if (options.output / "work").exists():
        parser.error(f"--output: {options.output / 'work'} is in the way; remove it")
    return options


def main() -> None:
    options = parse_options()
    os.sched_setaffinity(0, options.cores)
    options.output.mkdir(parents=True, exist_ok=True)
    runner = Runner(BUILD / "bin" / "shardpress", options.output, options.cores, options.quick)
    failed = []
    for part in options.parts:
        path = options.output / f"{part}{'-quick' if options.quick else ''}.json"
        path.unlink(missing_ok=True)
        try:
            path.write_text(json.dumps(PARTS[part](runner, options), indent=2) + "\n")
        except (BenchmarkError, GeneratorError) as error:
            say(f"{part}: error: {error}")
            failed.append(part)
        finally:
            runner.clean()
    if failed:
        sys.exit(f"scripts/bench-scale.sh: error: these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
