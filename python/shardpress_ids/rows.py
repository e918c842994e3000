"""The rows of a file or a data set."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shardpress_ids import chats
from shardpress_ids.errors import ROW_FORM, InputError, need

# About 2,000 tokens.
PASSAGE_CHARACTERS = 8000
FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".txt")
ZSTD_SIGNATURES = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")

# Each row comes with its place, such as "line 3".
Rows = Iterator[tuple[str, object]]


def numbered(rows: Iterable[object]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def content_suffix(path: Path) -> str:
    """The ending of the name in lower case, or the one before that of a packed file."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


def unpacked(file: io.BufferedReader) -> Any:
    start = file.peek(4)
    if start.startswith(ZSTD_SIGNATURES):
        return io.BufferedReader(need("pyarrow").CompressedInputStream(file, "zstd"))
    return gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file


def text_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        source = unpacked(file)
        start = source.peek(4)
        encoding = "utf-8-sig"
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            encoding = "utf-32"
        elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        # Bad bytes become lone surrogates, so that their line can be named.
        with io.TextIOWrapper(source, encoding, "surrogateescape") as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    line.encode()
                except UnicodeError as error:
                    raise InputError(
                        path, f"line {number} is not valid UTF-8", "save the file as UTF-8"
                    ) from error
                yield line


def parse_json(text: str, path: Path, line: int) -> Any:
    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(keyed := dict(pairs)) < len(pairs):
            cause = f"the value that starts on line {line} has a key twice"
            raise InputError(path, cause, "keep one of the two")
        return keyed

    try:
        return json.loads(text.rstrip(), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        if text.count("\n") == 1 and text.rstrip().endswith(("{", "[")):
            cause = f"line {line} starts an object that goes on over several lines"
            raise InputError(path, cause, "put each row on one line, as `jq -c .` does") from error
        cause = f"line {line + error.lineno - 1} is not valid JSON at character {error.colno}"
        raise InputError(path, cause, ROW_FORM) from error


def json_rows(path: Path) -> Rows:
    lines = text_lines(path)
    is_first = True
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            yield from numbered(parse_json(line + "".join(lines), path, number))
        else:
            yield f"line {number}", parse_json(line, path, number)
        is_first = False


def with_chats_read(row: dict[str, Any]) -> dict[str, Any]:
    keys = (*chats.PROMPT_KEYS, *chats.ANSWER_KEYS)
    return {
        key: chats.as_chat_or_text(cell) if cell and key.strip().lower() in keys else cell
        for key, cell in row.items()
    }


def table_rows(path: Path) -> Rows:
    csv.field_size_limit(sys.maxsize)
    lines = text_lines(path)
    header = next(lines, "")
    # Spreadsheets use semicolons where the comma is a decimal mark.
    delimiter = max("\t,;" if content_suffix(path) == ".tsv" else ",;\t", key=header.count)
    table = csv.DictReader(itertools.chain([header], lines), delimiter=delimiter, strict=True)
    try:
        for row in table:
            if None in row:
                cause = f"line {table.line_num} has more fields than the first"
                raise InputError(path, cause, f"put texts that hold {delimiter!r} in double quotes")
            yield f"line {table.line_num}", with_chats_read(row)
    except csv.Error as error:
        cause = f"line {table.reader.line_num} has a double quote out of place, or lacks one"
        remedy = "put texts that hold quotes in double quotes, and double those inside them"
        raise InputError(path, cause, remedy) from error


def refuse_ids_as_text(path: Path) -> None:
    start = "".join(itertools.islice(text_lines(path), 1000))[:65536]
    words = re.findall(r"[^\s,;()[\]]+", start)
    numbers = sum(bool(re.fullmatch(r"-?\d+(\.0*|\.\d+e\+\d+)?", word)) for word in words)
    if numbers >= max(2, 0.9 * len(words)):
        raise InputError(path, "looks like token ids, but would be read as plain text", ROW_FORM)


def passage_rows(path: Path) -> Rows:
    refuse_ids_as_text(path)
    passage, first = "", 1
    for number, line in enumerate(text_lines(path), start=1):
        passage += line
        if len(passage) >= PASSAGE_CHARACTERS:
            yield f"line {first}", passage
            passage, first = "", number + 1
    yield f"line {first}", passage


def is_plain_text(path: Path) -> bool:
    if content_suffix(path) != ".txt":
        return False
    return not next(filter(None, map(str.strip, text_lines(path))), "").startswith("{")


def file_rows(path: Path) -> Rows:
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith(b"PAR1"):
        batches = need("pyarrow.parquet").ParquetFile(path).iter_batches(batch_size=1024)
    elif start == b"ARROW1":
        reader = need("pyarrow.ipc").open_file(path)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif start.startswith(b"\xff\xff\xff\xff"):
        batches = need("pyarrow.ipc").open_stream(path)
    elif content_suffix(path) in (".parquet", ".arrow"):
        raise InputError(
            path, f"is no {content_suffix(path)[1:]} file", "copy or download it again"
        )
    elif content_suffix(path) in (".csv", ".tsv"):
        return table_rows(path)
    else:
        return passage_rows(path) if is_plain_text(path) else json_rows(path)
    return numbered(row for batch in batches for row in batch.to_pylist())


def data_set_rows(data: str, subset: str | None, split: str | None) -> Rows:
    datasets = need("datasets")
    if any(Path(data, name).is_file() for name in ("state.json", "dataset_dict.json")):
        splits = datasets.load_from_disk(data)
    else:
        splits = datasets.load_dataset(data, subset, streaming=True)
    if not isinstance(splits, dict):
        splits = {split or "train": splits}
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(data, f"has no split {split}", f"give --split: {', '.join(splits)}")
    return numbered(splits[split])


def read_rows(data: str, subset: str | None, split: str | None) -> Rows:
    path = Path(data)
    if path.is_file() and (subset or split):
        raise InputError(data, "is one file, with no subsets or splits", "leave those flags out")
    # Not asked of the hub, where a mistyped file could name a stranger's data set.
    if not path.exists() and (path.suffix.lower() in FILE_SUFFIXES or path.is_absolute()):
        raise InputError(data, "is not a file or folder", "check the path")
    try:
        yield from file_rows(path) if path.is_file() else data_set_rows(data, subset, split)
    except InputError:
        raise
    except Exception as error:  # Each reader has its own kinds.
        remedy = (
            "copy or download it again"
            if path.is_file()
            else "check the name, --subset and the network; for a gated set, run `hf auth login`"
        )
        raise InputError(data, f"cannot be read: {error}", remedy) from error
