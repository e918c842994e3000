"""Turn a data set into token ids that shardpress can calibrate or evaluate on.

shardpress reads most data as it is. This is for a data set on the Hugging Face hub, another
column, another template, or a tokenizer with code of its own.

DATA is JSON Lines, a JSON array, a .txt file, CSV, Parquet or Arrow, a data set's folder, or its
name on the hub. A row holds `input_ids`, a chat, `text`, or a prompt and its answer. Chats are put
in the model's own template. Each line of OUTPUT is {"input_ids": [...]}.
"""

import argparse
import difflib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from shardpress_ids.encoding import make_encoder
from shardpress_ids.errors import INSTALL, ROW_FORM, InputError, RowError
from shardpress_ids.rows import read_rows
from shardpress_ids.serving import serve

EXAMPLE = (
    "shardpress-ids MODEL HuggingFaceH4/ultrachat_200k ids.jsonl --split train_sft --limit 5000"
)
POSITIONALS = ("model", "data", "output")


def encoded_rows(arguments: argparse.Namespace) -> Iterator[list[int]]:
    encoder = make_encoder(arguments.model, arguments.template, arguments.trust_remote_code)
    for place, row in read_rows(arguments.data, arguments.subset, arguments.split):
        try:
            ids = encoder.encode(row, arguments.column)
        except RowError as error:
            raise InputError(arguments.data, f"{place} {error}", ROW_FORM) from error
        if ids:
            yield ids


def convert(arguments: argparse.Namespace) -> str:
    output: Path = arguments.output
    if output.exists():
        raise InputError(output, "already exists", "remove it, or choose another name")
    rows = tokens = 0
    # Half an output would pass for a smaller data set.
    partial = output.with_name(output.name + ".partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            for ids in itertools.islice(encoded_rows(arguments), arguments.limit):
                file.write(json.dumps({"input_ids": ids}) + "\n")
                rows += 1
                tokens += len(ids)
        if rows == 0:
            raise InputError(arguments.data, "is empty", ROW_FORM)
        partial.replace(output)
    except OSError as error:
        remedy = "check the path, its permissions and the free space"
        failed = output if error.filename in (None, str(partial)) else error.filename
        raise InputError(failed, str(error.strerror), remedy) from error
    finally:
        partial.unlink(missing_ok=True)
    return f"{output}: {rows} row{'' if rows == 1 else 's'}, {tokens} tokens"


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_args()
    if not unknown:
        return arguments
    flags = [f"--{name.replace('_', '-')}" for name in vars(arguments) if name not in POSITIONALS]
    near = "".join(
        f"did you mean {flag}? Or " for flag in difflib.get_close_matches(unknown[0], flags, 1)
    )
    raise InputError("the command line", f"there is no use for {unknown[0]}", f"{near}see --help")


def main() -> int:
    if sys.argv[1:] == ["--serve"]:
        return serve()
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"It needs `{INSTALL}`, but not PyTorch.\n\nexample:\n  {EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", metavar="MODEL", help="the model's folder or hub name")
    parser.add_argument("data", metavar="DATA", help="a file, a folder or a hub name")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="the JSON Lines file to create")
    parser.add_argument("--column", help="the key to read, if it is none of the usual ones")
    parser.add_argument("--subset", help="the data set's configuration")
    parser.add_argument("--split", help="by default, train or the only one")
    parser.add_argument("--limit", type=count, help="stop after this many rows")
    parser.add_argument("--template", type=Path, help="a Jinja file in place of the model's own")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the tokenizer code in the model"
    )
    try:
        print(convert(parse(parser)))
    except InputError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    return 0
