"""The command line of scripts/bench.sh."""

import argparse
import os
from pathlib import Path
from typing import Any

from hybrids import SHAPE_NAMES
from jobs import JOBS

CHECKOUT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("SHARDPRESS_BUILD", CHECKOUT / "build")).resolve()

DESCRIPTION = """\
Runs shardpress and llm-compressor on the same model, token ids, settings and cores, and prints
their time, peak memory and KL divergence from the source. Run it on an idle machine."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def numbers(text: str) -> list[int]:
    return sorted({int(part) for part in text.split(",")})


def names(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def common_parser(
    program: str, description: str, length: int, needs_texts: bool = True
) -> argparse.ArgumentParser:
    """Returns a parser with the arguments that scripts/bench-accuracy.sh takes too."""
    parser = argparse.ArgumentParser(prog=program, description=description)
    add = parser.add_argument
    text: dict[str, Any] = {"type": Path} | ({} if needs_texts else {"nargs": "?"})
    add("calibration_text", **text, help="plain text, from which the samples are taken")
    add("test_text", **text, help="other plain text, on which the outputs are scored")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="folder or hub name (default: %(default)s)",
    )
    add("--samples", type=positive, default=64, help="calibration samples (default: %(default)s)")
    add("--length", type=positive, default=length, help="tokens in a sample (default: %(default)s)")
    add("--cores", type=numbers, help="processor numbers, such as 0,1 (default: two whole cores)")
    return parser


def make_parser() -> argparse.ArgumentParser:
    parser = common_parser("scripts/bench.sh", DESCRIPTION, length=512, needs_texts=False)
    add = parser.add_argument
    add(
        "--generated",
        choices=SHAPE_NAMES,
        metavar="SHAPE",
        help=f"GPTQ on random weights and ids, without texts: {', '.join(SHAPE_NAMES)}",
    )
    add("--windows", type=positive, default=128, help="test windows (default: %(default)s)")
    add("--skip-kl", action="store_true", help="measure only time and memory")
    add("--jobs", type=names, default=list(JOBS), help=f"default: {','.join(JOBS)}")
    add("--ranks", type=numbers, help="rank counts to run, such as 1,2 (default: one per core)")
    add(
        "--peer-batch-size",
        type=numbers,
        default=[1],
        help="sizes to run, such as 1,8; ratios are to the best (default: 1, llm-compressor's own)",
    )
    add("--peer-python", type=Path, help="a Python with another llm-compressor, to run GPTQ with")
    add("--output", type=Path, default=CHECKOUT / "out" / "bench", help="default: out/bench")
    return parser


def whole_cores() -> list[int]:
    """Returns one allowed processor of each physical core, so that no two share their units."""
    first_of_siblings: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first_of_siblings.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(first_of_siblings.values())


def require_files(parser: argparse.ArgumentParser, *paths: Path | None) -> None:
    for path in paths:
        if path is not None and not path.is_file():
            parser.error(f"{path}: no such file")


def parse_common(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    options.cores = options.cores or whole_cores()[:2]
    options.output = options.output.resolve()
    options.build = BUILD

    require_files(parser, options.calibration_text, options.test_text)
    if not set(options.cores) <= os.sched_getaffinity(0):
        parser.error(f"--cores: choose among {sorted(os.sched_getaffinity(0))}")
    if options.length < 2:
        parser.error("--length: a window needs at least 2 tokens")
    return options


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parse_common(parser)
    options.ranks = options.ranks or [len(options.cores)]

    if options.generated:
        options.model, options.jobs = options.generated, ["gptq"]
        if options.calibration_text:
            parser.error("--generated makes its own token ids; leave out the texts")
    elif not options.test_text:
        parser.error("give a calibration text and a test text, or --generated SHAPE")
    if options.peer_batch_size[0] < 1:
        parser.error("--peer-batch-size: each must be at least 1")
    require_files(parser, options.peer_python)
    if not set(options.jobs) <= set(JOBS):
        parser.error(f"--jobs: choose among {', '.join(JOBS)}")
    if any(ranks < 1 or len(options.cores) % ranks for ranks in options.ranks):
        parser.error(f"--ranks: each count must divide the {len(options.cores)} cores evenly")
    return options
