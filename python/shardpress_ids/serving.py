"""Answers the program, which starts this with --serve. src/data/samples/helper.h is the other side.

Each message ends with a NUL byte. The requests, and their answers, are:

    table, FILE                     PLACE and ROW for each row, and then an empty message
    chat, MODEL, FILE, PLACE, ROW   a ROW with `input_ids`, or with `text`

A ROW is JSON. An answer that starts with "!" is an error's message, and is the last.
"""

import functools
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardpress_ids import chats
from shardpress_ids.encoding import Encoder, make_encoder
from shardpress_ids.errors import ROW_FORM, InputError, RowError
from shardpress_ids.rows import read_rows

LIST_KEYS = ("input_ids", "attention_mask", *chats.CHAT_KEYS)
KNOWN_KEYS = {"text", *LIST_KEYS, *chats.ALL_KEYS}


def messages_in(stream: BinaryIO) -> Iterator[str]:
    pending = bytearray()
    while block := os.read(stream.fileno(), 1 << 20):
        first, *others = block.split(b"\0")
        pending += first
        for other in others:
            yield pending.decode(errors="surrogateescape")
            pending = bytearray(other)


def known_part(row: dict[str, Any]) -> dict[str, Any]:
    """The columns that could be read, or else the others' names, for the program's error."""
    named = {str(key).strip().lower(): value for key, value in row.items()}
    known = {
        key: chats.as_list(value) if key in LIST_KEYS else value
        for key, value in named.items()
        if key in KNOWN_KEYS
    }
    has_content = known.keys() & {"text", *LIST_KEYS, *chats.PROMPT_KEYS}
    return known if has_content else dict.fromkeys(named, "")


def table(file: str) -> Iterator[str]:
    for place, row in read_rows(file, None, None):
        assert isinstance(row, dict)
        yield place
        yield json.dumps(known_part(row), default=str)
    yield ""


@functools.cache
def encoder_of(model: str) -> Encoder:
    return make_encoder(model, None, trusts_code=False)


def chat(model: str, file: str, place: str, text: str) -> Iterator[str]:
    encoder, row = encoder_of(model), json.loads(text)
    if isinstance(row, list):
        row = {"messages": row}
    try:
        if encoder.needs_no_template(row):
            yield json.dumps({"text": chats.joined(row)})
        else:
            yield json.dumps({"input_ids": encoder.encode_conversation(row)})
    except RowError as error:
        raise InputError(file, f"{place} {error}", ROW_FORM) from error


def answer(requests: Iterator[str], answers: BinaryIO) -> None:
    def send(message: str) -> None:
        answers.write(message.replace("\0", "?").encode(errors="backslashreplace") + b"\0")

    try:
        for request in requests:
            if request == "table":
                messages = table(next(requests))
            else:
                messages = chat(*(next(requests) for _ in range(4)))
            for message in messages:
                send(message)
            answers.flush()
    except InputError as error:
        has_flags = " --" in str(error).rpartition("\n")[2]
        send(f"!{error}" + ". The flags are those of shardpress-ids" * has_flags)


def serve() -> int:
    # Slurm warns every process of a job, and the program decides what to do.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
    # transformers would import PyTorch, which takes seconds and memory, and is of no use here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with open(os.dup(sys.stdout.fileno()), "wb") as answers:  # noqa: PTH123
        # What a library prints must not be taken for an answer.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        answer(messages_in(sys.stdin.buffer), answers)
    return 0
