"""The command line of scripts/bench-accuracy.sh."""

import argparse
from pathlib import Path

from accuracy.entries import ENTRIES
from options import CHECKOUT, common_parser, names, parse_common, positive, require_files

DESCRIPTION = """\
Compresses a model with shardpress and with llm-compressor, from the same token ids to the same
stored formats, and prints each result's KL divergence from the source, on the test text and on
source code. Results are kept in the output folder, so entries can be run at different times."""


def make_parser() -> argparse.ArgumentParser:
    parser = common_parser("scripts/bench-accuracy.sh", DESCRIPTION, length=256)
    add = parser.add_argument
    add("--windows", type=positive, default=48, help="of the test text (default: %(default)s)")
    add("--test-length", type=positive, default=512, help="of a window (default: %(default)s)")
    add("--other-text", type=Path, action="append", default=[], help="one more text to score on")
    add(
        "--other-windows",
        type=positive,
        default=24,
        help="of the source code and each other text (default: %(default)s)",
    )
    add("--chat-model", help="a folder or hub name; its answers are one more text to score on")
    add("--untie", action="store_true", help="give all entries the model with a head of its own")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only",
        type=names,
        default=list(ENTRIES),
        help=f"entries to run, with commas between (default: all of {', '.join(ENTRIES)})",
    )
    choice.add_argument("--report", action="store_true", help="run nothing; print what is kept")
    add("--again", action="store_true", help="run the entries even if their results are kept")
    add("--keep-models", action="store_true", help="do not delete each model once it is scored")
    add("--output", type=Path, default=CHECKOUT / "out" / "accuracy", help="default: out/accuracy")
    return parser


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parse_common(parser)
    require_files(parser, *options.other_text)
    if not set(options.only) <= set(ENTRIES):
        parser.error(f"--only: choose among {', '.join(ENTRIES)}")
    if options.test_length < 2:
        parser.error("--test-length: a window needs at least 2 tokens")
    return options
