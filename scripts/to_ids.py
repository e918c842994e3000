#!/usr/bin/env python3
"""Turn a data set into token ids that shardpress can calibrate or evaluate on.

DATA is JSON Lines, a JSON array, a .txt file, CSV, Parquet or Arrow, a data set's folder, or its
name on the Hugging Face hub.
A row holds `input_ids`, chat `messages` or `conversations`, or `text`. Chats are
put in the model's own template. Each line of OUTPUT is {"input_ids": [...]}.
"""

from __future__ import annotations

import argparse
import codecs
import csv
import difflib
import gzip
import importlib
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

EXAMPLE = (
    "shardpress-ids MODEL HuggingFaceH4/ultrachat_200k ids.jsonl --split train_sft --limit 5000"
)
INSTALL = "pip install transformers jinja2 datasets sentencepiece protobuf"
POSITIONALS = ("model", "data", "output")
COLUMNS = ("input_ids", "messages", "conversations", "text")
ROW_FORM = (
    'a row must hold "text": "...", "input_ids": [...] or "messages": [{"role": "user", '
    '"content": "..."}, ...]; --column names another key'
)
# About 2,000 tokens.
PASSAGE_CHARACTERS = 8000
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "*.model", "*.tiktoken")
FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".txt")

# Each row comes with its place, such as "line 3".
Rows = Iterator[tuple[str, object]]


class InputError(Exception):
    def __init__(self, where: object, cause: str, remedy: str) -> None:
        super().__init__(f"{where}: {cause}\n  remedy: {remedy}")


class RowError(Exception):
    """Holds the rest of a sentence that begins with the row's place."""


def need(module: str, install: str = INSTALL) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            sys.executable, f"lacks {module.split('.')[0]}", f"run `{install}`"
        ) from error


def numbered(rows: Iterable[object]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def text_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        packed = file.peek(2).startswith(b"\x1f\x8b")
        source: Any = gzip.GzipFile(fileobj=file) if packed else file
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


def table_rows(path: Path) -> Rows:
    csv.field_size_limit(sys.maxsize)
    lines = text_lines(path)
    header = next(lines, "")
    # Spreadsheets use semicolons where the comma is a decimal mark.
    delimiter = max("\t,;" if ".tsv" in path.name.lower() else ",;\t", key=header.count)
    table = csv.DictReader(itertools.chain([header], lines), delimiter=delimiter, strict=True)
    for row in table:
        if None in row:
            cause = f"line {table.line_num} has more fields than the first"
            raise InputError(path, cause, f"put texts that hold {delimiter!r} in double quotes")
        yield f"line {table.line_num}", row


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
    if not path.name.lower().removesuffix(".gz").endswith(".txt"):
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
    elif path.suffix.lower() in (".parquet", ".arrow"):
        raise InputError(path, f"is no {path.suffix[1:]} file", "copy or download it again")
    elif path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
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


def as_message(value: object, index: int) -> dict[str, Any]:
    # Tables fill in null for the keys that only some messages have.
    message = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        message = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    has_content = isinstance(message.get("content"), (str, list)) or message.get("tool_calls")
    if not isinstance(message.get("role"), str) or not has_content:
        raise RowError(f"lacks `role` or `content` in messages[{index}]")
    return {"content": None} | message


def explain_no_tokenizer(model: str) -> InputError:
    if not Path(model).is_dir():
        remedy = "check the name and the network; for a gated model, run `hf auth login`"
        return InputError(model, "is no folder or hub model that can be reached", remedy)
    if not any(any(Path(model).glob(files)) for files in TOKENIZER_FILES):
        return InputError(model, "has no tokenizer files", "give the folder that has them")
    remedy = f"download its files again, and run `{INSTALL}`"
    return InputError(model, "has no usable tokenizer", remedy)


def check_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise RowError("has half of a surrogate pair in its text") from error


class Encoder:
    def __init__(self, model: str, template: Path | None, trusts_code: bool) -> None:
        self.model = model
        load = need("transformers").AutoTokenizer.from_pretrained
        # Where it can import mistral-common, transformers would prefer this file to tokenizer.json.
        options = {"mistral_format": False} if Path(model, "tekken.json").exists() else {}
        try:
            self.tokenizer = load(model, trust_remote_code=trusts_code, **options)
        except Exception as error:  # Each tokenizer class has its own kinds.
            if "trust_remote_code" in str(error):
                remedy = "if you trust its authors, add --trust-remote-code"
                raise InputError(model, "has a tokenizer with code of its own", remedy) from error
            raise explain_no_tokenizer(model) from error
        if template is not None:
            self.tokenizer.chat_template = "".join(text_lines(template))
        self.template_source = template or model
        self.start = self.tokenizer.bos_token_id
        self.adds_start = self.tokenizer("a")["input_ids"][:1] == [self.start]

    def encode(self, row: object, column: str | None) -> list[int]:
        if not isinstance(row, dict):
            row = {column or "text": row}
        keys = [key for key in ([column] if column else COLUMNS) if row.get(key) is not None]
        if not keys:
            wanted = column or ", ".join(COLUMNS)
            raise RowError(f"has no value for {wanted}; its keys are {', '.join(map(str, row))}")
        value = row[keys[0]]
        if isinstance(value, str) and keys[0] not in COLUMNS[:-1]:
            return self.encode_text(value)
        if not isinstance(value, list) or not value:
            raise RowError(f"has a `{keys[0]}` that is not a list with something in it")
        if not all(type(each) is int for each in value):
            messages = [as_message(each, index) for index, each in enumerate(value)]
            return self.encode_chat(messages, row.get("tools"))
        mask = row.get("attention_mask") or [1] * len(value)
        if not isinstance(mask, list) or len(mask) != len(value):
            raise RowError("has an `attention_mask` of another length than its ids")
        return list(itertools.compress(value, mask))

    def ids_of(self, text: str, **options: bool) -> list[int]:
        check_surrogates(text)
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])

    def encode_text(self, text: str) -> list[int]:
        ids = self.ids_of(text) if text else []
        return ids[1:] if self.adds_start and ids[1:2] == [self.start] else ids

    def encode_chat(self, messages: list[dict[str, Any]], tools: object) -> list[int]:
        if not self.tokenizer.chat_template:
            raise InputError(
                self.model,
                "has no chat template",
                'give one with --template, or use plain text or {"text": "..."} lines',
            )
        jinja = need("jinja2")
        try:
            text = self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except jinja.TemplateSyntaxError as error:
            cause = f"the chat template is malformed on line {error.lineno}"
            raise InputError(
                self.template_source, cause, "correct it, or give another with --template"
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"is refused by the chat template: {error}") from error
        ids = self.ids_of(text, add_special_tokens=False)
        # Some templates write the start token themselves, and others leave it to the tokenizer.
        return [self.start, *ids] if self.adds_start and ids[:1] != [self.start] else ids


class TekkenEncoder(Encoder):
    """Mistral's chat formats are code in mistral-common, not templates."""

    def __init__(self, file: Path, template: Path | None) -> None:
        if template is not None:
            remedy = "leave out --template, or add the model's tokenizer.json"
            raise InputError(file, "has a chat format that no template can replace", remedy)
        install = "pip install --upgrade mistral-common"
        mistral = need("mistral_common.tokens.tokenizers.mistral", install)
        self.request = need("mistral_common.protocol.instruct.request").ChatCompletionRequest
        try:
            # In this mode, either side may have the last word.
            self.tokenizer = mistral.MistralTokenizer.from_file(
                file, mistral.ValidationMode.agnostic
            )
        except Exception as error:  # A damaged file can fail in any way.
            remedy = f"download it again, and run `{install}`"
            raise InputError(file, f"cannot be read: {error}", remedy) from error

    def encode_text(self, text: str) -> list[int]:
        check_surrogates(text)
        tekken = self.tokenizer.instruct_tokenizer.tokenizer
        return list(tekken.encode(text, bos=True, eos=False)) if text else []

    def encode_chat(self, messages: list[dict[str, Any]], tools: object) -> list[int]:
        try:
            request = self.request.from_openai(messages, tools)
            return list(self.tokenizer.encode_chat_completion(request).tokens)
        except Exception as error:  # Each of its checks has its own kind.
            raise RowError(f"is refused by mistral-common: {error}") from error


def make_encoder(model: str, template: Path | None, trusts_code: bool) -> Encoder:
    tekken, *preferred = (
        Path(model, name) for name in ("tekken.json", "tokenizer.json", "tokenizer.model")
    )
    if tekken.exists() and not any(file.exists() for file in preferred):
        return TekkenEncoder(tekken, template)
    return Encoder(model, template, trusts_code)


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


if __name__ == "__main__":
    sys.exit(main())
