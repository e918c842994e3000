#!/usr/bin/env python3
"""Writes a checkpoint with random weights and a byte-level tokenizer, in bounded memory."""

import argparse
import json
import sys
from pathlib import Path

from generator.checkpoint import SHARD_BYTES, write_model
from generator.families import omissions, tensors_of, vocabulary_size
from generator.shapes import SHAPES
from generator.tensors import DTYPES, Config, GeneratorError
from generator.tokens import write_token_ids


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def setting(text: str) -> tuple[str, object]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text}: write KEY=JSON, with a string in quotes"
        ) from None


def config_file(text: str) -> Config:
    try:
        config = json.loads(Path(text).read_text())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from None
    if not isinstance(config, dict):
        raise argparse.ArgumentTypeError(f"{text} does not hold a JSON object")
    return config


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="must not hold a model yet")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--shape", choices=SHAPES, metavar="NAME", help=", ".join(SHAPES))
    source.add_argument("--config", type=config_file, help="a Hugging Face config.json")
    add(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="KEY=JSON",
        help="replaces a key of the config; may be repeated",
    )
    add("--dtype", choices=DTYPES, help="default: the config's, else bfloat16")
    add("--seed", type=int, default=0, help="default: 0")
    add("--headers-only", action="store_true", help="all weights are zero, and take no disk")
    add("--fused-experts", action="store_true", help="two 3-D tensors hold a block's experts")
    add("--shard-size", type=positive, default=SHARD_BYTES, metavar="BYTES", help="default: 5 GB")
    add("--token-ids", type=Path, metavar="FILE", help="also writes random ids, as JSON Lines")
    add("--samples", type=positive, default=64, help="lines of ids (default: %(default)s)")
    add("--length", type=positive, default=512, help="ids in a line (default: %(default)s)")
    return parser


def chosen_config(options: argparse.Namespace) -> Config:
    config: Config = (SHAPES[options.shape] if options.shape else options.config) | dict(
        options.set
    )
    if options.dtype:
        keys = [key for key in ("dtype", "torch_dtype") if key in config]
        config |= dict.fromkeys(keys or ["dtype"], options.dtype)
    # transformers takes the key itself to mean that the model is quantized.
    if not config.get("quantization_config"):
        config.pop("quantization_config", None)
    return config


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    config = chosen_config(options)
    try:
        size = write_model(
            options.folder,
            config,
            tensors_of(config, options.fused_experts),
            seed=options.seed,
            headers_only=options.headers_only,
            shard_bytes=options.shard_size,
        )
        for omission in omissions(config):
            print(f"{parser.prog}: warning: {omission}", file=sys.stderr)
        if options.token_ids:
            sizes = (vocabulary_size(config), options.samples, options.length)
            write_token_ids(options.token_ids, *sizes, options.seed)
    except (GeneratorError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(f"wrote {options.folder}: {size / 1e6:,.1f} MB of tensors")


if __name__ == "__main__":
    main()
